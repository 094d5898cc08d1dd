"""Works out from a project's CMake files what its manifest needs.

What depends on loops, functions or computed variables is left to CMake, and to the `ctest` launch.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from gpumatrix.cli.commands.init.cmake_conditions import Truth
from gpumatrix.cli.commands.init.cmake_options import choose_options
from gpumatrix.cli.commands.init.cmake_presets import PresetChoice, choose_preset
from gpumatrix.cli.commands.init.cmake_scan import BUILD, SOURCE, CmakeCommand, scan, source_path
from gpumatrix.cli.commands.init.switches import OptionName
from gpumatrix.store.limits import read_text

GPU_PACKAGES = ("cuda", "cudatoolkit", "nccl", "nvshmem", "openacc", "opencl")
_FRAMEWORKS = {
    "gtest": r"g(test|mock)\b|GTest::",
    "catch2": r"(?i:catch2)|catch(_amalgamated)?\.hpp",
    "doctest": "doctest",
}
# conda-forge's packages, by the name that find_package knows in lower case. A project's tests need the first two
# even where it could do without.
_TEST_PACKAGES = {"catch2": "catch2", "doctest": "doctest"}
CONDA_PACKAGES = {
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
_LINE_FLAGS = {"C": "-g", "CXX": "-g", "Fortran": "-g", "CUDA": "-g -lineinfo"}
_CUDA_LIBRARY = re.compile(r"CUDA::(cublas|cufft|curand|cusolver|cusparse)(Lt|w)?")  # the built-in environment has none


@dataclass(frozen=True)
class Executable:
    path: str  # under the build folder
    framework: str | None
    ranks: int | None


@dataclass(frozen=True)
class CmakeProject:
    options: list[str]  # for the cmake command
    notes: list[str]  # for the user: what was chosen, and what was left
    preset: PresetChoice
    conda: list[str]
    cuda: bool
    may_use_gpu: bool  # only CMake can tell, or the user may turn CUDA on
    has_tests: bool
    ctest_folder: str | None  # under the build folder
    writes_source: bool
    executables: dict[str, Executable]  # to be launched, by the launch's name; none where CTest knows the tests
    has_unknown_executables: bool  # only CMake can tell their paths, or whether they are built


def read_cmake_project(root: Path) -> CmakeProject:
    root = root.resolve()
    commands = scan(root)
    preset = choose_preset(root)
    # With a test preset, the project itself has said what is to be tested.
    options = choose_options(commands, preset.variables, may_switch=not preset.tests)
    possible = [each for each in commands if each.runs(options.values) is not False]
    conda = {package for each in commands if (package := _conda_package(each, options.values))}
    if _naming("Fortran", possible):
        conda.add("gfortran")
    with_cuda = _naming("CUDA", possible)
    cuda = any(each.name in ("project", "enable_language") and each.runs(options.values) for each in with_cuda)
    conda |= _cuda_libraries([each for each in commands if each.is_likely(options.values)])
    uses_gpu = any(map(_asks_for_gpu, possible))
    cuda_switch = None if uses_gpu else _cuda_switch(commands, options.values, preset.variables)
    has_tests = any(each.adds_tests for each in commands)
    ctest_folder = min((str(each.folder) for each in commands if _enables_testing(each)), key=len, default=None)
    targets = [] if preset.tests or (has_tests and ctest_folder) else list(_executables(root, commands, options.values))
    line_flags, line_notes = _line_flags(preset, possible)
    return CmakeProject(
        options=[f"-D{name}={value}" for name, value in (options.changes | line_flags).items()],
        notes=preset.notes + line_notes + options.notes + _cuda_notes(cuda_switch, commands, options.values),
        preset=preset,
        conda=sorted(conda),
        cuda=cuda,
        may_use_gpu=not cuda and (uses_gpu or cuda_switch is not None),
        has_tests=has_tests,
        ctest_folder="." if preset.tests else ctest_folder,
        writes_source=any(_writes_source(each) for each in commands),
        executables=_likeliest_tests({name: each for name, each in targets if each}),
        has_unknown_executables=not all(each for _, each in targets),
    )


def _naming(language: str, commands: Sequence[CmakeCommand]) -> list[CmakeCommand]:
    """Returns the commands that enable a language, look for its compiler, or put it into a list."""
    names = ("project", "enable_language", "check_language", "set", "list")
    return [each for each in commands if each.name in names and language in ";".join(each.words).split(";")]


def _line_flags(preset: PresetChoice, commands: Sequence[CmakeCommand]) -> tuple[dict[str, str], list[str]]:
    """Returns the variables that give a preset's build line numbers and change nothing else, and notes on them."""
    if not preset.configure or preset.variables.get("CMAKE_BUILD_TYPE", "").lower() in ("debug", "relwithdebinfo"):
        return {}, []
    languages = {language for language in _LINE_FLAGS if _naming(language, commands)}
    if any(each.name == "project" and {*_LINE_FLAGS, "NONE"}.isdisjoint(each.words) for each in commands):
        languages |= {"C", "CXX"}
    wanted = {f"CMAKE_{language}_FLAGS": flags for language, flags in _LINE_FLAGS.items() if language in languages}
    taken = [name for name in wanted if {name, f"{name}_INIT"} & preset.variables.keys()]
    # CMake adds an _INIT variable to $CFLAGS and the like, which the variable itself would replace.
    added = {f"{name}_INIT": flags for name, flags in wanted.items() if name not in taken}
    notes = ["Added -g to the preset's build, which gives a crash its file and line."] if added else []
    if lacking := [name for name in taken if not re.search(r"(^|\s)-g", preset.variables.get(name, ""))]:
        notes.append(f"The preset sets {', '.join(lacking)}; for line numbers, repeat that in `options` with -g.")
    return added, notes


