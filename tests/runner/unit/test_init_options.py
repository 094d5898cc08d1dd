"""The options, presets, compilers and GPUs that `init` chooses, and what it says that it left."""

import json
import tomllib

import pytest

from gpumatrix import cli
from gpumatrix.cli.commands.init.cmake_conditions import evaluate
from gpumatrix.manifest import parse_manifest

TESTS = "enable_testing()\nadd_test(NAME a COMMAND true)\n"


@pytest.fixture
def init(tmp_path, capsys):
    """Gives the manifest's tables, and what was printed."""

    def run(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        assert cli.execute(["init", "-C", str(tmp_path)]) == 0
        tables = tomllib.loads((tmp_path / "gpumatrix.toml").read_text())
        parse_manifest(tables, "written")
        return tables, capsys.readouterr().out

    return run


def options(tables):
    return tables["build"]["run"][0].split()[8:]


def left(output):
    return next((line.rpartition(": ")[2][:-1].split(", ") for line in output.splitlines() if "Left these" in line), [])


@pytest.mark.parametrize(
    ("project", "name"),
    [
        *[("domino", "DOMINO_WITH_MPI"), ("chip", "CHIP_BUILD_TESTS"), ("gpu-halo", "GPU_HALO_MPI")],
        *[("libsc", "SC_MPI"), ("halo", "HX_ENABLE_MPI"), ("halo", "mpi"), ("halo", "HaloBuildTests")],
        *[("KaMPIng", "KAMPING_BUILD_EXAMPLES_AND_TESTS"), ("p4est", "p4est_BUILD_TESTING")],
    ],
)
def test_a_plain_switch_is_turned_on(init, project, name):
    tables, output = init({"CMakeLists.txt": f'project({project} C)\noption({name} "" OFF)\n{TESTS}'})
    assert options(tables) == [f"-D{name}=ON"] and f"Turned on {name}." in output and not left(output)


@pytest.mark.parametrize(
    "name",
    [
        *["wrapped_mpi", "NO_MPI", "HALO_NO_BUILD_TESTS", "HALO_STATIC_MPI", "HALO_REGRESSION_TESTS", "HAVE_MPI"],
        *["HDF5_USE_MPI", "USE_CUDA_AWARE_MPI", "HALO_PETSC_WITH_MPI", "${PREFIX}_BUILD_TESTS"],
    ],
)
def test_any_other_option_for_tests_or_mpi_is_left_and_named(init, tmp_path, name):
    tables, output = init({"CMakeLists.txt": f'project(halo C)\noption({name} "" OFF)\nfind_package(HDF5)\n{TESTS}'})
    assert not options(tables) and left(output) == [name] and name in (tmp_path / "gpumatrix.toml").read_text()


@pytest.mark.parametrize(
    ("cmake", "changed", "named"),
    [
        ('option(HX_MPI "" OFF)\nif(HX_MPI)\nfind_package(MPI)\nendif()', ["-DHX_MPI=ON"], []),
        ('option(HALO_MPI "" OFF)\nif(NOT HALO_MPI)\nfind_package(MPI)\nendif()', [], ["HALO_MPI"]),
        ('option(PARALLEL "" OFF)\nif(PARALLEL)\nfind_package(MPI)\nendif()', [], ["PARALLEL"]),
        ('option(SERIAL "" ON)\nif(SERIAL)\nelse()\nadd_test(b b)\nendif()', [], ["SERIAL"]),
        ('option(USE_MPI "" OFF)\nif(USE_MPI)\nadd_test(b b)\nelse()\nadd_test(c c)\nendif()', ["-DUSE_MPI=ON"], []),
        ("if(MORE_TESTS)\nadd_test(b b)\nendif()", [], ["MORE_TESTS"]),
        ('set(HALO_MPI openmpi CACHE STRING "")\noption(DOCS "" OFF)', [], []),
    ],
)
def test_what_an_option_guards_counts_too(init, cmake, changed, named):
    tables, output = init({"CMakeLists.txt": f"project(halo C)\n{TESTS}{cmake}"})
    assert (options(tables), left(output)) == (changed, named)


@pytest.mark.parametrize(
    ("condition", "truth"),
    [
        ("A AND NOT ( B OR C )", None),
        ("A OR C", True),
        ("A OR C AND B", False),
        ("NOT ${B}", True),
        ("A EQUAL 1", None),
    ],
)
def test_conditions_are_worked_out_as_far_as_they_are_known(condition, truth):
    assert evaluate(condition.split(), {"A": True, "B": False}) is truth


@pytest.mark.parametrize(
    ("cmake", "limit"),
    [
        ("foreach(n 1 4)\nif(n LESS_EQUAL MPIEXEC_MAX_NUMPROCS)\nendif()\nendforeach()", 8),
        (
            "set(NS 2;27;512)\nforeach(n IN LISTS NS)\nif(${n} GREATER ${MPIEXEC_MAX_NUMPROCS})\nendif()\nendforeach()",
            27,
        ),
        ("function(check n)\nif(n GREATER MPIEXEC_MAX_NUMPROCS)\nendif()\nendfunction()\ncheck(16)", 16),
        ("foreach(folder a b)\nadd_subdirectory(${folder})\nendforeach()", 12),
        ("set(most ${MPIEXEC_MAX_NUMPROCS})\nif(most GREATER 2)\nendif()", 8),
        ("set(most ${MPIEXEC_MAX_NUMPROCS})\nadd_test(b mpiexec -n ${most} b)", None),
        ('set(MPIEXEC_MAX_NUMPROCS 32 CACHE STRING "")', None),
    ],
)
def test_the_hosts_cores_do_not_choose_the_tests_unsaid(init, cmake, limit):
    inner = "if(MPIEXEC_MAX_NUMPROCS GREATER_EQUAL 12)\nendif()"
    tables, output = init({"CMakeLists.txt": TESTS + cmake, "b/CMakeLists.txt": inner})
    assert options(tables) == ([f"-DMPIEXEC_MAX_NUMPROCS={limit}"] if limit else [])
    assert "MPIEXEC_MAX_NUMPROCS" in output


@pytest.mark.parametrize(
    ("cmake", "conda"),
    [
        ("project(a LANGUAGES C Fortran)", ["gfortran"]),
        ('option(A_F "" ON)\nif(A_F)\nenable_language(Fortran)\nendif()', ["gfortran"]),
        ('set(languages "C;Fortran")\nproject(a ${languages})', ["gfortran"]),
        ("check_language(Fortran)", ["gfortran"]),
        ("include(${CMAKE_CURRENT_LIST_DIR}/f.cmake)", ["gfortran"]),
        ('option(A_F "" OFF)\nif(A_F)\nenable_language(Fortran)\nendif()', None),
    ],
)
def test_fortran_gets_its_compiler(init, cmake, conda):
    tables, _ = init({"CMakeLists.txt": TESTS + cmake, "f.cmake": "enable_language(Fortran)"})
    assert tables["environment"].get("conda") == conda


@pytest.mark.parametrize(
    ("cmake", "has_sm", "gpus", "cpu"),
    [
        ('option(USE_CUDA "" ON)\nif(USE_CUDA)\nenable_language(CUDA)\nendif()', True, 1, None),
        ("check_language(CUDA)\nif(CMAKE_CUDA_COMPILER)\nenable_language(CUDA)\nendif()", False, 1, True),
        ("find_package(CUDAToolkit REQUIRED)", False, 1, True),
        ('option(USE_CUDA "" OFF)\nif(USE_CUDA)\nenable_language(CUDA)\nendif()', False, 1, True),
        ('option(USE_CUDA "" OFF)\nif(USE_CUDA AND WIN32)\nenable_language(CUDA)\nendif()', False, None, None),
        ('option(BENCHMARKS "" OFF)\nif(BENCHMARKS)\nenable_language(CUDA)\nendif()', False, None, None),
    ],
)
def test_cmake_tests_that_may_use_a_gpu_get_one(init, cmake, has_sm, gpus, cpu):
    tables, _ = init({"CMakeLists.txt": TESTS + cmake})
    suite = tables["suites"]["tests"]
    assert ("sm" in suite, suite["launches"][0].get("gpus"), tables["project"].get("cpu")) == (has_sm, gpus, cpu)
    assert ("-DCMAKE_CUDA_FLAGS=-lineinfo" in options(tables)) == bool(gpus)


@pytest.mark.parametrize(("default", "conda"), [("ON", ["libcublas-dev", "libcufft-dev"]), ("OFF", None)])
def test_cudas_libraries_are_installed_or_else_named_with_their_switch(init, default, conda):
    linking = "enable_language(CUDA)\ntarget_link_libraries(a CUDA::cufft CUDA::cublasLt CUDA::cudart)"
    tables, output = init({"CMakeLists.txt": f'{TESTS}option(A_CUDA "" {default})\nif(A_CUDA)\n{linking}\nendif()'})
    assert tables["environment"].get("conda") == conda
    assert ("add -DA_CUDA=ON" in output) == ("needs libcublas-dev, libcufft-dev" in output) == (not conda)


@pytest.mark.parametrize(
    ("code", "module", "gpus"),
    [
        ("@skipif(not torch.cuda.is_available())", "", [1]),
        ("@pytest.mark.gpu", "", [1]),
        ("cp = pytest.importorskip('cupy')", "", [1]),
        ("@skipif(torch.cuda.device_count() < 4)", "", [4]),
        ("import mpi4py\n@requires_cuda", "", ["{ranks}"]),
        ("def test_b(): pass\n@requires_cuda\n@pytest.mark.mpi", "", [1, "{ranks}"]),
        ("@lib.needs_device", "found = torch.cuda.is_available()", [1]),
        ("barracuda = occupy = 1  # no GPU", "# not torch.cuda", [None]),
    ],
)
def test_python_tests_that_may_use_gpus_get_what_the_host_has(init, code, module, gpus):
    tables, _ = init({"tests/test_a.py": f"{code}\ndef test_a(): pass", "lib.py": module})
    assert [each.get("gpus") for each in tables["suites"]["tests"]["launches"]] == gpus
    assert tables["project"].get("cpu") == tables["project"].get("share-gpus") == (any(gpus) or None)


WINDOWS = {"type": "equals", "lhs": "${hostSystemName}", "rhs": "Windows"}


def project(configure, tests=(), cmake=""):
    """Each preset is given by its name. A test preset belongs to the configure preset of that name, unless it says."""
    content = {
        "configurePresets": [{"name": name, **keys} for name, keys in configure.items()],
        "testPresets": [{"name": name, "configurePreset": name, **keys} for name, keys in dict(tests).items()],
    }
    return {"CMakeLists.txt": TESTS + cmake, "CMakePresets.json": json.dumps(content)}


def launched_presets(tables):
    return [launch.get("preset") for launch in tables["suites"]["tests"]["launches"]]


@pytest.mark.parametrize(
    ("worse", "keys"),
    [
        ("ci", {"hidden": True}),
        ("ci", {"condition": WINDOWS}),
        ("ci", {"inherits": ["windows", "better"]}),
        ("ci", {"condition": {"type": "not", "condition": {"type": "matches", "string": "Linux", "regex": "^L"}}}),
        ("ci", {"generator": "Xcode"}),
        ("ci", {"cacheVariables": {"CMAKE_CXX_COMPILER": {"type": "PATH", "value": "icpx"}}}),
        ("ci", {"toolchainFile": "$env{VCPKG_ROOT}/vcpkg.cmake"}),
        ("ci", {"cacheVariables": {"BUILD_TESTING": False}}),
        ("ci", {"cacheVariables": {"A_USE_MPI": "OFF"}}),
        ("ci", {"cacheVariables": {"CMAKE_CXX_CLANG_TIDY": "clang-tidy"}}),
        ("ci-asan", {}),
        ("ci-no-mpi", {}),
        ("ci-macos", {}),
    ],
)
def test_a_preset_that_would_not_test_the_project_here_is_passed_over(init, worse, keys):
    presets = {worse: keys, "windows": {"hidden": True, "condition": WINDOWS}, "better": {}}
    tables, _ = init(project(presets, {worse: {}, "better": {}}))
    assert tables["build"] == {"preset": "better"} and launched_presets(tables) == ["better"]


@pytest.mark.parametrize(
    ("names", "with_tests", "chosen"),
    [("release ci", "release ci", "ci"), ("default gcc", "gcc", "gcc"), ("default mpi", "default mpi", "mpi")],
)
def test_it_says_which_preset_it_chose_and_which_others_there_are(init, names, with_tests, chosen):
    files = project({name: {} for name in names.split()}, {name: {} for name in with_tests.split()})
    _, output = init(files | {"CMakeUserPresets.json": '{"configurePresets": [{"name": "ci-mpi"}]}'})
    assert f"Chose the configure preset {chosen}. Others: {names.split()[0]}." in output


def test_test_presets_that_each_have_a_part_of_the_tests_all_run(init):
    parts = {name: {"configurePreset": "a", "filter": {"include": {"label": name}}} for name in ("unit", "mpi", "slow")}
    tables, output = init(project({"a": {}}, parts))
    assert launched_presets(tables) == ["unit", "mpi"] and "Others: slow." in output


@pytest.mark.parametrize(("tests", "options"), [({"a": {}}, None), ({}, ["-DUSE_MPI=ON"])])
def test_a_switch_is_turned_on_only_without_a_test_preset(init, tests, options):
    cmake = 'option(USE_MPI "" OFF)\noption(F "" OFF)\nif(F)\nenable_language(Fortran)\nendif()'
    tables, output = init(project({"a": {"cacheVariables": {"F": True, "CMAKE_BUILD_TYPE": "Debug"}}}, tests, cmake))
    assert tables["build"].get("options") == options and left(output) == ([] if options else ["USE_MPI"])
    assert tables["environment"] == {"conda": ["gfortran"]}


@pytest.mark.parametrize(("architectures", "has_sm"), [("native", True), ("80;90", False)])
def test_a_presets_own_architectures_stay(init, architectures, has_sm):
    presets = {"a": {"cacheVariables": {"CMAKE_CUDA_ARCHITECTURES": architectures, "CMAKE_BUILD_TYPE": "Debug"}}}
    tables, _ = init(project(presets, cmake="project(a CUDA)"))
    assert ("sm" in tables["suites"]["tests"]) == ("options" in tables["build"]) == has_sm


def test_a_preset_that_turns_cuda_off_gets_no_gpu(init):
    cmake = 'option(USE_CUDA "" OFF)\nif(USE_CUDA)\nenable_language(CUDA)\nendif()'
    tables, _ = init(project({"a": {"cacheVariables": {"USE_CUDA": False}}}, cmake=cmake))
    assert "gpus" not in tables["suites"]["tests"]["launches"][0]


@pytest.mark.parametrize(
    ("languages", "variables", "added", "is_named"),
    [
        ("C Fortran", {}, ["C", "Fortran"], False),
        ("VERSION 1.0", {"CMAKE_BUILD_TYPE": "Release"}, ["C", "CXX"], False),
        ("C", {"CMAKE_BUILD_TYPE": "RelWithDebInfo"}, [], False),
        ("C CXX", {"CMAKE_CXX_FLAGS": "-O3"}, ["C"], True),
        ("CXX", {"CMAKE_CXX_FLAGS": "-O3 -g"}, [], False),
    ],
)
def test_a_presets_build_gets_line_numbers_and_keeps_its_type(init, languages, variables, added, is_named):
    tables, output = init(project({"a": {"cacheVariables": variables}}, cmake=f"project(a {languages})"))
    assert tables["build"].get("options", []) == [f"-DCMAKE_{each}_FLAGS_INIT=-g" for each in added]
    assert ("The preset sets CMAKE_CXX_FLAGS" in output) == is_named


def test_included_presets_count_and_their_names_stay_text(init):
    files = project({'a"\n[b] {sm}': {}})
    files |= {"cmake/Linux.json": files["CMakePresets.json"]}
    tables, _ = init(files | {"CMakePresets.json": '{"include": ["cmake/${hostSystemName}.json"]}'})
    assert tables["build"] == {"preset": 'a"\n[b] {{sm}}'}


def test_without_a_fitting_preset_it_says_so_and_builds_without(init):
    tables, output = init(project({"vs": {"generator": "Visual Studio 17 2022"}}))
    assert list(tables["build"]) == ["run"] and "No configure preset" in output


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"include": ["gone.json"]}', '{"configurePresets": [{"name": "a", "inherits": "a"}]}']
)
def test_damaged_presets_are_named(tmp_path, capsys, text):
    (tmp_path / "CMakeLists.txt").touch()
    (tmp_path / "CMakePresets.json").write_text(text)
    assert cli.execute(["init", "-C", str(tmp_path)]) == 2 and "CMakePresets.json" in capsys.readouterr().err


