"""--shard spreads the tests of a `split` launch over runners, and `report` joins them. The ranks are scripted."""

import json
import re
from collections import Counter
from xml.etree import ElementTree

import pytest
from scripted import ScriptedRun, Suite

NAMES = [f"S.t{number}" for number in range(6)]  # of two shards, the first gets the even ones


def suite(**does):
    return Suite({name: does.get(name.removeprefix("S."), "passes") for name in NAMES})


class Unlisted(Suite):
    def answer(self, job):
        return ([{"event": "launcher-ended", "status": 1}], "") if job["list_only"] else super().answer(job)


class Renaming(Suite):
    """Its last test has a new name at each start."""

    def answer(self, job):
        *steady, last = self.tests
        self.tests = dict.fromkeys([*steady, f"S.z{id(self)}{len(last)}{last}"], "passes")
        return super().answer(job)


class Runners:
    """Each runner has a cache and a folder of results of its own."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch = folder, monkeypatch
        self._scripted = ScriptedRun(folder, monkeypatch, capsys)
        self.keys, self.more, self.count = 'split = "auto"', "", 2

    def run(self, runner, program, *options, sharded=True):
        self._monkeypatch.setenv("GPUMATRIX_CACHE", str(self.folder / f"cache-{runner}"))
        launch = f'[[suites.s.launches]]\nname = "a"\ngtest = "suite"\nranks = 2\n{self.keys}\n'
        self._scripted.set_up(launch + self.more, [], {"suite": program})
        shard = ["--shard", f"{runner}/{self.count}"] if sharded else []
        out = self.folder / "results" / str(runner)
        result = self.command("run", "s", "--device", "cpu", "--out", out, *shard, *options)
        result.out = out
        return result

    def run_all(self, program, *options):
        return [self.run(runner, program, *options).code for runner in range(1, self.count + 1)]

    def command(self, *arguments):
        return self._scripted.command(*map(str, arguments))

    def report(self):
        return self.command("report", self.folder / "results", "--out", self.folder / "report")

    def written(self, name):
        return (self.folder / "report" / name).read_text()

    def junit(self):
        """Each case's name, with the tag of its result."""
        cases = ElementTree.fromstring(self.written("junit.xml")).iter("testcase")
        return sorted((case.get("name"), case[0].tag if len(case) else "passed") for case in cases)

    def timings(self, **launches):
        (self.folder / "t.json").write_text(
            json.dumps({"format": 1, "launches": {f"s/{name}": each for name, each in launches.items()}})
        )
        return "--timings", self.folder / "t.json"


@pytest.fixture
def runners(tmp_path, monkeypatch, capsys):
    return Runners(tmp_path, monkeypatch, capsys)


ALL_PASSED = [(name, "passed") for name in NAMES]


def case_names(result):
    return [case["name"] for case in result.launches("s")["a"]["cases"]]


def test_each_test_runs_once_and_each_runner_still_splits_its_share(runners):
    runners.keys, runners.more, program = 'split = "auto"\ngpus = 1', "[project]\ncpu = true", suite()
    first, second = runners.run(1, program, "--slots", 3), runners.run(2, program, "--slots", 1)
    assert (case_names(first), case_names(second)) == (NAMES[::2], NAMES[1::2])
    assert [len(each.launches("s")["a"]["attempts"]) for each in (first, second)] == [3, 1]
    assert "whole" not in first.record("s")
    assert runners.report().code == 0 and runners.junit() == ALL_PASSED and program.turns == Counter(NAMES)
    page = runners.written("report.html")
    assert "slot-2 of shard 1" in page and "slot-0 of shard 2" in page and "earlier run" not in page
    assert list(json.loads(runners.written("timings.json"))["launches"]["s/a"]["tests"]) == NAMES


def test_the_timings_balance_the_shares_whatever_the_order_of_the_listing(runners):
    timings = runners.timings(a={"seconds": 10, "tests": dict.fromkeys(NAMES, 1) | {"S.t3": 5}})
    backwards = Suite(dict.fromkeys(reversed(NAMES), "passes"))
    assert case_names(runners.run(1, suite(), *timings)) == ["S.t3"]
    assert len(case_names(runners.run(2, backwards, *timings))) == 5 and runners.report().code == 0


@pytest.mark.parametrize(
    ("split", "seconds", "shards"),
    [('"auto"', 1000, "1, 2, 3, 4"), (2, 1000, "1, 2"), ('"auto"', 15, "3, 4"), ('"auto"', 5, None)],
)
def test_a_launch_gets_as_many_shards_as_balance_needs_and_split_allows(runners, split, seconds, shards):
    runners.keys, runners.count = f"split = {split}", 4
    runners.more = "".join(f'[[suites.s.launches]]\nname = "{name}"\ngtest = "suite"\n' for name in "bc")
    timings = runners.timings(a={"seconds": seconds}, b={"seconds": 10}, c={"seconds": 10})
    runners.run(1, suite(), *timings)
    plans = "".join(runners.command("plan", "s", "--shard", f"{number}/4", *timings).stdout for number in (1, 2, 3, 4))
    assert set(re.findall("spread over shards (.*)", plans)) == ({shards} if shards else set())


