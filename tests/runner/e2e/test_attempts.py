"""One fault hides no other: resuming, deadlocks, and the line of a crash, with real ranks."""

import shutil
from collections import Counter
from xml.etree import ElementTree

import pytest
from harness import FIXTURES, SHORT_WAITS, Gpumatrix, git

PROJECT = FIXTURES / "attempts"
HOST = ("--runtime", "host")
together = pytest.mark.xdist_group("attempts")


def line_of(file):
    lines = (PROJECT / file).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if "the line of the crash" in line)


CPP_CRASH = {"kind": "SIGSEGV", "function": "overrun", "file": "attempts.cpp", "line": line_of("attempts.cpp")}
PY_CRASH = {"kind": "SIGSEGV", "function": "overrun", "file": "test_attempts.py", "line": line_of("test_attempts.py")}


class Launch:
    def __init__(self, result, session, name):
        self.result, self.record, self.folder = result, result.launches(session)[name], result.out / session / name
        self.outcomes = {self.short(case["name"]): case["outcome"] for case in self.record["cases"]}
        self.messages = {self.short(case["name"]): case["message"] for case in self.record["cases"]}
        self.failures = self.record["failures"]
        self.purposes = [attempt["purpose"] for attempt in self.record["attempts"]]
        self.explanation = result.stdout.partition(f"FAILED {session}/{name}: ")[2].partition("\n\n")[0]

    @staticmethod
    def short(name):
        return name.partition(".py::")[2] or name

    def starts(self, rank):
        return Counter((self.folder / f"ran-{rank}").read_text().splitlines())

    def with_outcome(self, outcome):
        return {name for name, each in self.outcomes.items() if each == outcome}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    arguments = ("-C", PROJECT, "run", "faults", *HOST, "--toolchain", "pinned", "--jobs", 3, "--slots", 1)
    result = Gpumatrix(tmp_path_factory.mktemp("attempts"))(*arguments, "--timeout-scale", 2, env=SHORT_WAITS)
    assert result.code == 1, result
    return lambda name: Launch(result, "faults", name)


def has(finding, wanted):
    return wanted.items() <= finding.items()


@together
def test_each_fault_costs_one_attempt_and_no_other_test(faults):
    launch = faults("several")
    assert [(each["cause"], each["rank"], each["test"], each["attempt"]) for each in launch.failures] == [
        ("crash", 0, "Several.Crashes", 1),
        ("crash", 1, "Several.Aborts", 2),
        ("exit", 1, "Several.Exits", 3),
        ("assertion", 1, "Several.Strands", 4),
    ]
    assert launch.with_outcome("passed") == {"Several.First", "Several.Last"}
    assert launch.with_outcome("skipped") == {"Several.DISABLED_Never"} and len(launch.outcomes) == 7
    assert launch.failures[0]["finding"]["frames"][1].startswith("crashOn (")  # it is inlined
    assert launch.purposes == ["first", "resume", "resume", "resume", "resume"]
    assert set(launch.starts(0).values()) == {1}
    logs = [log for attempt in launch.record["attempts"] for log in attempt["logs"]]
    assert logs == launch.record["logs"] and all((launch.folder.parent / log).is_file() for log in logs)
    assert launch.failures[1]["log"] == "several/attempt-2/rank-1.log"
    assert {group["attempt"] for group in launch.record["stacks"]} == {4}


@together
@pytest.mark.parametrize(
    ("name", "count", "crashes"), [("shuffled", 40, 4), ("sharded", 6, 1), ("odd", 7, 1), ("py-odd", 7, 2)]
)
def test_every_selected_test_runs_once_whatever_its_name_and_order(faults, name, count, crashes):
    launch = faults(name)
    assert Counter(launch.outcomes.values()) == {"failed": crashes, "passed": count - crashes}, launch.outcomes
    assert launch.starts(1) == dict.fromkeys(launch.outcomes, 1)


@together
def test_a_failure_that_reads_like_a_skip_is_no_pass_when_a_crash_follows(faults):
    assert faults("own-words").with_outcome("failed") == {"OwnWords.Fail", "OwnWords.ThenCrash"}


