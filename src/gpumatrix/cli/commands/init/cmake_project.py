"""Scans a project's CMake files for what its manifest needs.

The scan works out no condition, loop or function, and none of the project's own variables.
What depends on those is left to CMake, and to the `ctest` launch.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gpumatrix.store.limits import read_text

_SOURCE, _BUILD = "{source}", "{build}"
_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_IN_PARENTHESES = r"\((?:[^()]|\([^()]*\))*+\)"
_COMMENT = re.compile(rf"({_QUOTED})|#\[(=*)\[.*?\]\2\]|#[^\n]*", re.DOTALL)  # quoted text is matched to be kept
_COMMAND = re.compile(rf'\b(\w+)[ \t]*\(((?:{_QUOTED}|[^"()]|{_IN_PARENTHESES})*+)\)', re.DOTALL)
_WORD = re.compile(rf'{_QUOTED}|[^\s"()]+', re.DOTALL)
_BLOCKS = ("if", "foreach", "while", "function", "macro")
_VENDORED = re.compile(r"(3rd|third)[-_]?party|extern(al)?s?|vendor|deps|g(oogle)?test|catch2?|doctest", re.IGNORECASE)
# The switches that `init` turns on: those for the tests as a whole, and for MPI.
_SWITCH = re.compile(
    r"(?!.*(DISABLE|SKIP|NO_|ONLY|INSTALL|LONG|SLOW|PERF|FUZZ|SYSTEM|EXTERNAL|BUNDLED|DOWNLOAD|PYTHON|GPU|CUDA|HIP))"
    r"(\w+_)?((UNIT_?)?TEST(S|ING)|(BUILD|ENABLE|WITH)_TEST|(USE|ENABLE|WITH)_?MPI)"
    r"|(?!.*(HAVE|HAS|DIRECT|AWARE))([^_]+_)?MPI",
    re.IGNORECASE,
)
_ADDS_TESTS = re.compile(r"(\w+_)?add_\w*tests?|\w+_discover_tests|parseandaddcatchtests")
_FRAMEWORKS = {
    "gtest": r"g(test|mock)\b|GTest::",
    "catch2": r"(?i:catch2)|catch(_amalgamated)?\.hpp",
    "doctest": "doctest",
}
# conda-forge's packages, by the name that find_package knows in lower case. A project's tests need the first two
# even where it could do without.
_TEST_PACKAGES = {"catch2": "catch2", "doctest": "doctest"}
_PACKAGES = {
    **{name: name for name in ("benchmark", "cli11", "fftw", "fmt", "gflags", "glog", "gsl", "kokkos", "metis")},
    **{name: name for name in ("nlohmann_json", "parmetis", "pybind11", "spdlog", "yaml-cpp")},
    "blas": "openblas",
    "boost": "libboost-devel",
    "eigen3": "eigen",
    "fftw3": "fftw",
    "hdf5": "hdf5=*=mpi_*",
    "lapack": "openblas",
    "pkgconfig": "pkg-config",
    "tbb": "tbb-devel",
    "zlib": "zlib",
}


class CmakeCommand(NamedTuple):
    name: str  # in lower case
    words: list[str]
    folder: Path  # relative to the project
    blocks: list[list[str]]  # the condition of each `if` around it; no words for an `else`, a loop or a function

    @property
    def is_reached(self) -> bool:
        """Tells whether all conditions around the command start with a switch for tests or MPI."""
        return all(words and _SWITCH.fullmatch(words[0]) for words in self.blocks)


@dataclass(frozen=True)
class Executable:
    path: str  # under the build folder
    framework: str | None
    ranks: int | None


@dataclass(frozen=True)
class CmakeProject:
    options: list[str]  # for the cmake command
    conda: list[str]
    cuda: bool
    has_tests: bool
    ctest_folder: str | None  # under the build folder
    writes_source: bool
    executables: dict[str, Executable]  # to be launched, by the launch's name; none where CTest knows the tests
    has_unknown_executables: bool  # only CMake can tell their paths, or whether they are built


def read_cmake_project(root: Path) -> CmakeProject:
    root = root.resolve()
    commands = list(_scan(root, root / "CMakeLists.txt", Path(), "${PROJECT_NAME}", [], set()))
    enabling = [each for each in commands if each.name in ("project", "enable_language")]
    conda = {package for each in commands if (package := _conda_package(each))}
    if any("Fortran" in each.words and each.is_reached for each in enabling):
        conda.add("gfortran")
    has_tests = any(_ADDS_TESTS.fullmatch(each.name) for each in commands)
    ctest_folder = min((str(each.folder) for each in commands if _enables_testing(each)), key=len, default=None)
    targets = [] if has_tests and ctest_folder else list(_executables(root, commands))
    return CmakeProject(
        options=list(dict.fromkeys(option for each in commands if (option := _option(each)))),
        conda=sorted(conda),
        cuda=any("CUDA" in each.words and not each.blocks for each in enabling),
        has_tests=has_tests,
        ctest_folder=ctest_folder,
        writes_source=any(_writes_source(each) for each in commands),
        executables=_likeliest_tests({name: each for name, each in targets if each}),
        has_unknown_executables=not all(each for _, each in targets),
    )


def _scan(
    root: Path, file: Path, folder: Path, project: str, around: list[list[str]], seen: set[Path]
) -> Iterator[CmakeCommand]:
    """Yields the commands of a file, and of the project's own files that it names."""
    if not os.path.isfile(file) or file.resolve() in seen or not file.is_relative_to(root):
        return
    seen.add(file.resolve())
    text = _COMMENT.sub(r"\1", read_text(file))
    blocks: list[list[str]] = []
    for name, arguments in _COMMAND.findall(text):
        name = name.lower()
        words = [_fill(word.strip('"'), folder, project) for word in _WORD.findall(arguments)]
        if name == "project" and words:
            project = words[0]
        if name in ("else", "elseif") or (name.startswith("end") and name[3:] in _BLOCKS):
            del blocks[-1:]
        if name in (*_BLOCKS, "else", "elseif"):
            blocks.append(words if name == "if" else [])
        yield CmakeCommand(name, words, folder, around + blocks)
        if name == "add_subdirectory" and words and not any(map(_VENDORED.fullmatch, Path(words[0]).parts[-2:])):
            inner = _source_path(root, folder, words[0])
            relative = Path(os.path.relpath(inner, root))
            yield from _scan(root, inner / "CMakeLists.txt", relative, project, around + blocks, seen)
        elif name == "include" and words:
            for included in (_source_path(root, folder, words[0]), root / "cmake" / f"{words[0]}.cmake"):
                yield from _scan(root, included, folder, project, around + blocks, seen)


