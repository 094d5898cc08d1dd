"""Works out what a Python project needs in its manifest, from what it declares and what its tests import."""

import ast
import configparser
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dependency_groups
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpumatrix.cli.commands.init.python_tests import PythonTests, parse_python, read_tests, test_files
from gpumatrix.errors import UsageError
from gpumatrix.store.limits import TooLarge, parse_toml, read_limited, read_text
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
_USES_GPU = re.compile(
    rb"^[^#\n]*(\.cuda\b|CUDA_VISIBLE_DEVICES|nvidia-smi|\b(import|from) +(cuda|cupy|pycuda|pynvml|triton|jax)\b)",
    re.MULTILINE,
)
_FOR_TESTS = re.compile(r"test(s|ing)?", re.IGNORECASE)
_AFTER_REQUIREMENT = re.compile(r"\s+(#|--|\\).*")  # a comment, pip's options or a continued line
_TEST_FILES = (
    "requirements[-_.]test*.txt",
    "test*[-_]requirements.txt",
    "requirements/test*.txt",
    "requirements/_test*.txt",
    "requirements/requirements[-_.]test*.txt",
    "test*/requirements*.txt",
)
_DEVELOPMENT_FILES = (
    "requirements[-_.]dev*.txt",
    "dev[-_]requirements.txt",
    "requirements/dev*.txt",
    "requirements/_dev*.txt",
    "requirements/requirements[-_.]dev*.txt",
)


@dataclass
class Packaging:
    is_package: bool = False
    name: str = ""
    all_extras: dict[str, list[str]] = field(default_factory=dict)
    pip: list[str] = field(default_factory=list)  # for the tests, and in no extra
    dependencies: list[str] = field(default_factory=list)  # of the package
    files: list[str] = field(default_factory=list)
    test_paths: list[str] = field(default_factory=list)
    pytest_options: str = ""

    @property
    def extras(self) -> dict[str, list[str]]:
        """Only those for the tests."""
        return {name: lines for name, lines in self.all_extras.items() if _FOR_TESTS.fullmatch(name)}

    @property
    def install(self) -> str | None:
        if not self.is_package:
            return None
        return f".[{','.join(self.extras)}]" if self.extras else "."

    def declared_names(self, folder: Path) -> set[str]:
        """Returns the project's own name, and those of all the packages that it asks for."""
        lines = [self.name, *self.pip, *self.dependencies, *(line for extra in self.extras.values() for line in extra)]
        lines += [line for name in self.files for line in read_text(folder / name).splitlines()]
        return _names_in(lines)

    def take_files_with(self, folder: Path, packages: Iterable[str]) -> None:
        """Adds each general requirements file that has one of these packages, if nothing else does."""
        wanted = set(map(canonicalize_name, packages))
        for name in _files(folder, ["requirements.txt", *_DEVELOPMENT_FILES]):
            if (wanted & _names_in(read_text(folder / name).splitlines())) - self.declared_names(folder):
                self.files.append(name)

    def other_packages(self) -> list[str]:
        """Returns what the package and its tests need. Where an extra names the package itself, its extras count."""
        waiting = [*self.dependencies, *(line for extra in self.extras.values() for line in extra), *self.pip]
        others, own = [], canonicalize_name(self.name)
        for line in waiting:
            if _names_in([line]) != {own}:
                others.append(line)
                continue
            for extra in sorted(Requirement(line).extras):
                waiting += [each for each in self.all_extras.get(extra, ()) if each not in waiting]
        return list(dict.fromkeys(others))

    def take_pytest_settings(self, settings: dict[str, Any]) -> None:
        self.test_paths = self.test_paths or _words(settings.get("testpaths", []))
        self.pytest_options += " ".join(["", *_words(settings.get("addopts", []))])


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
    gpus: int  # the most that one process may use

    @property
    def notes(self) -> list[str]:
        if not self.gpus or (self.tests.torch_ranks and "gpu" in self.tests.devices):
            return []
        return ["The code mentions GPUs, so the tests get the host's, and run without where it has none."]


def read_python_project(folder: Path) -> PythonProject:
    packaging = read_packaging(folder)
    paths = [path for path in packaging.test_paths if (folder / path).exists()] or [_tests_folder(folder)]
    files = [file for path in paths for file in test_files(folder / path)]
    tests = read_tests(list(dict.fromkeys([*files, *folder.glob("conftest.py")])))
    if not tests.uses_mpi and {"mpi-pytest", "mpi4py"}.isdisjoint(packaging.declared_names(folder)):
        tests.exact_ranks.clear()  # its `parallel` means something else
    all_files = [Path(file) for file in files_in([folder])]
    own = {part.removesuffix(".py") for file in all_files for part in file.relative_to(folder).parts}
    foreign = tests.imports - sys.stdlib_module_names - own - _BUILT_IN - _WITH_TORCH
    with_mpi = foreign & _WITH_MPI.keys() if tests.uses_mpi else set()
    foreign -= with_mpi
    guessed = [_PACKAGES[name] for name in sorted(foreign) if name in _PACKAGES]
    plugins = _plugins(tests, packaging)
    if "pytest-mpi" in plugins:
        guessed = [name for name in guessed if name != "mpi-pytest"]
    unknown = (foreign & tests.required) - _PACKAGES.keys()
    packaging.take_files_with(folder, [*guessed, *plugins, *unknown])
    declared = packaging.declared_names(folder)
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
        gpus=tests.gpus or int(any(map(_uses_gpu, all_files))),
    )


