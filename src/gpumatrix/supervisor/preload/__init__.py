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
    with open(_SOURCE, "rb") as source:
        name = f"preload-{zlib.crc32(source.read()):08x}-{os.uname().machine}.so"
    tree = job["user_code"]["tree"]
    library = os.path.join(tree if os.access(tree, os.W_OK) else scratch, name)
    if not os.path.exists(library) and not _build(library, env):
        return {}
    # LD_PRELOAD cannot quote a space. hooks.c needs this name.
    link = f"{scratch}/linux-gpumatrix.so"
    os.symlink(library, link)
    return {"LD_PRELOAD": ":".join(filter(None, [env.get("LD_PRELOAD"), link]))}


def _build(library: str, env: Mapping[str, str]) -> bool:
    unfinished = f"{library}.{os.urandom(4).hex()}"
    for compiler in filter(None, (shutil.which(name, path=env["PATH"]) for name in _COMPILERS)):
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run(
                [compiler, "-shared", "-fPIC", "-pthread", "-o", unfinished, "-x", "c", _SOURCE],
                env={name: value for name, value in env.items() if name != "LD_PRELOAD"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMPILER_SECONDS,
                check=True,
            )
            os.replace(unfinished, library)
            return True
    return False
