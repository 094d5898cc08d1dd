"""What a warm run costs: after an edit, and in a large repository."""

import shutil
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.measure import HOST, ROOT, Cost, Row, added_row, gpumatrix, medians, pinned_tools, run
from gpumatrix.supervisor.launchers import openmpi_settings

CONFIGURE = "cmake -S {source} -B {build} -G Ninja -DCMAKE_BUILD_TYPE=Debug"
GIT = ("git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid")
LISTS = """cmake_minimum_required(VERSION 3.24)
project(ring CXX)
find_package(MPI REQUIRED)
find_package(GTest REQUIRED)
enable_testing()
add_executable(ring_test ring.cpp ring_test.cpp)
target_link_libraries(ring_test MPI::MPI_CXX GTest::gtest)
add_test(NAME ring COMMAND mpirun --allow-run-as-root --oversubscribe -n 2 $<TARGET_FILE:ring_test>)
"""
MANIFEST = f"""build.run = ["{CONFIGURE}", "cmake --build {{build}}"]
suites.s.launches = [{{ name = "a", gtest = "ring_test", ranks = 2 }}]
"""


def _commit(folder: Path) -> None:
    for command in (("init", "-q"), ("add", "--all"), ("commit", "-qm", "all")):
        run(*GIT, *command, cwd=folder)


def edits(scratch: Path) -> Iterator[Row]:
    """Each side has its own copy, and every edit is a new one, so that ccache has none of them."""
    ours, theirs = scratch / "ours", scratch / "theirs"
    for folder in (ours, theirs):
        shutil.copytree(ROOT / "examples/cmake", folder, ignore=shutil.ignore_patterns("gpumatrix-results"))
        (folder / "CMakeLists.txt").write_text(LISTS)
        (folder / "gpumatrix.toml").write_text(MANIFEST)
        _commit(folder)
    env, numbers = pinned_tools(), count()
    tuned = env | openmpi_settings.defaults("5.0", "/dev/shm")
    run("sh", "-c", CONFIGURE.format(source=theirs, build=scratch / "build"), env=env)

    def edit(path: Path, line: str) -> None:
        with path.open("a") as file:
            file.write(line.format(f"{scratch.name.strip('_')}_{next(numbers)}"))

    def by_hand(variables: dict[str, str], name: str, line: str) -> Cost:
        edit(theirs / name, line)
        return run("sh", "-c", "cmake --build . && ctest", cwd=scratch / "build", env=variables)

    def by_gpumatrix(name: str, line: str) -> Cost:
        edit(ours / name, line)
        return gpumatrix("run", "s", *HOST, cwd=ours)

    changes = {
        "a source": ("ring.cpp", "int {};\n"),
        "a source with gtests": ("ring_test.cpp", "int {};\n"),
        "a comment in `CMakeLists.txt`": ("CMakeLists.txt", "# {}\n"),
    }
    for what, change in changes.items():
        with_us, plain, same = medians(
            partial(by_gpumatrix, *change), partial(by_hand, env, *change), partial(by_hand, tuned, *change)
        )
        yield added_row(f"edit {what}, and rerun", with_us.seconds, plain.seconds, "`cmake --build && ctest`", 1)
        yield added_row(f"edit {what}, and rerun", with_us.seconds, same.seconds, "the same with our MPI settings", 1)


def large(scratch: Path) -> Iterator[Row]:
    manifest = 'build.run = "cp -r data {build}"\nsuites.s.launches = { name = "a", command = "true" }\n'
    folders = []
    for files in (100, 100_000):
        folders.append(scratch / str(files))
        for number in range(files):
            path = folders[-1] / f"data/{number // 2000}/{number // 20}/file-{number}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(number))
        (folders[-1] / "gpumatrix.toml").write_text(manifest)
        _commit(folders[-1])
    env = {"GPUMATRIX_CACHE": str(scratch / "cache")}
    small, big = medians(*(partial(gpumatrix, "run", "s", "--runtime", "host", cwd=each, env=env) for each in folders))
    yield added_row(
        "a warm run, with 100,000 files each in the source and the build", big.seconds, small.seconds, "100 files", 2
    )