def test_runners_with_other_times_for_the_tests_do_not_merge(runners):
    for runner, longest in ((1, "S.t0"), (2, "S.t1")):
        runners.run(
            runner, suite(), *runners.timings(a={"seconds": 7, "tests": dict.fromkeys(NAMES, 1) | {longest: 2}})
        )
    assert "divided differently" in runners.report().stdout


def test_a_missing_share_is_red_until_the_whole_launch_has_run(runners):
    runners.run(1, suite(t0="fails"))
    assert "shard 2/2 is missing" in runners.report().stdout
    assert dict(runners.junit()) == {"S.t0": "failure", "S.t2": "passed", "S.t4": "passed"} | dict.fromkeys(
        NAMES[1::2], "skipped"
    )
    assert json.loads(runners.written("timings.json"))["launches"] == {}
    assert runners.run(1, suite(), "--failed").code == 0 and runners.report().code == 1
    assert runners.run("later", suite(), "--filter", "S.t1", sharded=False).code == 0 and runners.report().code == 1
    runners.run("later", suite(), sharded=False)
    assert runners.report().code == 0 and runners.junit() == ALL_PASSED


@pytest.mark.parametrize("other", [NAMES[1:], [*NAMES, "S.u"], [*NAMES[:-1], "S.u"], NAMES[:1]])
def test_runners_that_list_different_tests_are_red(runners, other):
    assert runners.run(1, suite()).code == runners.run(2, Suite(dict.fromkeys(other, "passes"))).code == 0
    assert runners.report().code == 1 and "the shards list different tests: shard" in runners.written("junit.xml")


def test_a_runner_with_one_test_does_not_stand_for_one_with_more(runners):
    runners.run(1, Suite({"S.t0": "passes"}))
    runners.run(2, suite())
    assert runners.report().code == 1 and "2 tests got no result in any shard" in runners.written("junit.xml")


@pytest.mark.parametrize("unlisted", [[1], [2], [1, 2]])
def test_a_runner_without_a_list_runs_all_tests(runners, unlisted):
    for runner in (1, 2):
        result = runners.run(runner, Unlisted(suite().tests) if runner in unlisted else suite())
        assert len(case_names(result)) == (6 if runner in unlisted else 3)
    assert runners.report().code == 0 and runners.junit() == ALL_PASSED


def test_the_first_shard_runs_a_program_that_cannot_be_split(runners):
    runners.keys, program = "split = 2\nenv = { GTEST_TOTAL_SHARDS = 1, GTEST_SHARD_INDEX = 0 }", suite()
    assert runners.run_all(program) == [0, 0] and program.turns == Counter(NAMES)
    assert runners.report().code == 0 and runners.junit() == ALL_PASSED


def test_a_test_with_a_new_name_at_each_start_is_not_lost(runners):
    assert runners.run_all(Renaming(suite().tests)) == [0, 0]
    assert runners.report().code == 0 and [tag for _, tag in runners.junit()] == ["passed"] * 6


def test_a_share_may_be_empty_or_all_skipped_but_not_all_shares(runners):
    runners.count = 3
    assert runners.run_all(Suite({"S.a": "skips", "S.b": "passes"})) == [0, 0, 0]
    assert runners.report().code == 0 and runners.junit() == [("S.a", "skipped"), ("S.b", "passed")]
    runners.keys += "\ntimeout = 77"
    assert runners.run_all(Suite({"S.a": "skips", "S.b": "skips"})) == [0, 0, 0]
    assert runners.report().code == 1 and "no case passed: 1 skipped" in runners.written("junit.xml")


@pytest.mark.parametrize(
    ("key", "says"),
    [
        ('must-pass = "S.t1"', "'S.t1' matches no case that passed: 1 skipped"),
        ('expect = "hi"', "matches expect"),
        ('evidence = "hi"', "evidence 'hi'"),
    ],
)
def test_what_a_launch_must_show_is_judged_over_all_shards(runners, key, says):
    runners.keys += f"\n{key}"
    assert runners.run_all(suite(t1="skips")) == [0, 0]
    assert runners.report().code == 1 and says in runners.written("junit.xml")
    assert "rerun: gpumatrix run s" in runners.written("junit.xml")
    assert runners.run(2, Suite(suite().tests, prints="hi")).code == 0 and runners.report().code == 0


