"""How the agent gets into a container, and is started there, under any engine."""

import shutil
from contextlib import suppress
from pathlib import Path

from gpumatrix.runtime.base import Bind
from gpumatrix.store.paths import PACKAGE, cache, digest, python_calling

# Through bash where there is one: NVIDIA's images set up their environment in BASH_ENV.
_FIND_PYTHON = (
    'for p in python3 python; do command -v $p >/dev/null && exec $p "$@"; done; echo no python >&2; exit 127'
)
_START = 'command -v bash >/dev/null && exec bash -c "$0" agent "$@"; eval "$0"'
LIBRARY = Path("/opt/gpumatrix-supervisor")


def supervisor_bind() -> Bind:
    """Mounts the supervisor from a copy in the cache, so that a runner in a container shares one folder less."""
    original = PACKAGE / "supervisor"
    copy = (
        cache()
        / "supervisor"
        / digest([path.read_text() for path in sorted([*original.rglob("*.py"), *original.rglob("*.supp")])])
    )
    if not copy.exists():
        import tempfile

        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
            shutil.copytree(original, f"{scratch}/copy", ignore=shutil.ignore_patterns("__pycache__"))
            with suppress(OSError):  # another run was quicker
                Path(scratch, "copy").rename(copy)
    return Bind(copy, f"{LIBRARY}/gpumatrix/supervisor")


def agent_in_container() -> list[str]:
    _, *arguments = python_calling("gpumatrix.supervisor.agent:main", "python3", LIBRARY)
    return ["sh", "-c", _START, _FIND_PYTHON, "-B", *arguments]
