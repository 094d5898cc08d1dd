"""No excuse covers a second fault, and no test vanishes, with real frameworks. See fixtures/excuses."""

import json
import os
import sys

import pytest
from harness import FIXTURES, Gpumatrix, made_up_gpus, wait_until

pytestmark = pytest.mark.xdist_group("excuses")
HOST = ("--runtime", "host")
FAILS_THEN = "import os, time\ndef test_bug():\n    assert 1 + 1 == {sum}\ndef test_later():\n    {later}\n"


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    runner = Gpumatrix(tmp_path_factory.mktemp("excuses"))
    result = runner("run", "*", *HOST, "--toolchain", "pinned", "--jobs", 2, cwd=FIXTURES / "excuses")
    assert result.code == 1, result
    return result.launches("python") | result.launches("cpp")


def short(name):
    return name and name.rpartition("::")[2].rpartition(".test_")[2].removeprefix("test_")


def outcomes(launch):
    return {short(case["name"]): "flaky" if case.get("flaky") else case["outcome"] for case in launch["cases"]}


def blames(launch):
    return [(each["cause"], short(each.get("test")), each.get("shared")) for each in launch.get("failures", [])]


def purposes(launch):
    return [attempt["purpose"] for attempt in launch["attempts"]]


@pytest.mark.parametrize(
    ("name", "step", "words"),
    [
        ("tear-down", "pool (tear-down)", "the pool leaks"),
        ("tear-down-in-worker", "pool (tear-down)", "the pool leaks"),
        ("finalizer", "session (tear-down)", "ZeroDivisionError"),
        ("unittest-tear-down", "tearDownClass (test_classes.Leaky)", "left open"),
    ],
)
def test_a_shared_tear_down_is_a_failure_of_its_own(launches, name, step, words):
    launch = launches[name]
    assert (blames(launch), purposes(launch)) == ([("assertion", step, "tear-down")], ["first"])
    assert words in launch["failures"][0]["message"] and launch["failures"][0]["file"].startswith("test_")
    assert [test for test, outcome in outcomes(launch).items() if outcome == "failed"] == [step]


def test_a_crash_in_a_shared_tear_down_is_not_retried(launches):
    launch = launches["tear-down-crash"]
    assert (blames(launch), purposes(launch)) == ([("crash", "last", "tear-down")], ["first"])
    assert "communicator (tear-down)" in launch["failures"][0]["message"]


def test_neither_a_waiver_nor_a_mark_excuses_a_shared_set_up(launches):
    assert blames(launches["set-up"]) == [("assertion", "unusable", "set-up"), ("assertion", "unusable_too", "set-up")]


@pytest.mark.parametrize("name", ["plugin", "check"])
def test_a_flaky_test_hides_no_check_after_the_tests(launches, name):
    assert (blames(launches[name]), purposes(launches[name])[-1]) == ([("exit", None, None)], "confirmation")


@pytest.mark.parametrize("name", ["waived-check", "check-waived"])
def test_a_waived_test_hides_no_check_after_the_tests(launches, name):
    assert blames(launches[name]) == [("exit", None, None)]


def test_a_workers_crash_in_a_tear_down_outlasts_the_retry(launches):
    assert blames(launches["worker-crash"]) == [("crash", "crashing", None)]


def test_a_failure_whose_status_the_shell_drops_is_red(launches):
    assert "line 1 of the command has failed" in launches["dropped-status"]["failures"][0]["log_tail"]


def test_without_such_a_check_the_excuses_hold(launches):
    flaky, cpp = launches["flaky"], launches["no-check"]
    assert (flaky["status"], purposes(flaky)) == ("passed", ["first", "retry"])
    assert (cpp["status"], purposes(cpp)) == ("passed", ["first", "retry", "confirmation", "first"])
    assert outcomes(cpp) == {"A.Fine": "passed", "A.Known": "xfailed", "A.Flaky": "flaky", "S.send&recv": "passed"}


@pytest.mark.parametrize("name", ["marks", "unittest-marks"])
def test_a_test_that_must_fail_need_not_fail_on_every_rank(launches, name):
    assert (launches[name]["status"], outcomes(launches[name])) == ("passed", {"marked": "xfailed"})


def test_an_import_error_hides_no_other_files_test_and_is_told_once(launches):
    assert blames(launches["import"]) == [("assertion", "broken/test_import.py", "set-up"), ("assertion", "bug", None)]


def test_a_test_whose_name_is_new_at_each_start_is_found_again(launches):
    assert (launches["new-name"]["status"], sorted(outcomes(launches["new-name"]).values())) == (
        "passed",
        ["flaky", "passed"],
    )
    assert (launches["other-tests"]["status"], len(launches["other-tests"]["cases"])) == ("passed", 2)


def test_a_split_whose_tests_cannot_be_found_again_runs_unsplit(launches):
    launch = launches["new-names"]
    assert (launch["status"], list(outcomes(launch).values())) == ("passed", ["passed"] * 3)
    assert len(launch["attempts"]) <= 5


