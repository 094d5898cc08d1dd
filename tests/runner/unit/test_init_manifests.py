"""What `init` writes for projects of many shapes. e2e/test_init.py runs some."""

import textwrap
import tomllib
from argparse import Namespace

import pytest

from gpumatrix.cli.commands import init
from gpumatrix.errors import UsageError
from gpumatrix.manifest import parse_manifest

GTEST = "#include <gtest/gtest.h>\n"
MPI = "#include <mpi.h>\n"
PACKAGE = '[build-system]\nrequires = []\n[project]\nname = "mine"\n'


@pytest.fixture
def written(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        assert init.main(Namespace(folder=tmp_path, kind=None)) == 0
        tables = tomllib.loads((tmp_path / "gpumatrix.toml").read_text())
        parse_manifest(tables, "written")
        return tables

    return write


def launches(tables):
    return {each.pop("name"): each for each in tables["suites"]["tests"]["launches"]}


def options(tables):
    return set(tables["build"]["run"][0].split()[7:])


def test_cmake_gets_line_numbers_and_the_switches_for_tests_and_mpi(written):
    tables = written(
        {
            "CMakeLists.txt": """
                cmake_minimum_required(VERSION 2.8)
                project(a C)
                option(A_BUILD_TESTS "the tests (all of them)" OFF)
                option(A_USE_MPI "" OFF)
                option(A_LONG_TESTS "" OFF)
                option(A_DISABLE_TESTS "" OFF)
                option(A_USE_CUDA "" OFF)
                # option(B_TESTS "" OFF)
                add_subdirectory(third_party/googletest)
                if(A_USE_CUDA)
                  enable_language(CUDA)
                  find_package(Boost REQUIRED)
                endif()
                if(A_BUILD_TESTS AND NOT (A_DISABLE_TESTS OR WIN32))
                  add_subdirectory(tests)
                endif()
            """,
            "third_party/googletest/CMakeLists.txt": 'option(gtest_build_tests "" OFF)',
            "tests/CMakeLists.txt": """
                enable_testing()
                find_package(Catch2 2.13)
                find_package(Eigen3 REQUIRED)
                find_package(HDF5)
                catch_discover_tests(a)
            """,
        }
    )
    assert options(tables) == {
        *("-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_POLICY_VERSION_MINIMUM=3.5", "-DA_BUILD_TESTS=ON", "-DA_USE_MPI=ON"),
        "-DCMAKE_CUDA_FLAGS=-lineinfo",
    }
    assert tables["environment"] == {"conda": ["catch2<3", "eigen"]}
    assert launches(tables) == {"ctest": {"ctest": "tests", "gpus": 1}} and "sm" not in tables["suites"]["tests"]


def test_without_ctest_the_binaries_are_launched(written, tmp_path):
    tables = written(
        {
            "CMakeLists.txt": """
                project(a CXX)
                add_executable(tool tool.cpp)
                add_executable(${PROJECT_NAME}-doc doc.cpp)
                set_target_properties(a-doc PROPERTIES OUTPUT_NAME "my doc")
                add_test(NAME idle COMMAND tool)  # there is no enable_testing()
                add_subdirectory(unit)
            """,
            "unit/CMakeLists.txt": """
                function(check file)
                  get_filename_component(name ${file} NAME_WE)
                  add_executable(${name} ${file} ${ARGN})
                endfunction()
                file(GLOB files CONFIGURE_DEPENDS *_test.cpp)
                foreach(file IN LISTS files)
                  check(${file})
                endforeach()
                add_executable(serial_test ${CMAKE_CURRENT_SOURCE_DIR}/serial_test.cpp)
                set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
                add_executable(linked ${SOURCES})
                if(WITH_HIP)
                  add_executable(hip_test serial_test.cpp)
                endif()
                target_link_libraries(linked Catch2::Catch2WithMain MPI::MPI_CXX)
            """,
            "tool.cpp": MPI,
            "doc.cpp": '#include "doctest/extensions/doctest_mpi.h"\nMPI_TEST_CASE("a, b", 3) {}',
            "unit/ranks_test.cpp": GTEST + MPI,
            "unit/serial_test.cpp": GTEST,
        }
    )
    assert launches(tables) == {
        "a-doc": {"doctest": "my doc", "ranks": 3},
        "serial_test": {"gtest": "unit/serial_test"},
        "linked": {"catch2": "bin/linked", "ranks": 2},
    }
    assert "Only CMake can name some" in (tmp_path / "gpumatrix.toml").read_text()


def test_included_files_are_scanned_and_only_declared_switches_are_set(written, tmp_path):
    cmake = (
        'project(a)\nmessage("# (")\ninclude(Options)\nif(WITH_MPI)\nendif()\ninclude(${PROJECT_SOURCE_DIR}/t.cmake)'
    )
    files = {"cmake/Options.cmake": 'set(A_TESTS NO CACHE BOOL "")', "t.cmake": "include(CTest)\nadd_test(a b)"}
    tables = written({"CMakeLists.txt": cmake, **files})
    assert options(tables) == {"-DCMAKE_BUILD_TYPE=Debug", "-DA_TESTS=ON"}
    assert launches(tables) == {"ctest": {"ctest": "."}}
    assert "Only CMake" not in (tmp_path / "gpumatrix.toml").read_text()


def test_a_binary_without_a_framework_is_a_command(written):
    cmake = "add_executable(tool a.c)\nadd_executable(test_sum a.c)\nconfigure_file(a.in ${CMAKE_SOURCE_DIR}/a.h)"
    tables = written({"CMakeLists.txt": cmake, "a.c": MPI})
    assert launches(tables) == {"test_sum": {"command": "{build}/test_sum", "cwd": "{build}", "ranks": 2}}
    assert tables["project"]["source"] == "copy"


@pytest.mark.parametrize(
    "cmake", ["if(", 'set(a "', "add_subdirectory(.)", "function(a)\na()\nendfunction()\na()", ")"]
)
def test_cmake_that_cannot_be_followed_still_gives_a_manifest(written, cmake):
    assert launches(written({"CMakeLists.txt": cmake})) == {"ctest": {"ctest": "."}}


@pytest.mark.parametrize(
    ("imports", "ranks", "stage"),
    [
        ("import os, torch, mpi4py", 2, "torch"),
        ("import os; from mpi4py import MPI", 2, None),
        ("import torch.nn as nn", None, "torch"),
        ('"""\nimport torch\n"""\n# import mpi4py\nimport torchless', None, None),
        ('import mpi4py, subprocess\nSTART = ["mpirun"]', None, None),
    ],
)
def test_the_imports_of_the_tests_choose_ranks_and_torch(written, imports, ranks, stage):
    tables = written({"tests/test_a.py": f"{imports}\ndef test_a(): pass"})
    assert (launches(tables)["pytest"].get("ranks"), tables["suites"]["tests"].get("stage")) == (ranks, stage)


@pytest.mark.parametrize(
    ("code", "launch", "cpu"),
    [
        ('dist.init_process_group("nccl")', {"start": "torchrun", "ranks": 2, "gpus": "{ranks}"}, None),
        ('dist.init_process_group("gloo")  # not on cuda', {"start": "torchrun", "ranks": 2}, None),
        ("torch.multiprocessing.spawn(print, nprocs=4)", {"start": "direct", "ranks": 4}, None),
        ('run(["torchrun", "--nproc-per-node=3"])\nworld_size = 512', {"start": "direct", "ranks": 3}, None),
        ("import mpi4py\ntorch.cuda.is_available()", {"ranks": 2, "gpus": "{ranks}"}, True),
    ],
)
def test_a_suite_of_torch_distributed_gets_its_ranks_and_gpus(written, code, launch, cpu):
    tables = written({"tests/test_a.py": f"import torch.distributed as dist\n{code}\ndef test_a(): pass"})
    assert launches(tables)["pytest"] == {"pytest": "tests", "timeout": 1800, **launch}
    assert tables["project"].get("cpu") == cpu


@pytest.mark.parametrize(
    ("code", "ranks"),
    [
        ("def test_b(): assert Sampler(world_size=8).world_size == 8", 2),
        ('def test_b(): patch.dict(os.environ, {"WORLD_SIZE": "8"})', 2),
        ('def test_b(): dist.init_process_group("fake", world_size=8)', 2),
        ("def test_b(): world_size = 8\ndef test_c(): world_size = 3; spawn(f, nprocs=world_size)", 3),
        ("class TestB:\n  world_size = 8", 2),
        ("SIZE = 4\ndef test_b(): run_ranks(f, world_size=SIZE)", 4),
        ('@parametrize("size", [2, 4, 64])\ndef test_b(size): spawn(f, nprocs=size)', 4),
        ("def start(size=4): return [Process(target=f) for rank in range(size)]", 4),
        ("class TestB(DistributedTest):\n  world_size = [1, 4]", 4),
        ("class TestB(MultiProcessTestCase):\n  @property\n  def world_size(self): return 4", 4),
        ("@pytest.mark.skipif(WORLD_SIZE < 4, reason='')\ndef test_b(): pass", 4),
    ],
)
def test_only_a_number_of_real_ranks_counts(written, code, ranks):
    tables = written({"tests/test_a.py": f"import torch.distributed as dist\n{code}\ndef test_a(): pass"})
    assert launches(tables)["pytest"]["ranks"] == ranks


@pytest.mark.parametrize(
    ("files", "environment"),
    [
        ({}, {"pip": ["numpy"]}),
        ({"requirements.txt": "-r a.txt\nNumPy==2 --hash=sha256:0  # a"}, {"requirements": ["requirements.txt"]}),
        ({"requirements.txt": "numpy", "requirements-test.txt": "", "requirements-dev.txt": ""},
         {"requirements": ["requirements.txt", "requirements-test.txt"]}),
        ({"pyproject.toml": PACKAGE + 'optional-dependencies = { test = ["numpy"], docs = ["sphinx"] }'},
         {"install": ".[test]"}),
        ({"pyproject.toml": PACKAGE + '[dependency-groups]\ntests = ["a>1", { include-group = "b" }]\nb = ["NumPy"]'},
         {"install": ".", "pip": ["a>1", "NumPy"]}),
        ({"pyproject.toml": '[project]\ndependencies = ["numpy"]\n[tool.pytest.ini_options]\naddopts = "--cov=a"'},
         {"pip": ["numpy", "pytest-cov"]}),
        ({"setup.py": 'A = ["numpy"]\nsetup(extras_require={"testing": A}, tests_require=["a"])'},
         {"install": ".[testing]", "pip": ["a"]}),
        ({"setup.py": "", "requirements/_tests.txt": "numpy", "requirements/_devel.txt": "numpy\nruff"},
         {"install": ".", "requirements": ["requirements/_tests.txt"]}),
        ({"setup.py": "", "requirements/requirements-dev.txt": "numpy"},
         {"install": ".", "requirements": ["requirements/requirements-dev.txt"]}),
        ({"pyproject.toml": '[project]\ndependencies = ["numpy"]', "requirements-dev.txt": "pytest-mock"},
         {"pip": ["numpy"], "requirements": ["requirements-dev.txt"]}),
        ({"setup.py": 'setup(tests_require=["numpy"])', "requirements-dev.txt": "A-Strangers-Name>1"},
         {"install": ".", "pip": ["numpy"], "requirements": ["requirements-dev.txt"]}),
        ({"setup.py": "", "setup.cfg": "[options.extras_require]\ntests =\n  numpy"}, {"install": ".[tests]"}),
    ],
)  # fmt: skip
def test_the_tests_get_their_dependencies(written, files, environment):
    test = "import json, numpy, helper, a_strangers_name\ndef test_a(): pass"
    assert written({"tests/test_a.py": test, "tests/helper.py": "", **files})["environment"] == environment


@pytest.mark.parametrize("group", ['[{ include-group = "test" }]', '[{ include-group = "a" }]', '["a b"]', "1"])
def test_a_wrong_dependency_group_is_named(written, group):
    with pytest.raises(UsageError, match=r"\[dependency-groups\] is wrong"):
        written({"test_a.py": "def test_a(): pass", "pyproject.toml": f"[dependency-groups]\ntest = {group}"})


@pytest.mark.parametrize(
    ("imports", "environment"), [("h5py", {"pip": ["h5py"]}), ("h5py, mpi4py", {"conda": ["h5py=*=mpi_*"]})]
)
def test_ranks_get_an_h5py_that_has_mpi(written, imports, environment):
    assert written({"test_a.py": f"import {imports}\ndef test_a(): pass"})["environment"] == environment


def test_pytest_mpis_markers_choose_the_ranks(written):
    tests = """
        import pytest
        @pytest.mark.mpi(min_size=3)
        class TestA:
            def test_a(self): pass
        def test_serial(): pass
    """
    tables = written({"pkg/tests/test_a.py": tests})
    assert tables["environment"] == {"pip": ["pytest-mpi"]}
    assert launches(tables) == {
        "serial": {"pytest": "pkg/tests", "args": ["-m", "not mpi"], "timeout": 1800},
        "mpi": {"pytest": "pkg/tests", "args": ["--with-mpi", "-m", "mpi"], "ranks": 3, "timeout": 1800},
    }


def test_mpi_pytests_markers_make_a_launch_for_each_number(written):
    tests = """
        from pytest import mark
        two = mark.parallel(nprocs=2)
        @two
        def test_a(): pass
        @mark.parallel([2, 5])
        def test_b(): pass
        @mark.parallel
        def test_c(): pass
    """
    tables = written({"test_a.py": tests})
    assert tables["environment"] == {"pip": ["mpi-pytest"]}
    assert [(name, each["ranks"]) for name, each in launches(tables).items()] == [("parallel", [2, 3, 5])]


def test_a_marker_of_the_same_name_is_left_alone(written):
    tables = written({"test_a.py": "import pytest\n@pytest.mark.parallel\ndef test_a(): pass"})
    assert tables["environment"] == {} and list(launches(tables)) == ["pytest"]


def test_unittest_runs_tests_that_need_no_pytest(written):
    tests = "import unittest, mpi4py\nclass TestA(unittest.TestCase):\n    def test_a(self): pass"
    tables = written({"src/a/test.py": tests, "scripts/smoke_test.py": "print()", "CMakeLists.txt": "", "setup.py": ""})
    assert launches(tables) == {"unittest": {"unittest": "src/a", "ranks": 2, "timeout": 1800}}
