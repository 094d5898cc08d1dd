"""A `meson` launch, on the real Meson."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
FIXTURE = Path(__file__).parent.parent / "fixtures" / "meson"
PASSING = (
    *("first", "passes", "inner:passes", "fails-as-it-should", "depends", "workdir", "env"),
    *("tap", "tap-dots", "tap-of-ranks"),
)
FAILING = ("crashes", "should-have-failed", "hard-error", "times-out", "tap-fails", "tap-hidden", "tap-short")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "my meson"))


def outcomes(launch):
    return {case["name"]: case["outcome"] for case in launch["cases"]}


def test_each_test_ends_as_under_meson(gpumatrix, folder):
    result = gpumatrix("run", "s", "--runtime", "host", cwd=folder)
    launches = result.launches("s")
    expected = {**dict.fromkeys(PASSING, "passed"), **dict.fromkeys(FAILING, "failed"), "skips": "skipped"}
    assert outcomes(launches["all"]) == expected, result
    assert "crash on rank 1 in crashes" in result.stdout and "ranks.c:10" in result.stdout
    short = " ".join(each["message"] for each in launches["all"]["failures"] if each["test"] == "tap-short")
    assert "not ok 1 sums" in short and "status 3" in short and "its plan is 1..50" in short
    assert outcomes(launches["nightly"]) == {"nightly": "passed"}
    assert "cannot follow --list" in launches["refused"]["failures"][0]["message"]
    assert "no-such-test" in launches["unknown"]["failures"][0]["message"]


def test_a_warm_run_builds_only_after_an_edit(gpumatrix, folder):
    def run():
        return gpumatrix("run", "s", "--only", "all", "--filter", "^(passes|new)$", "--runtime", "host", cwd=folder)

    assert run().code == 0
    assert "build: started" not in run().stdout
    with (folder / "meson.build").open("a") as file:
        file.write("test('new', find_program('false'))\n")
    assert outcomes(run().launches("s")["all"]) == {"passes": "passed", "new": "failed"}


def test_a_changed_default_takes_effect_beside_a_cmake_subproject(gpumatrix, tmp_path):
    manifest = (FIXTURE / "gpumatrix.toml").read_text().partition("[suites.s]")[0]
    files = {
        "gpumatrix.toml": manifest + '[suites.s]\nlaunches = [{ name = "a", meson = "." }]',
        "meson.build": "project('m', 'c')\nimport('cmake').subproject('dep')\n"
        "test('option', find_program('test'), args: [get_option('width'), '=', '1'])",
        "subprojects/dep/CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(dep C)\n"
        "add_library(dep dep.c)",
        "subprojects/dep/dep.c": "int dep;",
    }
    folder = tmp_path / "project"
    (folder / "subprojects/dep").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    for width, code in ((1, 0), (2, 1)):
        (folder / "meson.options").write_text(f"option('width', type: 'string', value: '{width}')")
        result = gpumatrix("run", "s", "--runtime", "host", cwd=folder)
        assert result.code == code, result


@pytest.mark.parametrize(("args", "code"), [("--no-suite odd", 0), ("--suite odd", 4)])
def test_only_the_selected_tests_programs_are_built(gpumatrix, project, args, code):
    manifest = (FIXTURE / "gpumatrix.toml").read_text().partition("[suites.s]")[0]
    meson_build = """
        project('m', 'c')
        test('good', executable('good', 'good.c', build_by_default: false))
        test('bad', executable('bad', 'bad.c', build_by_default: false), suite: 'odd')
    """
    launch = f'[suites.s]\nlaunches = [{{ name = "a", meson = ".", args = "{args}" }}]'
    folder = project(
        manifest + launch, meson_build=meson_build, good_c="int main(void) { return 0; }", bad_c="#error no"
    )
    result = gpumatrix("run", "s", "--runtime", "host", cwd=folder)
    assert result.code == code and ("#error no" in result.stdout + result.stderr) == bool(code), result