@together
def test_without_resuming_the_tests_that_never_ran_are_listed(faults):
    launch = faults("not-resumed")
    assert launch.purposes == ["first"] and len(launch.with_outcome("unfinished")) == 5  # one is disabled
    assert "not run: resuming is turned off: Several.Aborts, Several.Exits, Several.Strands and 2 more" in (
        launch.explanation
    )
    junit = ElementTree.parse(launch.folder.parent / "junit.xml")
    skipped = junit.find("testsuite[@name='faults.not-resumed']/testcase[@name='Several.Last']/skipped")
    assert skipped.get("message") == "not run: resuming is turned off"


@together
@pytest.mark.parametrize(
    ("name", "cause", "guilty", "lost", "passed"),
    [
        ("set-up-crashes", "crash", "CrashesInSetUp.SetUpTestSuite", "CrashesInSetUp.Two", "Later.Passes"),
        ("set-up-fails", "assertion", "FailsInSetUp.SetUpTestSuite", "FailsInSetUp.Two", "Later.Passes"),
        ("py-set-up", "crash", "test_set_up_needed[0]", "test_set_up_needed[2]", "test_set_up_not_needed"),
    ],
)
def test_a_fault_in_a_set_up_costs_only_the_tests_that_need_it(faults, name, cause, guilty, lost, passed):
    launch = faults(name)
    assert (launch.record["cause"], launch.record["rank"], launch.purposes) == (cause, 1, ["first", "resume"])
    assert (launch.with_outcome("failed"), launch.with_outcome("passed")) == ({guilty}, {passed})
    assert launch.outcomes[lost] == "unfinished" and launch.messages[lost].endswith("the set-up of its suite failed")


@together
def test_a_failure_in_a_global_set_up_has_a_name(faults):
    launch = faults("environment")
    assert launch.with_outcome("failed") == {"Environment.SetUp"} and launch.outcomes["Later.Passes"] != "passed"


@together
@pytest.mark.parametrize(
    ("name", "tool", "wanted"),
    [
        ("several", "addr2line", CPP_CRASH),
        ("py-odd", "faulthandler", PY_CRASH),
        ("handled", "gdb", CPP_CRASH),
        ("py-handled", "gdb", PY_CRASH),
    ],
)
def test_the_line_of_a_crash_leads_every_report(faults, name, tool, wanted):
    launch = faults(name)
    assert has(launch.failures[0]["finding"], {"tool": tool, **wanted}), launch.failures
    assert ("diagnosis" in launch.purposes) == (tool == "gdb")
    lead = f"SIGSEGV in overrun ({wanted['file']}:{wanted['line']})"
    assert launch.explanation.splitlines()[1] == f"  {lead}"
    assert "Process received signal" not in launch.explanation and "most recent call" not in launch.explanation
    suite = ElementTree.parse(launch.folder.parent / "junit.xml").find(f"testsuite[@name='faults.{name}']")
    assert suite.find("testcase/error").get("message").endswith(lead)
    assert lead in (launch.folder.parent / "report.html").read_text()


@together
def test_a_handler_that_kills_the_ranks_parent_hides_no_line(faults):
    failure = next(each for each in faults("handled").failures if each["test"] == "Handled.ByKillingTheParent")
    assert failure["rank"] == 1 and has(failure["finding"], CPP_CRASH)


@together
def test_each_worker_that_crashes_gets_its_own_line(faults):
    launch = faults("py-workers")
    functions = {launch.short(each["test"]): each["finding"]["function"] for each in launch.failures}
    assert functions == {"test_crashes[helper]": "overrun", "test_crashes[test]": "test_crashes"}
    assert len(launch.with_outcome("passed")) == 4


@together
def test_a_diagnosis_never_changes_the_verdict(faults):
    assert faults("not-diagnosed").purposes == ["first"]
    launch = faults("poison")
    assert launch.purposes == ["first", "diagnosis"] and launch.with_outcome("failed") == {"Poison.Kills"}
    assert "did not happen when it ran alone" in launch.explanation


@together
def test_without_debug_information_the_function_is_named(faults):
    launch = faults("without-lines")
    assert "SIGSEGV in overrun\n" in launch.explanation and "Compile with -g" in launch.explanation
    assert launch.purposes == ["first"]