@pytest.mark.parametrize(("t1", "code"), [("skips", 1), ("passes", 0)])
def test_a_waiver_in_one_shard_does_not_meet_must_pass_for_another(runners, t1, code):
    runners.keys += '\nmust-pass = "S.t*"'
    runners.more = '[[waivers]]\ntest = "S.t0"\naction = "skip"\nreason = "known"'
    runners.run_all(Suite({"S.a": "passes", "S.t0": "skips", "S.t1": t1}))
    assert runners.report().code == code


def test_each_repeat_must_meet_must_pass(runners):
    runners.keys += '\nmust-pass = "S.t1"'
    assert runners.run_all(suite(t1="passes skips"), "--repeat", 2) == [0, 0] and runners.report().code == 1


def test_the_failures_of_all_shards_are_shown_each_with_its_log(runners):
    assert runners.run_all(suite(t0="crashes", t3="fails", t5="fails passes"), "--retries", 1) == [1, 1]
    assert runners.report().code == 1
    assert dict(runners.junit()) == dict(ALL_PASSED) | {"S.t0": "error", "S.t3": "failure", "S.t5": "flakyFailure"}
    links = set(re.findall(r'href="(\.\./results/[^"]*)"', runners.written("report.html")))
    assert {link.split("/")[2] for link in links} == {"1", "2"}
    assert all((runners.folder / "report" / link).exists() for link in links)


@pytest.mark.parametrize("sharded", [True, False])
def test_each_runner_mends_its_own_share_with_failed(runners, sharded):
    runners.keys += '\nmust-pass = ["S.t4", "S.t5"]'
    program = suite(t0="fails passes", t1="fails passes", t3="fails fails passes")
    assert runners.run(1, program).code == 1
    assert case_names(runners.run(1, program, "--failed", sharded=sharded)) == ["S.t0"]
    assert runners.run(1, program, "--failed", sharded=sharded).code == 2
    assert runners.run(2, program).code == runners.run(2, program, "--failed", sharded=sharded).code == 1
    assert runners.report().code == 1 and dict(runners.junit()) == dict(ALL_PASSED) | {"S.t3": "failure"}
    assert case_names(runners.run(2, program, "--failed", sharded=sharded)) == ["S.t3"]
    assert runners.report().code == 0 and runners.junit() == ALL_PASSED


def test_one_runners_failed_does_not_make_good_anothers_failure_with_a_skip(runners):
    program = suite(t0="fails passes", t1="fails skips")
    runners.keys += '\nexpect = "hi"'
    assert runners.run_all(program) == [1, 1]
    assert len(case_names(runners.run(1, program, "--failed"))) == 6  # since S.t0 alone has not met `expect`
    program.prints = "hi"
    assert runners.run(1, program, "--failed").code == 0
    assert runners.report().code == 1 and dict(runners.junit())["S.t1"] == "failure"


def test_filtered_shards_do_not_replace_a_share_without_a_verdict(runners):
    assert runners.run(1, suite()).code == 0
    assert runners.run(2, suite(), "--sanitize", "memcheck", "--allow-skips").code == 0
    assert runners.run_all(suite(), "--filter", "S.*") == [0, 0] and runners.report().code == 1


def test_shards_may_share_a_folder(runners):
    runners.keys += '\nmust-pass = "S.t1"'
    program = suite(t0="fails passes", t1="skips passes")
    for shard in ("1/2", "2/2"):
        runners.run("one", program, "--shard", shard, sharded=False)
    assert runners.report().code == 1 and len(runners.junit()) == 7
    assert case_names(runners.run("one", program, "--failed", sharded=False)) == NAMES
    assert runners.report().code == 0 and runners.junit() == ALL_PASSED


def test_a_shard_that_runs_again_replaces_only_failures_of_its_own_tests(runners):
    runners.run_all(suite(t0="fails"))
    assert runners.run(1, suite(t0="fails"), "--failed").code == 1
    assert runners.run(1, suite()).code == 0 and runners.report().code == 0
    runners.run("later", suite(t1="fails"), sharded=False)
    assert runners.run(1, suite()).code == 0 and runners.report().code == 1
    assert runners.run(2, suite()).code == 0 and runners.report().code == 0


def test_a_share_that_a_runner_has_left_out_is_owed(runners):
    runners.keys, runners.more = "split = 2\ngpus = 1\noptional = true", "[project]\ncpu = true"
    assert runners.run(1, suite()).code == runners.run(2, suite(), "--device", "gpu", "--allow-skips").code == 0
    assert "the share of shard 2 has no verdict" in runners.report().stdout


def test_a_share_is_no_result_of_the_launch_in_the_history(runners):
    runners.run(1, suite())
    durations = runners.command("history", "--json").stdout
    assert "S.t0" in durations and "S.t1" not in durations and '"test": ""' not in durations
    runners.run(1, suite(), "--shard", "2/2", sharded=False)
    assert "passed last time" in runners.run(1, suite(t0="skips")).stdout
