"""`ctest` launches, beside the verdicts of CTest itself."""

import re
import shutil

import pytest
from harness import FIXTURES, Gpumatrix, made_up_gpus, processes_with, wait_until

from gpumatrix.environment.conda import toolchain

pytestmark = pytest.mark.xdist_group("ctest")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(FIXTURES / "ctest", tmp_path_factory.mktemp("ctest") / "my project")


@pytest.fixture(scope="module", params=["host", pytest.param("docker", marks=pytest.mark.slow)])
def ran(request, folder, tmp_path_factory):
    if request.param == "docker":
        request.getfixturevalue("builtin_image")
    gpumatrix = Gpumatrix(tmp_path_factory.mktemp("ran"))
    result = gpumatrix("run", "ours", "theirs", "options", "--runtime", request.param, cwd=folder)
    assert result.code == 1, result
    return result


def cases(launch):
    return {case["name"]: case for case in launch["cases"]}


def outcomes(launch):
    return {case["name"]: case["outcome"] for case in launch["cases"]}


def failure_of(launch, test):
    return next(failure for failure in launch["failures"] if failure.get("test") == test)


def our_verdicts(ran):
    """Of CTest's tests: the worst of their cases."""
    verdicts = {}
    for outcome in ("skipped", "passed", "unfinished", "failed"):
        for launch in ran.launches("ours").values():
            verdicts |= {name.partition("::")[0]: outcome for name, own in outcomes(launch).items() if own == outcome}
    return verdicts


def test_the_verdicts_are_ctests_except_for_its_false_greens(ran):
    said = (ran.out / "theirs/ctest/said.txt").read_text()
    theirs = {}
    for name, word in re.findall(r"Test +#\d+: (.*?) \.{3,}[ *]+(Passed|Skipped|Not Run \(Disabled|.)", said):
        if theirs.get(name, "failed") == "failed":
            theirs[name] = {"Passed": "passed", "Skipped": "skipped", "Not Run (Disabled": "skipped"}.get(
                word, "failed"
            )
    caught = {name for name in theirs if name.startswith("caught")}
    assert len(theirs) > 50 and all(theirs[name] != "failed" for name in caught)
    assert all(name.startswith(verdict) for name, verdict in theirs.items() if name not in caught)
    expected = theirs | dict.fromkeys(caught, "failed") | {"failed-without-its-fixture": "unfinished"}
    expected |= {name: "skipped" for name in theirs if name.startswith("passed-but-skips")}
    assert our_verdicts(ran) == expected
    notes = [note for launch in ran.launches("ours").values() for note in launch["notes"] if "CTest would not" in note]
    named = {name for note in notes for name in re.split(r" and \d+ more|:", note)[0].split(", ")}
    assert named <= caught and len(notes) == 3


@pytest.mark.parametrize(
    ("launch", "test", "cause", "rank", "place"),
    [
        ("verdicts", "failed-status", "exit", 1, None),
        ("verdicts", "failed-crash", "crash", 1, "act.c"),
        ("verdicts", "failed-timeout", "hang", None, None),
        ("verdicts", "failed-no-program", "nothing-ran", None, "verdicts/CMakeLists.txt"),
        ("verdicts", "failed-forbidden", "assertion", 1, "verdicts/CMakeLists.txt"),
        ("verdicts", "caught-expression", "exit", 1, None),
        ("verdicts", "failed-after-match", "hang", None, None),
        ("scripts", "failed-script-crash::Crash.OnRankOne", "crash", 1, "cases.cpp"),
        ("frameworks", "caught-rank-one::Bad.OnRankOne", "assertion", 1, "cases.cpp"),
        ("frameworks", "failed-gtest-crash::Crash.OnRankOne", "crash", 1, "cases.cpp"),
        ("frameworks", "failed-pytest::test_ranks.py::test_not_on_rank_one", "assertion", 1, "test_ranks.py"),
        ("frameworks", "failed-unittest::script.Ranks.test_not_on_rank_one", "assertion", 1, "script.py"),
        ("frameworks", "caught-script::script.Ranks.test_not_on_rank_one", "assertion", 1, "script.py"),
    ],
)
def test_a_failure_names_its_rank_and_its_place(ran, launch, test, cause, rank, place):
    failure = failure_of(ran.launches("ours")[launch], test)
    assert (failure["cause"], failure.get("rank")) == (cause, rank)
    assert place is None or place in (failure.get("file"), failure.get("finding", {}).get("file"))


def test_cases_are_followed_by_rank_and_resumed(ran):
    launch = ran.launches("ours")["frameworks"]
    assert cases(launch)["failed-gtest-crash::Crash.After"]["ranks"] == {"passed": [0, 1]}
    assert cases(launch)["passed-Good.First"]["outcome"] == "passed"  # named after its only case
    assert ran.stdout.count("caught-rank-one::Bad.OnRankOne, rank 1") == 1
    assert all((ran.out / "ours" / log).is_file() for log in launch["logs"])


def test_a_failed_set_up_is_named_for_the_tests_that_need_it(ran):
    assert (
        "its set-up failed-set-up failed"
        in cases(ran.launches("ours")["fixtures"])["failed-without-its-fixture"]["message"]
    )


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("split", dict.fromkeys(["left", "right", "locks-one", "locks-two", "alone"], "passed")),
        ("retried", {"passed-once": "passed", "failed-only-at-first": "passed"}),
        ("with-fixtures", dict.fromkeys(["passed-makes-data", "passed-uses-data", "passed-removes-data"], "passed")),
        ("by-args", {"passed-three-ranks": "passed"}),
        ("one-case", {"caught-rank-one::Good.Second": "passed"}),
        ("expects", {"passed-plain": "passed", "passed-cmake-dialect": "passed"}),
    ],
)
def test_a_launch_chooses_its_tests(ran, launch, expected):
    result = ran.launches("options")[launch]
    assert (result["status"], outcomes(result)) == ("passed", expected)


