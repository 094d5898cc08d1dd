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


def test_a_reporters_text_and_the_output_do_not_cut_each_others_lines(tmp_path):
    log = Log(str(tmp_path / "log"), {}, Scrubber(["hunter22"]), lambda *_: None)
    log.write(b"[host:1] ")
    log.insert(b"TEST CASE: a\nwith hunt")
    log.write(b"[ 0] libc.so.6\n")
    log.insert(b"er22\nthe end")
    log.close()
    assert (tmp_path / "log").read_bytes() == b"TEST CASE: a\n[host:1] [ 0] libc.so.6\nwith ***\nthe end"


@pytest.mark.parametrize("separator", [b"\n", b" "])
@pytest.mark.parametrize("size", [4096, 70_001])
def test_a_flood_from_a_reporter_keeps_its_order_and_no_secret(tmp_path, separator, size):
    text = b"".join(b"line %d hunter22%s" % (number, separator) for number in range(30_000)) + b"\nthe end\n"
    log = Log(str(tmp_path / "log"), {}, Scrubber(["hunter22"]), lambda *_: None)
    for start in range(0, len(text), size):
        log.insert(text[start : start + size])
    log.close()
    assert (tmp_path / "log").read_bytes() == text.replace(b"hunter22", b"***")
