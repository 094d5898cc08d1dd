"""What the host runtime must find for tests that are written in Python."""

import re
from pathlib import Path

from gpumatrix.frameworks.base import Needs

_IMPORTS_MPI = re.compile(rb"^\s*(from|import) mpi4py", re.MULTILINE)


def python_needs(path: Path, modules: set[str]) -> Needs:
    """`path` is a file or a folder of tests, and `modules` are the framework's own."""
    files = [path] if path.is_file() else path.glob("*.py")
    uses_mpi = any(_IMPORTS_MPI.search(_head(file)) for file in files)
    return Needs(frozenset({"python3"}), frozenset(modules | {"mpi4py"} if uses_mpi else modules), launcher=uses_mpi)


def _head(path: Path) -> bytes:
    """The first MiB, which has a file's imports."""
    with path.open("rb") as file:
        return file.read(1 << 20)
