"""Has a build compile through ccache, in a way that gives no stale object."""

from collections import Counter
from pathlib import Path

from gpumatrix.store.paths import write_whole
from gpumatrix.workspace.folders import Workspace

# ccache skips nvcc unless it is the CUDA launcher too.
USE_CCACHE = (
    "if command -v ccache >/dev/null; then export "
    + " ".join(
        f"CMAKE_{language}_COMPILER_LAUNCHER=${{CMAKE_{language}_COMPILER_LAUNCHER-ccache}}"
        for language in ("C", "CXX", "CUDA")
    )
    + "; fi\n"
)
_PREPROCESSOR = "gpumatrix-preprocess"
# `nvcc -E` shows only the device's side of a file. ccache also hashes stderr, so the host's side goes there.
_PREPROCESS = """#!/bin/sh
case ${1##*/} in nvcc*)
  {
    "$@" -U__CUDA_ARCH__ 2>/dev/null
    for word; do [ "$before" != -o ] || cat "$word"; before=$word; done
  } | grep -av '^# ' | sha256sum >&2
esac
exec "$@"
"""


class Ccache:
    """ccache's settings and statistics for one build."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._statistics = workspace.tree / "ccache.log"
        self.programs: Path = workspace.tree / "bin"  # to be put on PATH

    def set_up(self) -> None:
        self._statistics.unlink(missing_ok=True)
        write_whole(self.programs / _PREPROCESSOR, _PREPROCESS)
        (self.programs / _PREPROCESSOR).chmod(0o755)

    def env(self) -> dict[str, str]:
        workspace = self._workspace
        moved = workspace.values["source"] != str(workspace.source)
        preprocessor = str(self.programs / _PREPROCESSOR)
        return {
            "CCACHE_DIR": str(workspace.ccache),
            # Paths below it become relative. Those of a checkout stay, so that messages and binaries name its files.
            "CCACHE_BASEDIR": workspace.values["source"] if moved else str(workspace.tree),
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_COMPILERCHECK": "content",  # a compiler's mtime is that of its install
            "CCACHE_NODIRECT": "1",  # the direct mode checks the headers of last time, and so misses a new one
            "CCACHE_PREFIX_CPP": _PREPROCESSOR if " " in preprocessor else preprocessor,  # it is split at spaces
            "CCACHE_STATSLOG": str(self._statistics),
        }

    def summary(self) -> str:
        lines = self._statistics.read_text(errors="replace").splitlines() if self._statistics.exists() else []
        counts = Counter(lines)
        hits = counts["direct_cache_hit"] + counts["preprocessed_cache_hit"]
        total = hits + counts["cache_miss"]
        return f"; ccache had {hits} of {total} files" if total else ""
