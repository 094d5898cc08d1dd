"""Draws a suite with faults, and a series of commands that runs it."""

import json
import random
from dataclasses import dataclass, field

TESTS = ("t0", "t1", "t2", "t3", "t4", "t5")
SUITES = {"A": TESTS[:3], "B": TESTS[3:]}
FRAMEWORKS = ("pytest", "unittest", "gtest", "catch2", "doctest", "ctest")  # CTest has one test, the gtest program
# The tests that declare that they fail, in the frameworks that have such marks.
MAY_FAIL = {"pytest": "t2", "catch2": "t2", "doctest": "t2"}
MUST_FAIL = {"pytest": "t5", "unittest": "t5", "catch2": "t5", "doctest": "t5"}
WITH_FIXTURES = ("pytest", "unittest", "gtest", "ctest")
BAD = ("fail", "fail", "fail", "crash", "exit")


@dataclass
class Suite:
    """One launch. What goes wrong in a test or a shared step goes wrong on one rank."""

    name: str
    framework: str
    ranks: int
    turns: dict[str, list[str]] = field(default_factory=dict)  # what each test does on each turn; the last repeats
    rank_of: dict[str, int] = field(default_factory=dict)  # by test, and for "shared"
    skipped_everywhere: set[str] = field(default_factory=set)
    bad_set_up: str = ""  # a suite
    spoils_tear_down: str = ""  # a test after which its suite's tear-down fails
    spoils_main: str = ""  # a test after which a check in `main`, or a hook, sets the exit status
    main_checks_always: bool = True  # or only if no test has failed
    retries: int = 0
    split: int = 1
    must_pass: str = ""
    waivers: dict[str, str] = field(default_factory=dict)  # actions by test; "" is the whole launch

    def action(self, test, rank, turn):
        if test in self.skipped_everywhere:
            return "skip"
        return self.turns[test][min(turn, len(self.turns[test]) - 1)] if rank == self.rank_of[test] else "pass"

    def variables(self):
        """Tells the real programs what to do."""
        plans = {test: f"{self.rank_of[test]} {' '.join(self.turns[test])}" for test in TESTS}
        return plans | {
            "SKIPPED": " ".join(sorted(self.skipped_everywhere)),
            "SHARED_RANK": str(self.rank_of["shared"]),
            "BAD_SET_UP": self.bad_set_up,
            "SPOILS_TEAR_DOWN": self.spoils_tear_down,
            "SPOILS_MAIN": self.spoils_main,
            "MAIN_CHECKS": "always" if self.main_checks_always else "after-passes",
        }

    def as_toml(self, env):
        program = {"pytest": "test_with_pytest.py", "unittest": "test_with_unittest.py", "ctest": "."}
        keys = {"name": self.name, self.framework: program.get(self.framework, f"with-{self.framework}")}
        keys |= {"retries": self.retries, "diagnose": False, "timeout": 200}
        keys |= {} if self.framework == "ctest" else {"ranks": self.ranks, "split": self.split}
        keys |= {"must-pass": f"*{self.must_pass}"} if self.must_pass else {}
        keys |= {f"env.{name}": value for name, value in (self.variables() | env).items()}
        tables = [("suites.s.launches", keys)]
        for test, action in self.waivers.items():
            waiver = {"launch": self.name, "action": action, "reason": "known"}
            tables.append(("waivers", waiver | ({"test": f"*{test}"} if test else {})))
        return "".join(
            f"[[{title}]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
            for title, table in tables
        )


