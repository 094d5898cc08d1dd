"""`init`: a short manifest to start from, fitted to what the folder holds."""

import os
import re
from argparse import Namespace
from pathlib import Path

from jinja2 import Template

from gpumatrix.errors import UsageError
from gpumatrix.manifest import FILE_NAME
from gpumatrix.store.paths import PACKAGE
from gpumatrix.store.sources import files_in

NEXT_STEPS = """\
Read it, then see its sessions with `gpumatrix list`. To have them as nox sessions too, put this in noxfile.py:

    from gpumatrix.nox import register

    register(__file__)"""


def main(arguments: Namespace) -> int:
    folder = (arguments.folder or Path()).expanduser()
    if not folder.is_dir():
        raise UsageError(f"-C {str(folder)!r} is not a folder; name the project's folder")
    path = folder / FILE_NAME
    if os.path.lexists(path):
        raise UsageError(f"{path} exists already; edit it, or remove it to start again")
    kind = arguments.kind or _detect_kind(folder)
    facts = _cmake_facts(folder) if kind == "cmake" else _pytest_facts(folder)
    template = Template((PACKAGE / f"cli/starters/{kind}.toml.jinja").read_text(), trim_blocks=True)
    name = re.sub(r"\W+", "-", folder.resolve().name, flags=re.ASCII)[:60].strip("-") or "project"
    with path.open("x") as file:
        print(template.render(name=name, **facts), file=file)
    print(f"Wrote {path}, for a {kind} project.\n{NEXT_STEPS}")
    return 0


def _detect_kind(folder: Path) -> str:
    if (folder / "CMakeLists.txt").is_file():
        return "cmake"
    if _test_files(folder):
        return "pytest"
    raise UsageError(f"{folder.resolve()} has no CMakeLists.txt and no test_*.py; choose with --kind cmake or pytest")


def _test_files(folder: Path) -> list[Path]:
    return [
        path for path in map(Path, files_in([folder])) if re.fullmatch(r"(test_.*|.*_test|conftest)\.py", path.name)
    ]


def _mentions(files: list[Path], pattern: bytes) -> bool:
    return any(re.search(pattern, path.read_bytes(), re.MULTILINE) for path in files if path.is_file())


def _cmake_facts(folder: Path) -> dict[str, object]:
    language = rb"(?i:project|enable_language)\s*\([^)]*\bCUDA\b"
    return {"cuda": _mentions([folder / "CMakeLists.txt", *folder.glob("*/CMakeLists.txt")], language)}


def _pytest_facts(folder: Path) -> dict[str, object]:
    tests = next((name for name in ("tests", "test") if (folder / name).is_dir()), ".")
    files = _test_files(folder / tests)
    return {
        "tests": tests,
        "src": (folder / "src").is_dir(),
        "mpi": _mentions(files, rb"^\s*(from|import) mpi4py\b"),
        "torch": _mentions(files, rb"^\s*(from|import) torch\b"),
    }
