"""unittest, Catch2 and doctest, with real ranks. Each has the same tests in fixtures/frameworks."""

import re
import shlex
import shutil
from functools import cache
from xml.etree import ElementTree

import pytest
from harness import FIXTURES, Gpumatrix

from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.store import paths

pytestmark = pytest.mark.xdist_group("frameworks")
slow = pytest.mark.slow
PROJECT = FIXTURES / "frameworks"
HOST = ("--runtime", "host")
QUICK = ("passes", "fails", "crashes", "hangs", "nothing", "unmet", "waived")
SOURCES = {"catch2": "catch2_tests.cpp", "doctest": "doctest_tests.cpp", "unittest": "python/test_cases.py"}
COMPILED = ("catch2", "doctest")
OLD_VERSIONS = '["catch2=2", "doctest=2.4.11"]'


def line_of(file, mark):
    lines = (PROJECT / file).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"line: {mark}"))


def short(name):
    return name and name.removeprefix("test_cases.Cases.test_")


class Launch:
    def __init__(self, result, framework, name):
        assert result.code in (0, 1), result
        self.record, self.folder = result.launches(framework)[name], result.out / framework / name
        self.status, self.notes = self.record["status"], " ".join(self.record.get("notes", []))
        self.outcomes = {short(case["name"]): case["outcome"] for case in self.record["cases"]}
        self.messages = {short(case["name"]): case.get("message", "") for case in self.record["cases"]}
        self.failures = self.record.get("failures", [])
        self.blames = [(each["cause"], each.get("rank"), short(each.get("test"))) for each in self.failures]
        self.purposes = [attempt["purpose"] for attempt in self.record["attempts"]]
        self.explanation = result.stdout.partition(f"FAILED {framework}/{name}: ")[2].partition("\n\n")[0]

    def ran(self, rank=0):
        return (self.folder / f"ran-{rank}").read_text().splitlines()

    def log(self, rank=0):
        return re.sub(r"\x1b\[[\d;]*m", "", (self.folder / f"rank-{rank}.log").read_text(errors="replace"))

    def place_of(self, test):
        failure = next(each for each in self.failures if short(each["test"]) == test)
        return failure["file"], failure["line"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By variant. The quick one has only the first few launches, and the old one is only for the compiled tests."""

    @cache
    def run(variant):
        scratch, project, chosen = tmp_path_factory.mktemp(variant), PROJECT, ["*"]
        if variant == "quick":
            chosen += [word for name in QUICK for word in ("--only", name)]
        if variant == "old":
            project, chosen = shutil.copytree(PROJECT, scratch / "project"), COMPILED
            manifest = project / "gpumatrix.toml"
            manifest.write_text(re.sub("conda = .*", f"conda = {OLD_VERSIONS}", manifest.read_text()))
        options = ("--runtime", "docker" if variant == "docker" else "host", "--jobs", 3, "--slots", 1)
        return Gpumatrix(scratch)("-C", project, "run", *chosen, *options, "--timeout-scale", 2)

    return run


@pytest.fixture
def launch(results, request, variant, framework):
    if variant == "docker":
        request.getfixturevalue("builtin_image")
    return lambda name: Launch(results(variant), framework, name)


def each_of(*frameworks, quick=False, old=True):
    variants = ("quick" if quick else "host", "docker", *(["old"] if old else []))
    pairs = [(variant, each) for variant in variants for each in frameworks if (variant, each) != ("old", "unittest")]
    cases = [pytest.param(*pair, marks=() if pair[0] == "quick" else slow) for pair in pairs]
    return pytest.mark.parametrize(("variant", "framework"), cases)


@each_of(*SOURCES, quick=True)
def test_a_pass_has_each_case_on_each_rank_and_the_usual_output(launch, framework):
    passes = launch("passes")
    assert (passes.status, passes.purposes) == ("passed", ["first"])
    assert passes.outcomes == {"pass_first": "passed", "pass_parts": "passed", "pass_expected_failure": "xfailed"}
    assert all(case["ranks"] == {case["outcome"]: [0, 1]} for case in passes.record["cases"])
    summary = {
        "catch2": r"test cases: 3 \| 2 passed \| 1 failed as expected",
        "doctest": r"\[doctest\] Status: SUCCESS!",
        "unittest": r"Ran 3 tests in \S+\s+OK",
    }
    assert "printed by the test" in passes.log(1) and re.search(summary[framework], passes.log(1))
    assert "<TestCase" not in passes.log(1)


@each_of(*SOURCES, quick=True)
def test_one_ranks_failure_names_the_test_the_rank_and_the_line(launch, framework):
    fails = launch("fails")
    assert fails.blames == [("assertion", 1, "fail_on_one")]
    assert fails.place_of("fail_on_one") == (SOURCES[framework], line_of(SOURCES[framework], "failure"))
    assert "some context" in fails.explanation and "inner" in fails.explanation
    assert fails.outcomes == {"fail_on_one": "failed", "fail_later_passes": "passed"}


@each_of(*SOURCES, quick=True)
def test_a_crash_has_its_line_and_costs_no_other_test(launch, framework):
    crashes, source = launch("crashes"), "python/common.py" if framework == "unittest" else "common.h"
    assert crashes.blames == [("crash", 1, "crash_here")]
    assert crashes.place_of("crash_here") == (source, line_of(source, "crash"))
    assert crashes.outcomes == {"crash_before": "passed", "crash_here": "failed", "crash_later": "passed"}
    assert crashes.purposes == ["first", "resume"]
    assert crashes.ran(1) == ["crash_before", "crash_here", "crash_later"]


@each_of(*SOURCES, quick=True)
def test_a_hang_has_its_stack_and_costs_no_other_test(launch, framework):
    hangs, source = launch("hangs"), SOURCES[framework] if framework == "unittest" else "common.h"
    assert hangs.blames == [("hang", None, "hang_here")]
    assert f"{source.removeprefix('python/')}:{line_of(source, 'hang')})" in hangs.explanation
    assert hangs.outcomes == {"hang_here": "failed", "hang_later": "passed"}


@each_of(*SOURCES, quick=True)
def test_an_empty_selection_and_an_unmet_must_pass_are_red(launch):
    assert launch("nothing").blames == launch("unmet").blames == [("nothing-ran", None, None)]
    assert "selects no test" in launch("nothing").explanation and not launch("nothing").outcomes
    assert "must-pass '*pass_parts'" in launch("unmet").explanation


@each_of(*SOURCES, quick=True)
def test_waivers_skip_one_test_and_excuse_another(launch):
    waived = launch("waived")
    assert waived.status == "passed" and "crash_here" not in waived.ran()
    assert (waived.outcomes["crash_here"], waived.messages["crash_here"]) == ("skipped", "waived: it crashes")
    assert waived.outcomes["fail_on_one"] == "xfailed" and len(waived.outcomes) == 5


@each_of(*SOURCES)
def test_a_rank_that_leaves_or_strands_the_others_costs_no_other_test(launch):
    assert launch("exits").blames == [("exit", 1, "exit_here")]
    assert launch("strands").blames[0] == ("assertion", 1, "strands_others")
    assert (
        sorted(launch("exits").outcomes.values()) == sorted(launch("strands").outcomes.values()) == ["failed", "passed"]
    )


@each_of(*SOURCES)
def test_a_retry_and_the_parts_of_a_split_run_only_their_own_tests(launch, framework):
    retried, split = launch("retried"), launch("split")
    confirmed = ["flaky_neighbour"] if framework in COMPILED else []
    assert retried.status == "passed" and retried.ran() == ["flaky", "flaky_neighbour", "flaky", *confirmed]
    assert split.status == "passed" and len(split.outcomes) == 3 and split.ran().count("pass_first") == 1
    assert {attempt["part"] for attempt in split.record["attempts"]} == {1, 2}


@each_of(*SOURCES)
def test_each_kind_of_failure_and_no_forged_one(launch, framework):
    kinds = launch("kinds")
    assert (kinds.outcomes["kinds_may_fail"], kinds.outcomes["kinds_forges"]) == ("xfailed", "passed")
    assert {test for *_, test in kinds.blames} == {"kinds_throws", "kinds_explicit", "kinds_unexpected_pass"}
    assert "out of <range>" in kinds.messages["kinds_throws"] and "given up" in kinds.messages["kinds_explicit"]
    assert kinds.place_of("kinds_unexpected_pass")[1] == line_of(SOURCES[framework], "unexpected pass")


@each_of(*SOURCES, old=False)
def test_skips_alone_are_red(launch):
    assert (launch("skips").blames, launch("skips").outcomes) == ([("nothing-ran", None, None)], {"skipped": "skipped"})


@each_of(*SOURCES)
def test_a_framework_that_stops_at_a_failure_leaves_the_rest_unfinished(launch):
    stops = launch("stops")
    assert stops.status == "failed" and stops.purposes == ["first"]
    assert any(message.endswith("the test framework stopped early") for message in stops.messages.values())


@each_of(*COMPILED)
def test_a_main_that_silences_cout_and_swallows_the_status_hides_nothing(launch):
    assert launch("without-cout").blames == [("assertion", 1, "fail_on_one")]


@each_of(*COMPILED)
def test_a_rank_without_any_reporter_is_red_whatever_its_exit_status(launch):
    passes, fails = launch("silenced-passes"), launch("silenced-fails")
    assert passes.blames == [("exit", 1, None)] and "has told nothing of its tests" in passes.explanation
    assert fails.blames == [("exit", 1, None)] and "passed" not in fails.outcomes.values()
    assert "has told nothing of its tests" in fails.explanation and "`main`" in fails.explanation


@each_of(*COMPILED)
def test_names_with_punctuation_are_resumed_exactly(launch):
    odd = launch("odd")
    assert odd.ran() == ["crashes", "comma", "star", "quotes"]
    assert list(odd.outcomes.values()) == ["failed", "passed", "passed", "passed"]


@each_of(*COMPILED, old=False)
def test_tests_of_one_name_are_told_apart(launch):
    twins = launch("twins")
    assert (twins.outcomes["twin"], twins.outcomes["twin (2)"]) == ("failed", "passed")
    assert twins.ran(1) == ["first twin", "second twin"]


@each_of(*COMPILED)
def test_a_sanitizers_finding_goes_to_its_own_test(launch):
    overflows = launch("overflows")
    assert overflows.blames == [("assertion", 1, "overflow_here")]
    assert overflows.place_of("overflow_here") == ("common.h", line_of("common.h", "overflow"))


@each_of(*COMPILED)
def test_the_users_own_selection_and_reports_are_kept(launch):
    own, junit = launch("own-arguments"), launch("own-junit")
    assert (own.status, own.ran(), junit.status, junit.ran()) == ("passed", ["comma"], "passed", ["pass_first"])
    assert "odd a, b [0, 1) <&>" in [case.get("name") for case in ElementTree.parse(own.folder / "own.xml").iter()]
    assert [case.get("name") for case in ElementTree.parse(junit.folder / "own.xml").iter("testcase")] == ["pass_first"]


@each_of("doctest")
def test_doctests_extension_for_mpi(launch):
    extension = launch("extension")
    assert sorted(extension.blames) == [("assertion", 1, "extension_fails"), ("crash", 0, "extension_crashes")]
    assert extension.place_of("extension_fails")[1] == line_of(SOURCES["doctest"], "extension")
    assert extension.outcomes["extension_on_one"] == extension.outcomes["extension_later"] == "passed"
    assert "needs more ranks" in extension.messages["extension_too_many"]
    assert "On rank [1] : " in extension.log()


@each_of("doctest")
def test_a_waiver_skips_only_its_own_suites_test_of_a_shared_name(launch):
    namesakes = launch("namesakes")
    assert namesakes.status == "passed" and namesakes.ran() == ["a", "c"]
    assert namesakes.outcomes == {"a::namesake": "passed", "b::namesake": "skipped", "c::namesake": "passed"}


@each_of("unittest")
def test_a_script_runs_its_own_main_and_runner(launch):
    script = launch("script")
    assert script.blames == [("assertion", 1, "script.Script.test_fails_on_one")]
    assert script.outcomes["script.Script.test_is_prepared"] == "passed"


@each_of("unittest")
def test_each_fault_of_a_package_costs_only_the_tests_that_it_concerns(launch):
    package = launch("package")
    outcomes = {re.sub(r"package\.(test_classes\.)?", "", name): each for name, each in package.outcomes.items()}
    assert outcomes == {
        "inner.test_relative.Relative.test_import": "passed",
        "ACrashesInSetUp.test_one": "failed",
        "ACrashesInSetUp.test_two": "unfinished",
        "BFailsInSetUp.test_one": "failed",
        "BFailsInSetUp.test_two": "failed",
        "CSkipsInSetUp.test_one": "skipped",
        "DFailsInTeardown.test_one": "passed",
        "DFailsInTeardown.test_two": "passed",
        "tearDownClass (DFailsInTeardown)": "failed",
        "test_module_set_up.Needy.test_one": "failed",
        "test_not_importable": "failed",
    }
    classes = "python/package/test_classes.py"
    assert package.place_of("package.test_classes.BFailsInSetUp.test_one") == (classes, line_of(classes, "set-up"))
    assert package.place_of("package.test_not_importable") == ("python/package/test_not_importable.py", 1)
    assert package.ran(1) == ["set-up that crashes"]


@each_of("unittest")
def test_a_set_up_that_fails_on_one_rank_costs_no_later_class(launch):
    stranded = launch("stranded-set-up")
    assert stranded.blames[0] == ("assertion", 1, "test_stranded_set_up.Broken.test_one")
    assert stranded.outcomes["test_stranded_set_up.Later.test_one"] == "passed"


@each_of("unittest")
def test_the_ways_to_name_unittests(launch):
    wanted = {"package.inner.test_relative.Relative.test_import": "passed"}
    assert launch("dotted").outcomes == launch("in-package").outcomes == wanted
    assert "No module named 'no_such_module'" in launch("not-importable").explanation
    assert "there is no such folder" in launch("missing").explanation


@slow
@pytest.mark.parametrize("framework", SOURCES)
def test_a_failure_is_repeated_by_its_command_by_its_name_and_by_failed(gpumatrix, framework):
    def run(*arguments):
        result = gpumatrix(*arguments, "--out", gpumatrix.scratch / "out", cwd=PROJECT)
        return Launch(result, framework, "fails")

    first = run("run", framework, "--only", "fails", *HOST)
    command = shlex.split(first.record["rerun"])[1:]
    assert run(*command).blames == first.blames == [("assertion", 1, "fail_on_one")]
    for narrowing in (["--failed"], ["--filter", first.record["test"]]):
        again = run(*command, *narrowing)
        assert (again.blames, again.ran()) == (first.blames, ["fail_on_one"])


@slow
@pytest.mark.parametrize("framework", COMPILED)
def test_a_name_with_punctuation_is_its_own_filter(results, gpumatrix, framework):
    name = list(Launch(results("host"), framework, "odd").outcomes)[1]
    result = gpumatrix("-C", PROJECT, "run", framework, "--only", "odd", "--filter", name, *HOST)
    assert Launch(result, framework, "odd").outcomes == {name: "passed"}


@slow
@pytest.mark.parametrize("variant", ["host", "old"])
def test_each_binary_or_its_library_has_only_its_own_signature(results, variant):
    command = Launch(results(variant), "catch2", "passes").record["command"]
    build = paths.cache() / re.search(r"trees/[^/]+/build", command)[0]
    library = re.search(r"Catch2_DIR:PATH=(.*)/cmake/", (build / "CMakeCache.txt").read_text())[1]
    for framework in COMPILED:
        files = [build / f"{framework}-tests"]
        if b"libCatch2.so" in files[0].read_bytes():
            files.append(build / library / "libCatch2.so")
        content = b"".join(file.read_bytes() for file in files)
        found = [name for name, each in FRAMEWORKS.items() if each.signature and re.search(each.signature, content)]
        assert found == [framework]
