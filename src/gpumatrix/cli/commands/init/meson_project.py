"""Works out from a project's Meson files what its manifest needs. Meson itself lists the tests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.cli.commands.init.cmake_project import CONDA_PACKAGES, GPU_PACKAGES
from gpumatrix.cli.commands.init.python_project import read_packaging
from gpumatrix.cli.commands.init.switches import OptionName, switch_notes
from gpumatrix.store.limits import read_text
from gpumatrix.store.sources import files_in

FILE_NAME = "meson.build"
_TEXT = r"'''.*?'''|'(?:[^'\\\n]|\\.)*+'"
_COMMENT = re.compile(rf"({_TEXT})|#[^\n]*", re.DOTALL)  # quoted text is matched to be kept
_ARGUMENTS = rf"\(((?:{_TEXT}|[^'()]|\((?:[^()]|\([^()]*\))*+\))*+)\)"
_OFF = re.compile(r"\bvalue\s*:\s*'?(false|disabled)\b")
_ON = {"boolean": "true", "feature": "enabled"}


@dataclass(frozen=True)
class MesonProject:
    options: list[str]  # for `meson setup`
    notes: list[str]
    conda: list[str]
    pip: list[str]
    cuda: bool
    may_use_gpu: bool
    has_tests: bool
    writes_source: bool


def read_meson_project(root: Path) -> MesonProject:
    files = [Path(each) for each in files_in([root]) if each.endswith(f"/{FILE_NAME}")]
    code = _code([each for each in files if "subprojects" not in each.relative_to(root).parts])
    project = next(_calls("project", _code([root / FILE_NAME])), "")
    languages = set(_texts(project)[1:])
    added = {language for call in _calls("add_languages", code) for language in _texts(call)}
    dependencies = [(_first_text(call).lower(), call) for call in _calls("dependency", code)]
    required = {name for name, call in dependencies if not re.search(r"\brequired\s*:(?!\s*true)|\bfallback\b", call)}
    conda = {CONDA_PACKAGES[name] for name in required & CONDA_PACKAGES.keys()}
    conda |= {"gfortran"} if "fortran" in languages | added else set()
    # Without its framework a project leaves its tests out, so that counts even where it is optional.
    if any(name == "boost" and "unit_test_framework" in _texts(call) for name, call in dependencies):
        conda.add(CONDA_PACKAGES["boost"])
    has_python_tests = any({"pytest", "unittest"} & set(_texts(call)) for call in _calls("test", code))
    switched, left = _switches(root, _first_text(project))
    return MesonProject(
        options=[f"-D{name}={value}" for name, value in switched.items()],
        notes=switch_notes(switched, left),
        conda=["meson", "pkg-config", *sorted(conda)],
        pip=read_packaging(root).other_packages() if has_python_tests else [],  # Meson builds the package itself
        cuda="cuda" in languages,
        may_use_gpu="cuda" not in languages
        and ("cuda" in added or any(name in GPU_PACKAGES for name, _ in dependencies)),
        has_tests=any(_calls("test", code)),
        writes_source=(root / "subprojects").is_dir(),  # Meson downloads into it, and keeps a lock there
    )


def _code(files: list[Path]) -> str:
    return "\n".join(_COMMENT.sub(r"\1", read_text(each)) for each in files if each.is_file())


def _calls(function: str, code: str) -> Iterator[str]:
    """Yields the arguments of each call."""
    return (found[1] for found in re.finditer(rf"(?<![\w.]){function}\s*{_ARGUMENTS}", code, re.DOTALL))


def _texts(arguments: str) -> list[str]:
    return [text.strip("'") for text in re.findall(_TEXT, arguments, re.DOTALL)]


def _first_text(arguments: str) -> str:
    return _texts(arguments)[0] if arguments.lstrip().startswith("'") else ""


def _switches(root: Path, project: str) -> tuple[dict[str, str], list[str]]:
    """Returns the values that turn on the tests and MPI, and the other options that may keep tests out."""
    switched, left = {}, []
    for call in _calls("option", _code([root / "meson.options", root / "meson_options.txt"])):
        option, kind = _first_text(call), re.search(r"\btype\s*:\s*'(\w+)'", call)
        name = OptionName(option, [project])
        if not kind or not (name.names_tests or name.names_mpi or name.names_gpu):
            continue
        if kind[1] in _ON and _OFF.search(call) and name.is_plain_switch:
            switched[option] = _ON[kind[1]]
        elif kind[1] not in _ON or _OFF.search(call) or name.is_doubtful:
            left.append(option)
    return switched, left
