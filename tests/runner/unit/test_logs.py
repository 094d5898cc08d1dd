"""A log's search and its secrets do not depend on how the output is cut into chunks."""

import pytest

from gpumatrix.supervisor.launchers.openmpi import WATCHED
from gpumatrix.supervisor.output.logs import Log
from gpumatrix.supervisor.scrubber import Scrubber

OUTPUT = b"x" * 5000 + b" anchored\nprterun noticed that process rank 1 exited on\nsignal 11, token hunter22\n"


@pytest.mark.parametrize("size", [7, 45, 4096, len(OUTPUT)])
def test_any_chunk_size(tmp_path, size):
    seen = []
    watch = WATCHED | {"never": (r"^x{1,4999} anchored", [])}
    log = Log(str(tmp_path / "log"), watch, Scrubber(["hunter22"]), lambda name, _: seen.append(name))
    for start in range(0, len(OUTPUT), size):
        log.write(OUTPUT[start : start + size])
    log.close()
    assert seen == ["signal"]
    assert (tmp_path / "log").read_bytes() == OUTPUT.replace(b"hunter22", b"***")
