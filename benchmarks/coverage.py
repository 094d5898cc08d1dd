"""The goal for --coverage: it costs little more than the same instrumented tests and tools by hand, and agrees."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.measure import HOST, ROOT, Row, gpumatrix, medians, pinned_tools, ratio_row, record, run, shell_loop
from gpumatrix.environment.conda import tools
from gpumatrix.supervisor.launchers import openmpi_settings

COMPILED = "simple-90-mpi"
MODULES, FUNCTIONS = 20, 10
# It builds no large list, whose cost would vary with the layout of the heap.
_FUNCTION = """
def f{number}(rank, size):
    total, steps = 0, range(size)
    if rank % 2:
        steps = reversed(steps)
    elif rank > 9:
        steps = ()
    for step in steps:
        total += step * {number}
    return total
"""
_TEST = """
def test_{module}_{number}():
    from halo import m{module}
    assert len(set(MPI.COMM_WORLD.allgather(m{module}.f{number}(MPI.COMM_WORLD.rank, {steps})))) == 1
"""
UNITS = 40
_UNIT = """
#include <map>
#include <vector>
long sum{number}(int size) {{
    std::map<int, std::vector<long>> blocks;
    for (int step = 0; step < size; step++) blocks[step % {number}].push_back(step);
    return size < 0 ? -1 : blocks.size();
}}
"""
_MAIN = """
#include <mpi.h>
{declarations}
int main() {{
    MPI_Init(nullptr, nullptr);
    long total = {calls};
    MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
    return total <= 0;
}}
"""
_LIBRARY = """
build.run = ["cmake -S {source} -B {build} -G Ninja -DCMAKE_CXX_COMPILER=mpicxx", "cmake --build {build}"]
suites.s.launches = [{ name = "a", command = "{build}/sums", ranks = 2 }]
"""


def coverage(scratch: Path) -> Iterator[Row]:
    programs = tools.prefix("gcovr") / "bin"
    yield _compiled(f"warm `{COMPILED} --coverage`", ROOT, COMPILED, scratch, programs)
    _write_library(scratch / "library")
    yield _compiled(f"`--coverage` of {UNITS} C++ files on 2 ranks", scratch / "library", "s", scratch, programs)
    yield _python("short", 150_000, scratch, programs)
    yield _python("long", 750_000, scratch, programs)


def _compiled(what: str, project: Path, session: str, scratch: Path, programs: Path) -> Row:
    ours = partial(gpumatrix, "run", session, *HOST, "--coverage", "--out", scratch / "out", cwd=project)
    ours()
    done = record(scratch / "out", session)
    build = re.findall(r"\S+/build(?=/)", done["launches"][0]["command"])[0]
    script = f"""find {build} -name '*.gcda' -delete
        {_loop(done)}
        {programs}/gcovr {build} --gcov-exclude-directories '.*CompilerId.*' -x {scratch}/gcovr.xml 2>/dev/null"""
    with_us, by_hand = medians(ours, partial(run, "bash", "-c", script, cwd=project, env=pinned_tools()), rounds=3)
    _require_agreement(scratch / "out" / session / "coverage.xml", scratch / "gcovr.xml")
    return ratio_row(what, with_us.seconds, by_hand.seconds, "mpirun and gcovr", 1.2)


def _python(length: str, steps: int, scratch: Path, programs: Path) -> Row:
    project = scratch / length
    _write_project(project, steps)
    ours = partial(gpumatrix, "-C", project, "run", "s", *HOST, "--coverage", "--out", scratch / "out")
    ours()
    loop = _loop(record(scratch / "out", "s")).replace("-m pytest", "-m coverage run -p -m pytest")
    script = f"{loop}\npython3 -m coverage combine -q\npython3 -m coverage xml -q -o {scratch}/python.xml"
    env = pinned_tools() | {
        "PYTHONPATH": str(next(programs.parent.glob("lib/python3.*/site-packages"))),
        "PYTEST_ADDOPTS": "-p no:cacheprovider",
    }
    with_us, by_hand = medians(ours, partial(run, "bash", "-c", script, cwd=project, env=env), rounds=3)
    _require_agreement(scratch / "out/s/coverage.xml", scratch / "python.xml")
    what = f"`--coverage` of {MODULES * FUNCTIONS} {length} Python tests on 2 ranks"
    return ratio_row(what, with_us.seconds, by_hand.seconds, "mpirun and coverage.py", 1.2)


def _write_library(project: Path) -> None:
    project.mkdir()
    numbers = range(1, UNITS + 1)
    for number in numbers:
        (project / f"sum{number}.cpp").write_text(_UNIT.format(number=number))
    declarations = "".join(f"long sum{number}(int);" for number in numbers)
    calls = " + ".join(f"sum{number}(100000)" for number in numbers)
    (project / "main.cpp").write_text(_MAIN.format(declarations=declarations, calls=calls))
    cmake = "cmake_minimum_required(VERSION 3.20)\nproject(sums CXX)\nfile(GLOB all *.cpp)\nadd_executable(sums ${all})"
    (project / "CMakeLists.txt").write_text(cmake)
    (project / "gpumatrix.toml").write_text(_LIBRARY)


def _write_project(project: Path, steps: int) -> None:
    (project / "halo").mkdir(parents=True)
    (project / "halo/__init__.py").touch()
    tests = ["from mpi4py import MPI"]
    for module in range(MODULES):
        (project / f"halo/m{module}.py").write_text("".join(_FUNCTION.format(number=n) for n in range(FUNCTIONS)))
        tests += [_TEST.format(module=module, number=number, steps=steps) for number in range(FUNCTIONS)]
    (project / "test_halo.py").write_text("\n".join(tests))
    (project / ".coveragerc").write_text("[run]\nbranch = true\nsource = .\n")
    (project / "gpumatrix.toml").write_text('suites.s.launches = [{ name = "a", pytest = "test_halo.py", ranks = 2 }]')


def _loop(done: dict[str, Any]) -> str:
    """The recorded launches with our MPI settings, but with their counters where the tools keep them by default."""
    for launch in done["launches"]:
        launch["env"] = {name: value for name, value in launch["env"].items() if not re.search("GCOV|COVERAGE", name)}
    return shell_loop(done["launches"], openmpi_settings.defaults(done["machine"]["mpi"], "/dev/shm"))


def _require_agreement(ours: Path, theirs: Path) -> None:
    """Compares which lines have run. How often may differ, as where a rank polls."""

    def lines(xml: Path) -> set[tuple[str | None, str | None, bool]]:
        files = ElementTree.parse(xml).iter("class")
        pairs = ((file, line) for file in files for line in file.findall("lines/line"))
        return {(file.get("filename"), line.get("number"), line.get("hits") != "0") for file, line in pairs}

    if differing := lines(ours) ^ lines(theirs):
        sys.exit(f"--coverage and the run by hand differ in {len(differing)} lines, such as {differing.pop()}")
