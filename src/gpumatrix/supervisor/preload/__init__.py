"""A small library that a rank's processes load first, for what cannot be done from outside a process.

The environment's own compiler builds it, once for each build tree.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import zlib
from contextlib import ExitStack, suppress
from typing import Mapping, Sequence

from ..protocol import Job
from ..scratch import make_at

MISSING = "no C compiler on PATH could build gpumatrix's preloaded library"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
GDB_SCRIPT = f"{_FOLDER}/stop.gdb"
# With an unwinder of its own, it needs to load nothing in a dying process.
_OPTIONS = ("-shared", "-fPIC", "-pthread", "-static-libgcc")
_COMPILERS = ("cc", "gcc", "clang", "c++", "g++")
_COMPILER_SECONDS = 60


def variables(job: Job, env: Mapping[str, str], scratch: str, cleanup: ExitStack) -> dict[str, str]:
    """The variables that load it. There are none where it cannot be built."""
    folder = make_at(cleanup, f"{scratch}-lib")
    os.chmod(folder, 0o755)  # a test may change its user
    more = [f"{_FOLDER}/endings.c", *([f"{_FOLDER}/counters.c"] if "GPUMATRIX_COVERAGE" in env else [])]
    built = library(f"{_FOLDER}/hooks.c", env, job["user_code"]["tree"], folder, linked_with=more)
    return {"LD_PRELOAD": ":".join(filter(None, [env.get("LD_PRELOAD"), built]))} if built else {}


def library(
    source: str, env: Mapping[str, str], cache: str, folder: str, linked_with: Sequence[str] = ()
) -> str | None:
    """Builds that source, unless the cache has it. Returns a path in `folder` that LD_PRELOAD can name."""
    sources, checksum = [source, *linked_with], 0
    for path in sources:
        with open(path, "rb") as file:
            checksum = zlib.crc32(file.read(), checksum)
    name = f"preload-{checksum:08x}-{os.uname().machine}.so"
    built = os.path.join(cache if os.access(cache, os.W_OK) else folder, name)
    if not os.path.exists(built) and not _build(sources, built, env):
        return None
    # LD_PRELOAD cannot quote a space. hooks.c needs this name.
    placed = f"{folder}/linux-gpumatrix.so"
    if os.path.lexists(placed):
        return placed
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        os.symlink(built, placed)
    else:  # only our user may read the cache
        shutil.copyfile(built, placed)
        os.chmod(placed, 0o755)
    return placed


def _build(sources: Sequence[str], library: str, env: Mapping[str, str]) -> bool:
    unfinished = f"{library}.{os.urandom(4).hex()}"
    as_c = [word for source in sources for word in ("-x", "c", source)]  # g++ forgets that after each file
    for compiler in filter(None, (shutil.which(name, path=env.get("PATH")) for name in _COMPILERS)):
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run(
                [compiler, *_OPTIONS, "-o", unfinished, *as_c, "-ldl"],
                env={name: value for name, value in env.items() if name != "LD_PRELOAD"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMPILER_SECONDS,
                check=True,
            )
            os.replace(unfinished, library)
            return True
    return False