def test_meson_gets_its_compilers_packages_and_switches(init):
    tables, output = init(
        {
            "CMakeLists.txt": "project(halo)",
            "meson.build": "project('halo', ['c', 'fortran'])  # it's 'cuda'\ndependency('gsl')\nsubdir('t')",
            "t/meson.build": "dependency('hdf5', required: false)\ntest('a', find_program('true'))",
            "subprojects/a/meson.build": "dependency('fmt')",
            "meson.options": """
                option('tests', type: 'boolean', value: false)
                option('with-mpi', type: 'feature', value: 'disabled', description: 'MPI (any)')
                option('long_tests', type: 'boolean', value: false)
                option('unit_tests', type: 'boolean')
            """,
        }
    )
    assert tables["build"]["run"][0].split()[4:] == ["--buildtype=debug", "-Dtests=true", "-Dwith-mpi=enabled"]
    assert tables["environment"] == {"conda": ["meson", "pkg-config", "gfortran", "gsl"]}
    assert tables["suites"]["tests"]["launches"] == [{"name": "meson", "meson": "."}]
    assert left(output) == ["long_tests"] and tables["project"]["source"] == "copy"


@pytest.mark.parametrize(("arguments", "pip"), [("'-m', 'pytest'", ["numpy", "scipy>=1"]), ("'-n', '2'", None)])
def test_meson_gets_the_packages_of_its_tests(init, arguments, pip):
    boost = "dependency('boost', modules: ['unit_test_framework'], required: false)"
    package = '[build-system]\n[project]\nname = "a"\ndependencies = ["numpy"]\n'
    tables, _ = init(
        {
            "meson.build": f"project('a', 'cpp')\n{boost}\ntest('a', program, args: [{arguments}])",
            "pyproject.toml": package + 'optional-dependencies = { test = ["a[io]"], io = ["scipy>=1"], doc = ["x"] }',
        }
    )
    assert tables["environment"]["conda"][2:] == ["libboost-devel"] and tables["environment"].get("pip") == pip


def test_a_package_that_only_builds_with_meson_is_a_python_project(init):
    files = {"meson.build": "project('a', 'c')", "pyproject.toml": "", "tests/test_a.py": "def test_a(): pass"}
    assert "for a pytest project" in init(files)[1]