def _asks_for_gpu(command: CmakeCommand) -> bool:
    return command.package in GPU_PACKAGES or bool(_naming("CUDA", [command]))


def _cuda_switch(commands: Sequence[CmakeCommand], values: Mapping[str, Truth], given: Mapping[str, str]) -> str | None:
    """Returns the option that is off by default, and that alone would bring in the project's GPU code."""
    gated = [each for each in commands if _asks_for_gpu(each)]
    off = [name for name, value in values.items() if value is False and name not in given]
    named = (name for name in off if OptionName(name, ()).names_gpu)
    return next((name for name in named if any(each.is_likely({**values, name: True}) for each in gated)), None)


def _cuda_notes(switch: str | None, commands: Sequence[CmakeCommand], values: Mapping[str, Truth]) -> list[str]:
    if not switch:
        return []
    libraries = sorted(_cuda_libraries([each for each in commands if each.is_likely({**values, switch: True})]))
    needs = f" The built-in environment then needs {', '.join(libraries)} under `conda`." if libraries else ""
    return [f"The GPU code is not built until you add -D{switch}=ON; the tests ask for a GPU already.{needs}"]


def _cuda_libraries(commands: Sequence[CmakeCommand]) -> set[str]:
    """Returns conda-forge's packages for those of CUDA's libraries that the commands link."""
    words = (word for each in commands if each.name.endswith("link_libraries") for word in each.words)
    return {f"lib{found[1]}-dev" for word in words if (found := _CUDA_LIBRARY.fullmatch(word))}


def _conda_package(command: CmakeCommand, values: Mapping[str, Truth]) -> str | None:
    if not command.package:
        return None
    rest = command.words[1:]
    if command.package == "catch2" and rest and rest[0].startswith("2"):
        return "catch2<3"
    is_required = "REQUIRED" in rest and command.is_likely(values)
    return (_TEST_PACKAGES | CONDA_PACKAGES if is_required else _TEST_PACKAGES).get(command.package)


def _enables_testing(command: CmakeCommand) -> bool:
    return command.name == "enable_testing" or (command.name == "include" and command.words[:1] == ["CTest"])


def _writes_source(command: CmakeCommand) -> bool:
    """Tells whether the command writes a file into the source, or has a test run there."""
    if command.name == "configure_file":
        return any(word.startswith(SOURCE) for word in command.words[1:2])
    return any(key == "WORKING_DIRECTORY" and value.startswith(SOURCE) for key, value in pairwise(command.words))


def _executables(
    root: Path, commands: Sequence[CmakeCommand], values: Mapping[str, Truth]
) -> Iterator[tuple[str, Executable | None]]:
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
                if not path or not command.is_likely(values):
                    yield name, None
                    continue
                sources += about["target_sources", name]
                files = [source_path(root, command.folder, each) for each in sources]
                yield name, _describe(path, files, about["target_link_libraries", name])


def _output_path(folder: Path, output: str, name: str, properties: dict[str, str]) -> str | None:
    """Returns an executable's path under the build folder, or None if it lies elsewhere or has a variable in it."""
    output = properties.get("RUNTIME_OUTPUT_DIRECTORY", output)
    start = "" if output.startswith((BUILD, SOURCE)) else f"{BUILD}/{folder}"
    path = os.path.normpath(os.path.join(start, output, properties.get("OUTPUT_NAME", name)))
    return path.removeprefix(f"{BUILD}/") if path.startswith(f"{BUILD}/") and "$" not in path else None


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