@together
@pytest.mark.parametrize(
    ("name", "guilty", "says"),
    [
        ("test-timeout", "Spins.ForEver", "test-timeout of 10 s"),
        ("hindmost", "Leaves.ItsPeersBehind", "ranks 1, 2 in Later.Passes, in MPI_Barrier"),
        ("py-deadlock", "test_deadlock", "deadlock: every rank waits"),
    ],
)
def test_a_hang_ends_early_and_the_next_test_passes(faults, name, guilty, says):
    launch = faults(name)
    assert (launch.record["cause"], launch.with_outcome("failed")) == ("hang", {guilty})
    assert len(launch.with_outcome("passed")) == 1 and says in launch.explanation, launch.explanation


@together
def test_a_failure_shows_its_own_output_at_once_and_its_headline_once(faults):
    launch = faults("py-output")
    assert launch.failures[0]["log_tail"] == "the launcher has spawned a worker"
    assert launch.failures[0]["log"] == "py-output/rank-1.log"
    lines = [line for line in launch.result.stdout.splitlines() if line.startswith("faults/several: ")]
    assert lines[0].startswith("faults/several: Several.Crashes, rank 0: died of SIGSEGV") and len(lines) >= 5
    assert launch.result.stdout.count("crash on rank 1 in Several.Aborts") == 1


@together
def test_a_framework_that_is_told_to_stop_is_not_resumed(faults):
    launch = faults("py-stops")
    assert launch.purposes == ["first"] and launch.messages["test_later"].endswith("the test framework stopped early")


@pytest.mark.slow
def test_healthy_tests_that_sit_in_mpi_stay_green(gpumatrix):
    result = gpumatrix("-C", PROJECT, "run", "healthy", *HOST, "--toolchain", "pinned", "--jobs", 5, "--slots", 1)
    assert result.code == 0, result


@pytest.mark.slow
def test_after_a_minute_it_says_where_the_ranks_are(gpumatrix, runtime):
    options = ("--runtime", runtime, "--jobs", 5, "--slots", 1, "--env", "SECONDS=135")
    result = gpumatrix("-C", PROJECT, "run", "healthy", *options)
    assert result.code == 0, result
    said = {line.partition(":")[0]: line for line in result.stdout.splitlines() if "no progress for" in line}
    assert "rank 0 in MPI_Barrier" in said["healthy/slow"] and "ranks 0, 1 in MPI_Recv" in said["healthy/thread"]
    assert "test_stalls" in said["healthy/python"] and result.stdout.count("no progress for") == 5


@pytest.mark.slow
def test_100_000_tests(gpumatrix):
    result = gpumatrix("-C", PROJECT, "run", "huge", *HOST, "--toolchain", "pinned")
    launch = Launch(result, "huge", "a")
    assert Counter(launch.outcomes.values()) == {"failed": 3, "passed": 99_997} and len(launch.purposes) == 4


@pytest.mark.slow
def test_64_stranded_ranks_all_give_a_stack(gpumatrix):
    result = gpumatrix("-C", PROJECT, "run", "crowd", *HOST, "--toolchain", "pinned")
    stacks = result.launches("crowd")["a"]["stacks"]
    assert [(len(each["ranks"]), len(each["files"])) for each in stacks] == [(63, 63), (1, 1)], result


@pytest.fixture
def repository(tmp_path):
    folder = shutil.copytree(PROJECT, tmp_path / "attempts")
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "start")
    return folder


@pytest.mark.slow
def test_repro_of_a_crash_that_needs_earlier_tests_and_of_a_mended_set_up(gpumatrix, repository):
    pinned = (*HOST, "--toolchain", "pinned")
    crashed = gpumatrix("run", "poison", *pinned, cwd=repository)
    assert has(crashed.launches("poison")["a"]["failures"][0]["finding"], CPP_CRASH), crashed
    again = gpumatrix("repro", crashed.out, "--here", "--yes", cwd=repository)
    assert (again.code, again.stdout.splitlines()[-1]) == (1, "reproduced"), again

    failed = gpumatrix("run", "set-up", *pinned, "--env", "BAD_RANK=0", cwd=repository)
    mended = gpumatrix("repro", failed.out, "--here", "--yes", "--env", "BAD_RANK=-1", cwd=repository)
    assert (failed.code, mended.code) == (1, 0), mended


@together
@pytest.mark.slow
def test_a_diagnosis_finds_the_line_in_objects_that_ccache_took_from_another_clone(gpumatrix, faults, repository):
    result = gpumatrix("run", "faults", "--only", "handled", *HOST, "--toolchain", "pinned", cwd=repository)
    assert has(result.launches("faults")["handled"]["failures"][0]["finding"], CPP_CRASH), result