def _fill(word: str, folder: Path, project: str) -> str:
    """Fills in CMake's own variables for the project's name and folders. All others stay."""
    values = {"PROJECT_NAME": project}
    for name, top in (("SOURCE_DIR", _SOURCE), ("BINARY_DIR", _BUILD)):
        values |= {f"CMAKE_{name}": top, f"PROJECT_{name}": top, f"CMAKE_CURRENT_{name}": f"{top}/{folder}"}
    return re.sub(r"\$\{(\w+)\}", lambda found: values.get(found[1], found[0]), word)


def _source_path(root: Path, folder: Path, word: str) -> Path:
    return Path(os.path.normpath(root / folder / word.replace(_SOURCE, str(root))))


def _option(command: CmakeCommand) -> str | None:
    match command.name, command.words:
        case "cmake_minimum_required", [_, version, *_] if _is_too_old(version):
            return "-DCMAKE_POLICY_VERSION_MINIMUM=3.5"
        case "option" | "cmake_dependent_option", [name, *rest]:
            default = rest[1] if rest[1:] else "OFF"
        case "set", [name, default, "CACHE", *rest] if "FORCE" not in rest:
            pass
        case _:
            return None
    is_on = default.upper() in ("ON", "TRUE", "YES", "Y", "1")
    return f"-D{name}=ON" if _SWITCH.fullmatch(name) and not is_on else None


def _is_too_old(version: str) -> bool:
    """Tells whether CMake 4 refuses the project, because it knows nothing of 3.5."""
    return [int(number) for number in re.findall(r"\d+", version.rpartition("...")[2])] < [3, 5]


