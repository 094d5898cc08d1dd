"""A small library that a rank's processes load first, for what cannot be done from outside a process.

It replaces no function. The environment's own compiler builds it, once for each build tree.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import zlib
from contextlib import suppress
from typing import Mapping

from ..protocol import Job

MISSING = "no C compiler on PATH could build gpumatrix's preloaded library"
_SOURCE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hooks.c")
_COMPILERS = ("cc", "gcc", "clang", "c++", "g++")
_COMPILER_SECONDS = 60


def variables(job: Job, env: Mapping[str, str], scratch: str) -> dict[str, str]:
    """The variables that load it. There are none where it cannot be built."""
    built = library(_SOURCE, env, job["user_code"]["tree"], scratch)
    return {"LD_PRELOAD": ":".join(filter(None, [env.get("LD_PRELOAD"), built]))} if built else {}


def library(source: str, env: Mapping[str, str], cache: str, scratch: str) -> str | None:
    """Builds that source, unless the cache has it. Returns a path in `scratch` that LD_PRELOAD can name."""
    with open(source, "rb") as file:
        name = f"preload-{zlib.crc32(file.read()):08x}-{os.uname().machine}.so"
    built = os.path.join(cache if os.access(cache, os.W_OK) else scratch, name)
    if not os.path.exists(built) and not _build(source, built, env):
        return None
    # LD_PRELOAD cannot quote a space. hooks.c needs this name.
    link = f"{scratch}/linux-gpumatrix.so"
    if not os.path.lexists(link):
        os.symlink(built, link)
    return link


def _build(source: str, library: str, env: Mapping[str, str]) -> bool:
    unfinished = f"{library}.{os.urandom(4).hex()}"
    for compiler in filter(None, (shutil.which(name, path=env.get("PATH")) for name in _COMPILERS)):
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run(
                [compiler, "-shared", "-fPIC", "-pthread", "-o", unfinished, "-x", "c", source],
                env={name: value for name, value in env.items() if name != "LD_PRELOAD"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMPILER_SECONDS,
                check=True,
            )
            os.replace(unfinished, library)
            return True
    return False