def _uses_gpu(path: Path) -> bool:
    """Tells whether a file may look for a GPU on behalf of tests that never name one."""
    if path.suffix == ".py" and path.is_file():
        with suppress(OSError, TooLarge):
            return bool(_USES_GPU.search(read_limited(path)))
    return path.suffix == ".cu"


def _tests_folder(folder: Path) -> str:
    for name in ("tests", "test"):
        if test_files(folder / name):
            return name
    files = [path for path in test_files(folder) if path.name != "conftest.py"]
    in_test_folders = [path for path in files if {"tests", "test"} & set(path.relative_to(folder).parent.parts)]
    parents = [path.parent for path in in_test_folders or files]
    return os.path.relpath(os.path.commonpath(parents), folder) if parents else "."


def _plugins(tests: PythonTests, packaging: Packaging) -> list[str]:
    """Names the pytest plugins behind the project's markers and options, less those whose option it defines itself."""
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


def read_packaging(folder: Path) -> Packaging:
    packaging = Packaging()
    _take_pyproject(packaging, folder / "pyproject.toml")
    _take_ini_files(packaging, folder)
    if (folder / "setup.py").is_file():
        packaging.is_package = True
        _take_setup_py(packaging, parse_python(folder / "setup.py"))
    is_declared = packaging.extras or set(packaging.pip) - set(packaging.dependencies)
    packaging.files = _files(folder, _TEST_FILES) or ([] if is_declared else _files(folder, _DEVELOPMENT_FILES))
    if not packaging.is_package:
        packaging.files = _files(folder, ["requirements.txt"]) + packaging.files
    return packaging


def _files(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Returns the file with the shortest name for each pattern. The others are for some GPU or version."""
    found = (min(folder.glob(pattern), key=lambda path: len(path.name), default=None) for pattern in patterns)
    return [str(path.relative_to(folder)) for path in found if path]


def _names_in(requirements: Iterable[str]) -> set[str]:
    names: set[str] = set()
    for line in requirements:
        with suppress(InvalidRequirement):  # an option or a path
            names.add(canonicalize_name(Requirement(_AFTER_REQUIREMENT.sub("", line)).name))
    return names


def _words(value: str | list[str]) -> list[str]:
    return value.split() if isinstance(value, str) else value


def _take_pyproject(packaging: Packaging, path: Path) -> None:
    try:
        tables = parse_toml(read_text(path)) if path.is_file() else {}
    except ValueError as error:
        raise UsageError(f"{path} is not TOML ({error}); correct it, and run init again") from None
    project, tool = tables.get("project", {}), tables.get("tool", {})
    packaging.is_package, packaging.name = "build-system" in tables, project.get("name", "")
    packaging.dependencies += project.get("dependencies", [])
    packaging.all_extras.update(project.get("optional-dependencies", {}))
    if not packaging.is_package:  # such a project only lists what it needs
        packaging.pip += [*packaging.dependencies, *(line for extra in packaging.extras.values() for line in extra)]
    groups = tables.get("dependency-groups", {})
    wanted = list(filter(_FOR_TESTS.fullmatch, groups))
    if not wanted and not packaging.extras and "dev" in groups:
        wanted = ["dev"]
    try:
        packaging.pip += dependency_groups.resolve(groups, *wanted) if wanted else ()
    except (ValueError, TypeError, LookupError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"{path}: [dependency-groups] is wrong ({reason}); correct it, and run init again") from None
    pytest = tool.get("pytest", {})
    packaging.take_pytest_settings(pytest.get("ini_options", pytest))


def _take_ini_files(packaging: Packaging, folder: Path) -> None:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    with suppress(configparser.Error, UnicodeError):  # pytest or pip will say what is wrong with it
        parser.read(folder / name for name in ("setup.cfg", "tox.ini", "pytest.ini"))
    sections = {name: dict(parser[name]) for name in parser.sections()}

    def lines(text: str) -> list[str]:
        return [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("file:")]

    packaging.all_extras.update(
        {name: lines(text) for name, text in sections.get("options.extras_require", {}).items()}
    )
    packaging.dependencies += lines(sections.get("options", {}).get("install_requires", ""))
    packaging.pip += lines(sections.get("options", {}).get("tests_require", ""))
    packaging.take_pytest_settings(sections.get("pytest") or sections.get("tool:pytest", {}))


def _take_setup_py(packaging: Packaging, module: ast.Module) -> None:
    """Takes only what setup.py spells out, in the call or in a variable."""
    assignments = (node for node in module.body if isinstance(node, ast.Assign))
    variables = {ast.unparse(node.targets[0]): node.value for node in assignments}

    def resolved(node: ast.expr) -> ast.expr:
        return variables.get(ast.unparse(node), node)

    def texts(node: ast.expr) -> list[str]:
        items = [item.value for item in getattr(resolved(node), "elts", []) if isinstance(item, ast.Constant)]
        return [item for item in items if isinstance(item, str)]

    for keyword in (node for node in ast.walk(module) if isinstance(node, ast.keyword)):
        value = resolved(keyword.value)
        if keyword.arg == "install_requires":
            packaging.dependencies += texts(value)
        elif keyword.arg == "tests_require":
            packaging.pip += texts(value)
        elif keyword.arg == "extras_require" and isinstance(value, ast.Dict):
            pairs = zip(value.keys, value.values, strict=True)
            packaging.all_extras.update(
                {str(key.value): texts(each) for key, each in pairs if isinstance(key, ast.Constant)}
            )
