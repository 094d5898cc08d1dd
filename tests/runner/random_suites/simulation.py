"""The events that a supervisor sends for a random suite, as the scripted agent's program."""

import json
import re
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from random_suites.scenarios import MAY_FAIL, MUST_FAIL, SUITES, TESTS

MOST_STARTS = 200
SUITE_OF = {test: suite for suite, tests in SUITES.items() for test in tests}


class Simulation:
    def __init__(self, suites):
        self._suites = {suite.name: suite for suite in suites}
        self._starts = 0
        self.journals = {suite.name: defaultdict(list) for suite in suites}

    def answer(self, job):
        suite = self._suites[job["env"]["LAUNCH"]]
        self._starts += 1
        if self._starts > MOST_STARTS:
            raise SystemExit(f"the attempts do not end: {suite}")
        return list(_Start(suite, job, self.journals[suite.name]).events()), ""


class _Start:
    """One start of the ranks, which go through the tests in step."""

    def __init__(self, suite, job, journal):
        self._suite, self._job, self._journal = suite, job, journal
        self._kind, self._ranks = job["framework"], range(suite.ranks)
        self._is_python = self._kind in ("pytest", "unittest")
        self._outcomes = {rank: {} for rank in self._ranks}
        self._failing = set()  # the ranks whose framework will exit with 1
        self._ran = set()

    def _name(self, test):
        return f"{SUITE_OF[test]}.{test}"

    def _is_selected(self, test):
        name, words = self._name(test), " ".join(self._job["argv"])
        selection = self._job["selection_file"] and json.loads(Path(self._job["selection_file"]).read_text())
        if selection:
            return name in selection["tests"] and SUITE_OF[test] not in selection["broken"]
        if found := re.search(r"--gtest_filter=([^\s-]*)-?(\S*)", words):
            wanted, unwanted = ([fnmatchcase(name, each) for each in half.split(":")] for half in found.groups())
            return (any(wanted) or not found[1]) and not any(unwanted)
        if self._kind == "unittest":
            return self._why_skipped(test) != ""
        found = re.search(r"[(*]t\d", words)
        return not found or found[0][1:] == test

    def _why_skipped(self, test):
        return next((why for regex, why in self._job["skip"].items() if re.fullmatch(regex, self._name(test))), None)

    def _on_all(self, event, **fields):
        return [{"event": event, "rank": rank, **fields} for rank in self._ranks]

    def events(self):
        tests = [test for test in TESTS if self._is_selected(test)]
        listed = self._on_all("tests-listed", tests=[self._name(test) for test in tests])
        if self._job["list_only"]:
            yield from (*listed, *self._on_all("rank-ended", status=0), {"event": "launcher-ended", "status": 0})
            return
        yield from self._on_all("tests-started")
        yield from listed if self._is_python else ()
        for suite, members in SUITES.items():
            members = [test for test in members if test in tests]
            for test in members:
                is_over = yield from self._run(test, is_first=test == members[0])
                if is_over:
                    return
            if self._suite.spoils_tear_down in self._ran.intersection(members):
                yield self._problem(self._suite.rank_of["shared"], f"{suite}.tear-down", shared="tear-down")
        yield from self._end()

    def _problem(self, rank, name, **more):
        self._failing.add(rank)
        return {"event": "problem", "rank": rank, "test": name, "cause": "assertion", "message": "no", **more}

    def _ending(self, rank, test, outcome):
        self._outcomes[rank][self._name(test)] = outcome
        fields = {"test": self._name(test), "outcome": outcome, "seconds": 0, "message": ""}
        return {"event": "test-ended", "rank": rank, **fields}

    def _run(self, test, is_first):
        """Yields the test's events, and returns whether it has ended the attempt."""
        name, suite = self._name(test), self._suite
        if self._why_skipped(test):
            yield from (self._ending(rank, test, "skipped") for rank in self._ranks)
            return False
        ranks = list(self._ranks)
        if SUITE_OF[test] == suite.bad_set_up:
            yield from self._without_set_up(ranks.pop(suite.rank_of["shared"]), test, is_first)
        self._ran.add(test)
        actions = {rank: suite.action(test, rank, len(self._journal[test, rank])) for rank in ranks}
        for rank, action in actions.items():
            self._journal[test, rank].append(action)
            yield {"event": "test-started", "rank": rank, "test": name}
        for rank, action in actions.items():
            if action == "signal":
                yield {"event": "stopping", "reason": "cancelled"}
                return True
            if action in ("crash", "exit"):
                yield {"event": "rank-ended", "rank": rank, "status": -11 if action == "crash" else 0}
                yield {"event": "stopping", "reason": "died"}
                return True
        for rank, action in actions.items():
            yield from self._end_test(rank, test, action)
        return False

    def _without_set_up(self, rank, test, is_first):
        marks = {"suite": SUITE_OF[test], "shared": "set-up"}
        if is_first and not self._is_python:
            yield self._problem(rank, f"{SUITE_OF[test]}.SetUpTestSuite", **marks)
        yield {"event": "test-started", "rank": rank, "test": self._name(test)}
        if self._is_python:
            yield self._problem(rank, self._name(test), **marks)
        yield self._ending(rank, test, "failed" if self._is_python else "skipped")

    def _end_test(self, rank, test, action):
        must_fail = test == MUST_FAIL.get(self._suite.framework)
        outcome = {"pass": "passed", "skip": "skipped", "fail": "failed"}[action]
        if action == "fail" and (must_fail or test == MAY_FAIL.get(self._suite.framework)):
            outcome = "xfailed"
        elif action == "fail":
            yield self._problem(rank, self._name(test))
        elif action == "pass" and must_fail:
            yield self._problem(rank, self._name(test), unexpected_pass=True)
        yield self._ending(rank, test, outcome)

    def _end(self):
        suite = self._suite
        for rank in self._ranks:
            is_spoilt = suite.spoils_main in self._ran and rank == suite.rank_of["shared"]
            yield {"event": "tests-ended", "rank": rank}
            if self._is_python and not suite.spoils_main:
                yield {"event": "status-explained", "rank": rank}
            yield {"event": "rank-ended", "rank": rank, "status": int(rank in self._failing or is_spoilt)}
        yield {"event": "launcher-ended", "status": 0}
        for rank in self._ranks if self._kind in ("gtest", "pytest") else ():
            for name, outcome in self._outcomes[rank].items():
                outcome = outcome.replace("xfailed", "skipped")
                yield {"event": "case", "rank": rank, "test": name, "outcome": outcome, "seconds": 0, "message": ""}
            yield {"event": "report", "rank": rank, "error": None}