def test_a_retry_and_an_idle_argument_are_told(ran):
    launches = ran.launches("options")
    assert cases(launches["retried"])["failed-only-at-first"]["flaky"]
    assert [attempt["purpose"] for attempt in launches["retried"]["attempts"]] == ["first", "first", "retry"]
    assert "use `split`" in launches["by-args"]["notes"][0]


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ("nothing", "selects no test"),
        ("only-skips", "1 skipped"),
        ("unmet", "must-pass 'renamed'"),
        ("unexpected", "matches expect"),
        ("no-folder", "has made no folder"),
    ],
)
def test_green_means_it_ran(ran, launch, words):
    result = ran.launches("options")[launch]
    assert result["cause"] == "nothing-ran" and words in result["failures"][0]["message"]


def test_waivers_name_a_test_or_a_case(ran):
    launch = ran.launches("options")["waived"]
    assert launch["status"] == "passed"
    assert {name: outcome for name, outcome in outcomes(launch).items() if outcome != "passed"} == {
        "failed-status": "xfailed",
        "failed-timeout": "skipped",
        "passed-gtest::Good.Second": "skipped",
        "caught-rank-one::Bad.OnRankOne": "xfailed",
    }


def test_fail_fast_cleans_up_and_failed_takes_the_fixtures_along(gpumatrix, folder):
    arguments = ["run", "ours", "--only", "fixtures", "--runtime", "host", "--out", gpumatrix.scratch / "out"]
    first = gpumatrix(*arguments, "--fail-fast", cwd=folder).launches("ours")["fixtures"]
    assert outcomes(first)["passed-cleans-up-anyway"] == "passed"
    assert cases(first)["passed-once"]["message"] == "not run, because of --fail-fast"
    again = gpumatrix(*arguments, "--failed", cwd=folder).launches("ours")["fixtures"]
    assert again["partial"] and outcomes(again)["passed-cleans-up-anyway"] == "passed"
    assert "passed-uses-data" not in outcomes(again) and outcomes(again)["passed-once"] == "passed"


def test_a_cancelled_launch_keeps_its_results_and_leaves_no_rank(gpumatrix, folder):
    options = ["--only", "verdicts", "--filter", "passed-plain|timeout|passed-folder", "--timeout-scale", 100]
    started = gpumatrix.start("run", "ours", "--runtime", "host", *options, cwd=folder)
    wait_until(lambda: processes_with("act 0:sleep=60000"))
    started.process.terminate()
    launch = started.finish().launches("ours")["verdicts"]
    assert launch["status"] == "cancelled" and not processes_with("act 0:sleep=60000")
    assert outcomes(launch) == {"passed-plain": "passed", "failed-timeout": "unfinished", "passed-folder": "unfinished"}


def test_each_test_gets_a_gpu_for_each_of_its_ranks(gpumatrix, project):
    tests = "add_test(one printenv CUDA_VISIBLE_DEVICES)\nadd_test(two mpiexec -n 2 printenv CUDA_VISIBLE_DEVICES)"
    manifest = """
        build.run = "cp CTestTestfile.cmake {build}"
        suites.s.launches = [{ name = "a", ctest = ".", gpus = "{ranks}", ranks = 2 }]
    """
    folder = project(manifest, CTestTestfile_cmake=tests)
    result = gpumatrix("run", "s", "--runtime", "host", cwd=folder, gpus=made_up_gpus(3))
    assert result.code == 0, result
    assert [(result.out / f"s/a/{test}/rank-0.log").read_text().count("GPU-") for test in ("one", "two")] == [1, 2]


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [("ranks = 2", "remove 'ranks'"), ('cwd = "x"', "remove 'start' and 'cwd'"), ('gpus = "{ranks}"', "set 'ranks'")],
)
def test_keys_that_belong_to_each_test_are_refused(gpumatrix, project, keys, remedy):
    result = gpumatrix("list", cwd=project(f'suites.s.launches = [{{ name = "a", ctest = ".", {keys} }}]'))
    assert result.code == 2 and remedy in result.stderr, result


@pytest.mark.parametrize(("cmake", "tools"), [("find_package(MPI)", "pinned"), ("find_package(MPIO)", "path")])
def test_the_host_brings_an_mpi_where_cmake_looks_for_one(gpumatrix, project, tmp_path, cmake, tools):
    toolchain.install_on_host("cpp")
    (tmp_path / "bin").mkdir()
    for name in ("ctest", "python3"):
        (tmp_path / "bin" / name).symlink_to(toolchain.prefix("cpp") / "bin" / name)
    for name in ("sh", "bash", "cp", "true"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    manifest = 'build.run = "cp CTestTestfile.cmake {build}"\nsuites.s.launches = [{ name = "a", ctest = "." }]'
    folder = project(manifest, CMakeLists_txt=cmake, CTestTestfile_cmake="add_test(one true)")
    result = gpumatrix("run", "s", "--runtime", "host", cwd=folder, env={"PATH": tmp_path / "bin"})
    assert (result.code, result.record("s")["toolchain"]) == (0, tools), result