def test_the_newest_pytest_finds_such_a_test_too(gpumatrix, project):
    """The pinned toolchain may have an older one than these tests run under."""
    launch = 'name = "a", pytest = ".", filter = "new_name or last", start = "direct", env.SEEN = "{out}/seen"'
    folder = project(f"suites.s.launches = {{ {launch} }}", test_a_py=(FIXTURES / "excuses/test_shared.py").read_text())
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    result = gpumatrix("run", "s", *HOST, "--toolchain", "path", "--retries", 1, cwd=folder, env=path)
    assert (result.code, purposes(result.launches("s")["a"])) == (0, ["first", "retry"]), result


@pytest.mark.parametrize("name", ["no-body", "unittest-no-body"])
def test_a_test_whose_body_never_ran_has_failed(launches, name):
    assert outcomes(launches[name]) == dict.fromkeys(["async", "yield", "async_yield"], "failed") | {
        "awaited": "passed"
    }


def test_discovery_enters_folders_that_are_no_packages(launches):
    assert outcomes(launches["unittest-folders"]) == {"top": "passed", "deep": "failed", "io": "passed"}


def test_a_split_runs_what_the_whole_would(launches):
    assert blames(launches["disabled"]) == [("assertion", "A.DISABLED_Slow", None)]
    assert outcomes(launches["own-shards"]) == {"A.Fine": "passed", "S.send&recv": "passed"}


def test_a_main_that_overrides_a_waiver_is_named(launches):
    launch = launches["own-filter"]
    assert blames(launch) == [("exit", None, None)] and "`main` sets gtest's filter" in " ".join(launch["notes"])


@pytest.mark.parametrize("name", ["all-skipped", "only-collects", "command-help", "command-leaves", "waived-nothing"])
def test_a_program_that_ran_no_test_is_red(launches, name):
    assert (launches[name]["status"], launches[name]["cause"]) == ("failed", "nothing-ran")


@pytest.mark.parametrize("name", ["subtests", "command", "command-copies"])
def test_a_healthy_command_passes(launches, name):
    assert launches[name]["status"] == "passed"


def test_a_failure_from_before_a_signal_is_kept(gpumatrix, project, tmp_path):
    later = f"open({str(tmp_path / 'started')!r}, 'w'); time.sleep(99)"
    folder = project(
        'suites.s.launches = { name = "a", pytest = "." }', test_a_py=FAILS_THEN.format(sum=3, later=later)
    )
    started = gpumatrix.start("run", "s", *HOST, cwd=folder)
    wait_until(lambda: (tmp_path / "started").exists() and "test_bug" in started.stdout)
    started.process.terminate()
    result = started.finish()
    assert (result.code, outcomes(result.launches("s")["a"])) == (143, {"bug": "failed", "later": "unfinished"}), result


@pytest.mark.parametrize(("total", "code"), [(3, 1), (2, 3)])
def test_a_failure_from_before_a_gpus_fault_is_kept(gpumatrix, project, total, code):
    later = f"os.system('cp sick.json {gpumatrix.gpu_file}'); raise OSError('CUDA error: uncorrectable ECC error')"
    manifest, sick = 'suites.s.launches = { name = "a", pytest = ".", gpus = 1 }', json.dumps(made_up_gpus(1, ecc=1))
    folder = project(manifest, test_a_py=FAILS_THEN.format(sum=total, later=later), sick_json=sick)
    result = gpumatrix("run", "s", *HOST, cwd=folder, gpus=made_up_gpus(1))
    assert result.code == code and "ECC" in result.record("s")["error"], result
    assert outcomes(result.launches("s")["a"]) == ({"bug": "failed", "later": "unfinished"} if code == 1 else {})


def test_failed_runs_the_whole_launch_if_its_tests_could_not_be_listed(gpumatrix, project):
    manifest = """
        build.run = "g++ t.cpp -lgtest -o {build}/t"
        suites.s.launches = { name = "a", gtest = "t", diagnose = false }"""
    source = """
        #include <gtest/gtest.h>
        TEST(A, Crashes) { if (getenv("CRASH")) abort(); }
        TEST(A, Fails) { FAIL(); }
        int main(int count, char** words) {
            testing::InitGoogleTest(&count, words);
            return getenv("CRASH") && GTEST_FLAG_GET(list_tests) ? 1 : RUN_ALL_TESTS();
        }"""
    folder, options = project(manifest, t_cpp=source), (*HOST, "--toolchain", "pinned", "--out", "out")
    assert gpumatrix("run", "s", *options, "--env", "CRASH=1", cwd=folder).code == 1
    again = gpumatrix("run", "s", *options, "--failed", cwd=folder)
    assert outcomes(again.launches("s")["a"]) == {"A.Crashes": "passed", "A.Fails": "failed"}, again


def test_failed_keeps_a_test_red_whose_file_now_skips(gpumatrix, project):
    skips = "import os, pytest\nif 'SKIP' in os.environ:\n    pytest.skip('no device', allow_module_level=True)\n"
    tests = {"test_a_py": f"{skips}def test_bug():\n    assert False\n", "test_b_py": "def test_fine():\n    pass\n"}
    folder = project('suites.s.launches = { name = "a", pytest = "." }', **tests)
    assert gpumatrix("run", "s", *HOST, "--out", "out", cwd=folder).code == 1
    again = gpumatrix("run", "s", *HOST, "--out", "out", "--failed", "--env", "SKIP=1", cwd=folder)
    assert again.code == 1 and "had failed, and has only been skipped since: no device" in again.stdout, again