@dataclass
class Scenario:
    suites: list[Suite]
    fail_flaky: bool
    shards: list[int]  # those of two that are run; empty for a run without shards
    later_runs: list[str]  # "failed", or the test that --filter selects
    reruns_by_shard: bool = True  # the later runs have --shard too

    def commands(self, out):
        """Yields the arguments of each run."""
        options = ["--fail-flaky"] * self.fail_flaky
        folders = {f"{out}/{shard}": ["--shard", f"{shard}/2"] for shard in self.shards} or {str(out): []}
        for folder, shard in folders.items():
            yield ["--out", folder, *shard, *options]
        for later in self.later_runs:
            for folder, shard in folders.items():
                yield ["--out", folder, *(shard * self.reruns_by_shard), *options, *self._narrowing(later)]

    def _narrowing(self, later):
        if later == "failed":
            return ["--failed"]
        return ["--filter", f"t::*{later}" if self.suites[0].framework == "ctest" else f"*{later}*"]


def draw_scenario(seed):
    dice = random.Random(seed)
    framework, has_shards = FRAMEWORKS[seed % len(FRAMEWORKS)], dice.random() < 0.2
    # Two launches get a shard each. One alone has its tests spread over both, which CTest's never are.
    is_spread = has_shards and framework != "ctest" and dice.random() < 0.7
    suites = [_draw_suite(dice, name, framework) for name in ("ab" if has_shards and not is_spread else "a")]
    shards = dice.choice([[1, 2], [1, 2], [2, 1], [2]]) if has_shards else []
    if is_spread:
        suites[0].split = max(suites[0].split, 2)
    faulty = [test for test in TESTS if suites[0].turns[test] != ["pass"]] or TESTS
    later = [dice.choice(["failed", "failed", dice.choice(faulty)]) for _ in range(dice.choice([0, 0, 1, 1, 2]))]
    later = ["failed"] * len(later) if len(suites) > 1 else later
    return Scenario(suites, dice.random() < 0.1, shards, later, not is_spread or dice.random() < 0.6)


def _draw_suite(dice, name, framework):
    suite = Suite(name, framework, 2 if framework == "ctest" else dice.choice([1, 2, 2, 3]))
    suite.retries, suite.split = dice.choice([0, 1, 1, 2]), dice.choice([1, 1, 2, 3])
    suite.rank_of = {each: dice.randrange(suite.ranks) for each in (*TESTS, "shared")}
    suite.turns = {test: ["fail" if test == MUST_FAIL.get(framework) else "pass"] for test in TESTS}
    faulty = dice.sample(TESTS, dice.choice([0, 1, 1, 1, 2, 2, 3]))
    for test in faulty:
        suite.turns[test] = _draw_turns(dice, can_skip=framework != "doctest")
        if dice.random() < 0.3:
            suite.waivers[test] = dice.choice(["xfail", "xfail", "xfail", "skip"])
    if framework != "doctest" and dice.random() < 0.15:
        suite.skipped_everywhere = set(dice.sample(TESTS, dice.choice([1, 1, 2, 6])))
    if dice.random() < 0.08:
        suite.waivers[""] = "xfail"
    if dice.random() < 0.15:
        suite.must_pass = dice.choice(TESTS)
    _draw_shared_fault(dice, suite)
    return suite


def _draw_turns(dice, can_skip):
    bad, other = dice.choice(BAD), dice.choice(BAD)
    kinds = [[bad], [bad, "pass"], [bad, "pass"], [bad, other, "pass"], ["pass", bad], ["pass", bad, "pass"]]
    kinds += [["signal", "pass"], [bad, "signal", "pass"]]
    return dice.choice(kinds + [["skip"], [bad, "skip"], [bad, "skip", "pass"]] * can_skip)


def _draw_shared_fault(dice, suite):
    kind = dice.choice(["main", "main", "tear-down", "set-up", *[None] * 8])
    if kind == "main":
        suite.spoils_main, suite.main_checks_always = dice.choice(TESTS), dice.random() < 0.6
    elif kind == "tear-down" and suite.framework in WITH_FIXTURES:
        suite.spoils_tear_down = dice.choice(TESTS)
    elif kind == "set-up" and suite.framework in WITH_FIXTURES:
        suite.bad_set_up = dice.choice(list(SUITES))
