"""Works out what a Python project needs in its manifest."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from gpumatrix.cli.init.python_packaging import Packaging, read_packaging
from gpumatrix.cli.init.python_tests import PythonTests, read_tests, test_files
from gpumatrix.store.sources import files_in

_BUILT_IN = {"mpi4py", "pytest", "_pytest", "xdist", "packaging", "setuptools", "typing_extensions", "six"}
_WITH_TORCH = {"torch", "transformers"}
# The package of each module. `init` installs no other on a guess: one of the same name may be a stranger's.
_PACKAGES = {
    **{name: name for name in ("dill", "einops", "h5py", "hypothesis", "jax", "matplotlib", "mock", "networkx")},
    **{name: name for name in ("numba", "numpy", "pandas", "parameterized", "psutil", "scipy", "sympy", "xarray")},
    "PIL": "pillow",
    "pytest_mpi": "mpi-pytest",  # pytest-mpi has a module of this name too, but tests have no use for that
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_WITH_MPI = {"h5py": "h5py=*=mpi_*"}  # from conda-forge, as the wheel has no MPI
_BY_OPTION = {"--cov": "pytest-cov", "--timeout": "pytest-timeout", "--with-mpi": "pytest-mpi"}


@dataclass(frozen=True)
class PythonProject:
    framework: str
    paths: list[str]  # of its tests
    tests: PythonTests
    packaging: Packaging
    pip: list[str]
    conda: list[str]
    unknown: list[str]  # modules that its tests import, and that nothing is known to provide
    torch: bool
    has_src: bool  # its modules lie in src/, and it is no package


def read_python_project(folder: Path) -> PythonProject:
    packaging = read_packaging(folder)
    paths = [path for path in packaging.test_paths if (folder / path).exists()] or [_tests_folder(folder)]
    files = [file for path in paths for file in test_files(folder / path)]
    tests = read_tests(list(dict.fromkeys([*files, *folder.glob("conftest.py")])))
    declared = packaging.declared_names(folder)
    if not tests.uses_mpi and {"mpi-pytest", "mpi4py"}.isdisjoint(declared):  # its `parallel` means something else
        tests.exact_ranks.clear()
    own = {part.removesuffix(".py") for file in files_in([folder]) for part in Path(file).relative_to(folder).parts}
    foreign = tests.imports - sys.stdlib_module_names - own - _BUILT_IN - _WITH_TORCH
    with_mpi = foreign & _WITH_MPI.keys() if tests.uses_mpi else set()
    foreign -= with_mpi
    guessed = [_PACKAGES[name] for name in sorted(foreign) if name in _PACKAGES]
    plugins = _plugins(tests, packaging)
    if "pytest-mpi" in plugins:
        guessed = [name for name in guessed if name != "mpi-pytest"]
    unknown = (foreign & tests.required) - _PACKAGES.keys()
    return PythonProject(
        framework="pytest" if tests.needs_pytest or len(paths) > 1 else "unittest",
        paths=paths,
        tests=tests,
        packaging=packaging,
        pip=list(dict.fromkeys([*packaging.pip, *(name for name in guessed + plugins if name not in declared)])),
        conda=[_WITH_MPI[name] for name in sorted(with_mpi)],
        unknown=sorted(name for name in unknown if canonicalize_name(name) not in declared),
        torch=bool(_WITH_TORCH & (tests.imports | declared)),
        has_src=(folder / "src").is_dir() and not packaging.is_package,
    )


def _tests_folder(folder: Path) -> str:
    for name in ("tests", "test"):
        if test_files(folder / name):
            return name
    files = [path for path in test_files(folder) if path.name != "conftest.py"]
    in_test_folders = [path for path in files if {"tests", "test"} & set(path.relative_to(folder).parent.parts)]
    parents = [path.parent for path in in_test_folders or files]
    return os.path.relpath(os.path.commonpath(parents), folder) if parents else "."


def _plugins(tests: PythonTests, packaging: Packaging) -> list[str]:
    """The pytest plugins behind the project's markers and options, less those whose option it defines itself."""
    plugins = [name for option, name in _BY_OPTION.items() if re.search(rf"\s{option}\b", packaging.pytest_options)]
    if tests.starts_its_ranks:
        plugins.append("pytest-isolate-mpi")
    elif tests.least_ranks:
        plugins.append("pytest-mpi")
    if tests.exact_ranks:
        plugins.append("mpi-pytest")
    if "timeout" in tests.markers:
        plugins.append("pytest-timeout")
    replaced = {name for option, name in _BY_OPTION.items() if option in tests.own_options}
    return [name for name in plugins if name not in replaced]
