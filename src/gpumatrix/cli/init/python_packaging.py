"""Reads what a Python project declares: its package, its tests' dependencies and its settings for pytest."""

import ast
import configparser
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dependency_groups
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpumatrix.cli.init.python_tests import parse_python
from gpumatrix.errors import UsageError
from gpumatrix.store.limits import parse_toml, read_text

_FOR_TESTS = re.compile(r"test(s|ing)?", re.IGNORECASE)
_AFTER_REQUIREMENT = re.compile(r"\s+(#|--|\\).*")  # a comment, pip's options or a continued line
_TEST_FILES = (
    "requirements[-_.]test*.txt",
    "test*[-_]requirements.txt",
    "requirements/test*.txt",
    "test*/requirements.txt",
)
_DEVELOPMENT_FILES = ("requirements[-_.]dev*.txt", "dev[-_]requirements.txt", "requirements/dev*.txt")


@dataclass
class Packaging:
    is_package: bool = False
    name: str = ""
    extras: dict[str, list[str]] = field(default_factory=dict)  # only the tests' extras
    pip: list[str] = field(default_factory=list)  # for the tests, and in no extra
    dependencies: list[str] = field(default_factory=list)  # of the package
    files: list[str] = field(default_factory=list)
    test_paths: list[str] = field(default_factory=list)
    pytest_options: str = ""

    @property
    def install(self) -> str | None:
        if not self.is_package:
            return None
        return f".[{','.join(self.extras)}]" if self.extras else "."

    def declared_names(self, folder: Path) -> set[str]:
        """The project's own name, and those of all the packages that it asks for."""
        lines = [self.name, *self.pip, *self.dependencies, *(line for extra in self.extras.values() for line in extra)]
        lines += [line for name in self.files for line in read_text(folder / name).splitlines()]
        names: set[str] = set()
        for line in lines:
            with suppress(InvalidRequirement):  # an option or a path
                names.add(canonicalize_name(Requirement(_AFTER_REQUIREMENT.sub("", line)).name))
        return names

    def take_extras(self, extras: dict[str, list[str]]) -> None:
        self.extras |= {name: lines for name, lines in extras.items() if _FOR_TESTS.fullmatch(name)}

    def take_pytest_settings(self, settings: dict[str, Any]) -> None:
        self.test_paths = self.test_paths or _words(settings.get("testpaths", []))
        self.pytest_options += " ".join(["", *_words(settings.get("addopts", []))])


def read_packaging(folder: Path) -> Packaging:
    packaging = Packaging()
    _take_pyproject(packaging, folder / "pyproject.toml")
    _take_ini_files(packaging, folder)
    if (folder / "setup.py").is_file():
        packaging.is_package = True
        _take_setup_py(packaging, parse_python(folder / "setup.py"))
    is_declared = packaging.extras or packaging.pip
    packaging.files = _files(folder, _TEST_FILES) or ([] if is_declared else _files(folder, _DEVELOPMENT_FILES))
    if not packaging.is_package:
        packaging.files = _files(folder, ["requirements.txt"]) + packaging.files
    return packaging


def _files(folder: Path, patterns: Iterable[str]) -> list[str]:
    """The file with the shortest name for each pattern. The others are for some GPU or version."""
    found = (min(folder.glob(pattern), key=lambda path: len(path.name), default=None) for pattern in patterns)
    return [str(path.relative_to(folder)) for path in found if path]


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
    packaging.take_extras(project.get("optional-dependencies", {}))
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

    packaging.take_extras({name: lines(text) for name, text in sections.get("options.extras_require", {}).items()})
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
            packaging.take_extras({str(key.value): texts(each) for key, each in pairs if isinstance(key, ast.Constant)})
