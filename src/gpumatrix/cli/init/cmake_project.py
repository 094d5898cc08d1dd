"""What a CMake project needs in its manifest."""

import os
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from gpumatrix.cli.init.cmake_language import UNKNOWN
from gpumatrix.cli.init.cmake_walk import BUILD, Step, Walk
from gpumatrix.store.limits import read_text

# The switches that `init` turns on: those for the tests as a whole, and for MPI.
_WANTED = re.compile(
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


@dataclass
class Program:
    path: str  # under the build folder
    sources: list[Path]
    libraries: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n".join(read_text(path) for path in self.sources if os.path.isfile(path))

    @property
    def kind(self) -> str | None:
        mentions = " ".join([*re.findall(r"#\s*include\s*(\S+)", self.text), *self.libraries])
        return next((name for name, pattern in _FRAMEWORKS.items() if re.search(pattern, mentions)), None)

    @property
    def ranks(self) -> int | None:
        """doctest's cases say how many they need."""
        wanted = [int(count) for count in re.findall(r'MPI_TEST_CASE\(\s*".*?",\s*(\d+)', self.text)]
        return max([2, *wanted]) if re.search(r"\bMPI_[A-Z]|[/<_]mpi\.h", self.text) else None


@dataclass
class CmakeProject:
    options: list[str] = field(default_factory=list)  # of cmake
    conda: list[str] = field(default_factory=list)
    cuda: bool = False
    has_tests: bool = False
    tests_in: str | None = None  # the folder under the build that CTest starts from
    writes_source: bool = False
    programs: dict[str, Program] = field(default_factory=dict)

    @property
    def binaries(self) -> dict[str, Program]:
        """Those to launch, by the launch's name: none where CTest knows the tests, or else the likeliest."""
        if self.has_tests and self.tests_in:
            return {}
        known = {re.sub(r"[^\w-]", "-", name, flags=re.ASCII): each for name, each in self.programs.items()}
        known = {name.strip("-_"): each for name, each in known.items() if UNKNOWN not in each.path}
        with_framework = {name: each for name, each in known.items() if each.kind}
        return with_framework or {name: each for name, each in known.items() if "test" in each.path.lower()} or known

    def take(self, step: Step) -> None:
        words = step.words
        self.has_tests |= bool(_ADDS_TESTS.fullmatch(step.name))
        self.writes_source |= _writes_source(step)
        if step.name == "enable_testing" or (step.name == "include" and words[:1] == ["CTest"]):
            here = _in_build(step.variables["CMAKE_CURRENT_BINARY_DIR"])
            self.tests_in = min(filter(None, (self.tests_in, here)), key=len)
        elif step.name in ("project", "enable_language"):
            self.cuda |= "CUDA" in words
            self.conda += ["gfortran"] if "Fortran" in words else []
        elif step.name == "cmake_minimum_required" and words[1:] and _is_too_old(words[1]):
            self.options.append("-DCMAKE_POLICY_VERSION_MINIMUM=3.5")
        elif step.name == "find_package" and words:
            self.conda += _packages_for(words)
        elif words and UNKNOWN not in words[0]:
            self._take_target(step)

    def _take_target(self, step: Step) -> None:
        name, *rest = step.words
        variables, program = step.variables, self.programs.get(name)
        sources = [Path(variables["CMAKE_CURRENT_SOURCE_DIR"], word) for word in rest if UNKNOWN not in word]
        if step.name == "add_executable" and {"IMPORTED", "ALIAS", "EXCLUDE_FROM_ALL"}.isdisjoint(rest):
            folder = variables.get("CMAKE_RUNTIME_OUTPUT_DIRECTORY") or variables.get("EXECUTABLE_OUTPUT_PATH", "")
            self.programs[name] = Program(_output(variables, folder, name), sources)
        elif program and step.name == "target_sources":
            program.sources += sources
        elif program and step.name == "target_link_libraries":
            program.libraries += rest
        elif program and step.name == "set_target_properties":
            properties = dict(zip(rest[1::2], rest[2::2], strict=False))
            folder, file = os.path.split(f"{BUILD}/{program.path}")
            folder = properties.get("RUNTIME_OUTPUT_DIRECTORY", folder)
            program.path = _output(variables, folder, properties.get("OUTPUT_NAME", file))


def read_cmake_project(folder: Path) -> CmakeProject:
    project, walk = CmakeProject(), Walk(folder, lambda name: _WANTED.fullmatch(name) is not None)
    for step in walk.steps():
        project.take(step)
    project.options = [*dict.fromkeys(project.options), *(f"-D{name}=ON" for name in walk.turned_on)]
    project.conda = sorted(set(project.conda))
    return project


def _output(variables: dict[str, str], folder: str, name: str) -> str:
    is_whole = folder.startswith(BUILD)
    return _in_build(os.path.join("" if is_whole else variables["CMAKE_CURRENT_BINARY_DIR"], folder, name))


def _in_build(path: str) -> str:
    """One that lies elsewhere cannot be named."""
    return os.path.relpath(path, BUILD) if path.startswith(BUILD) else UNKNOWN


def _is_too_old(version: str) -> bool:
    """CMake 4 refuses a project that knows nothing of 3.5."""
    return [int(number) for number in re.findall(r"\d+", version.rpartition("...")[2])] < [3, 5]


def _packages_for(words: list[str]) -> list[str]:
    name = words[0].lower()
    if name == "catch2" and words[1:] and words[1].startswith("2"):
        return ["catch2<3"]
    if name in _TEST_PACKAGES:
        return [_TEST_PACKAGES[name]]
    return [_PACKAGES[name]] if name in _PACKAGES and "REQUIRED" in words else []


def _writes_source(step: Step) -> bool:
    """Or has a test run there."""
    source, words = step.variables["CMAKE_SOURCE_DIR"], step.words
    if step.name == "configure_file":
        return any(word.startswith(source) for word in words[1:2])
    return any(key == "WORKING_DIRECTORY" and value.startswith(source) for key, value in pairwise(words))