def _conda_package(command: CmakeCommand) -> str | None:
    if command.name != "find_package" or not command.words:
        return None
    name, *rest = command.words
    if name.lower() == "catch2" and rest and rest[0].startswith("2"):
        return "catch2<3"
    is_required = "REQUIRED" in rest and command.is_reached
    return (_TEST_PACKAGES | _PACKAGES if is_required else _TEST_PACKAGES).get(name.lower())


def _enables_testing(command: CmakeCommand) -> bool:
    return command.name == "enable_testing" or (command.name == "include" and command.words[:1] == ["CTest"])


def _writes_source(command: CmakeCommand) -> bool:
    """Tells whether the command writes a file into the source, or has a test run there."""
    if command.name == "configure_file":
        return any(word.startswith(_SOURCE) for word in command.words[1:2])
    return any(key == "WORKING_DIRECTORY" and value.startswith(_SOURCE) for key, value in pairwise(command.words))


def _executables(root: Path, commands: Sequence[CmakeCommand]) -> Iterator[tuple[str, Executable | None]]:
    """Yields each target's name, with None where only CMake can tell its path or whether it is built."""
    output_folders: dict[Path, str] = {}  # by the source folder that sets one, for itself and those below
    about: defaultdict[tuple[str, str], list[str]] = defaultdict(list)  # the further words, by command and target
    for name, words, _, _ in commands:
        about[name, "".join(words[:1])] += words[1:]
    for command in commands:
        match command.name, command.words:
            case "set", ["CMAKE_RUNTIME_OUTPUT_DIRECTORY" | "EXECUTABLE_OUTPUT_PATH", value, *_]:
                output_folders[command.folder] = value
            case "add_executable", [name, *sources] if {"IMPORTED", "ALIAS", "EXCLUDE_FROM_ALL"}.isdisjoint(sources):
                outwards = (command.folder, *command.folder.parents)
                output = next((output_folders[each] for each in outwards if each in output_folders), "")
                path = _output_path(command.folder, output, name, dict(pairwise(about["set_target_properties", name])))
                if not path or not command.is_reached:
                    yield name, None
                    continue
                sources += about["target_sources", name]
                files = [_source_path(root, command.folder, each) for each in sources]
                yield name, _describe(path, files, about["target_link_libraries", name])


def _output_path(folder: Path, output: str, name: str, properties: dict[str, str]) -> str | None:
    """Returns an executable's path under the build folder, or None if it lies elsewhere or has a variable in it."""
    output = properties.get("RUNTIME_OUTPUT_DIRECTORY", output)
    start = "" if output.startswith((_BUILD, _SOURCE)) else f"{_BUILD}/{folder}"
    path = os.path.normpath(os.path.join(start, output, properties.get("OUTPUT_NAME", name)))
    return path.removeprefix(f"{_BUILD}/") if path.startswith(f"{_BUILD}/") and "$" not in path else None


def _describe(path: str, sources: Sequence[Path], libraries: Sequence[str]) -> Executable:
    code = "\n".join(read_text(each) for each in sources if os.path.isfile(each))
    mentions = " ".join([*re.findall(r"#\s*include\s*(\S+)", code), *libraries])
    framework = next((name for name, pattern in _FRAMEWORKS.items() if re.search(pattern, mentions)), None)
    # Where its sources are in a variable, only its libraries tell.
    if not re.search(r"\bMPI_[A-Z]|[/<_]mpi\.h", code or mentions):
        return Executable(path, framework, None)
    doctest_ranks = [int(count) for count in re.findall(r'MPI_TEST_CASE\(\s*".*?",\s*(\d+)', code)]
    return Executable(path, framework, max([2, *doctest_ranks]))


def _likeliest_tests(targets: dict[str, Executable]) -> dict[str, Executable]:
    named = {re.sub(r"[^\w-]", "-", name, flags=re.ASCII).strip("-_"): each for name, each in targets.items()}
    with_framework = {name: each for name, each in named.items() if each.framework}
    return with_framework or {name: each for name, each in named.items() if "test" in each.path.lower()} or named
