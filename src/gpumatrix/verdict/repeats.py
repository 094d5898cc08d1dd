"""Makes one result of a launch's repeats. It has failed if any of them has."""

from collections import Counter, defaultdict
from dataclasses import replace

from gpumatrix.errors import plural
from gpumatrix.results import AttemptResult, Case, Failure, LaunchResult, Share, StackGroup
from gpumatrix.results.record import worse
from gpumatrix.verdict.blame.explanation import within_bounds

MOST_RATES = 20  # tests that get a note
MOST_SEEDS = 5  # in a note
_WORST_FIRST = ("failed", "cancelled", "skipped", "passed")


class Repeats:
    """The results of a launch's repeats. It keeps no more of each than it needs, as there may be thousands."""

    def __init__(self, seed: int, first: LaunchResult) -> None:
        self._first = first
        self._worst, self._worst_seed = first, seed
        self._count = self._failed = 0
        self._seconds = 0.0
        self._cases: dict[str, Case] = {}
        self._runs: Counter[str] = Counter()
        self._failed_seeds: dict[str, list[int]] = defaultdict(list)
        self._failures: list[Failure] = []
        self._retried: list[Failure] = []
        self._stacks: list[StackGroup] = []
        self._attempts: list[AttemptResult] = []
        self._notes: dict[str, None] = {}
        self._share: Share | None = None
        self.add(seed, first)

    @property
    def has_failed(self) -> bool:
        return self._worst.status == "failed"

    def add(self, seed: int, result: LaunchResult) -> None:
        if _WORST_FIRST.index(result.status) < _WORST_FIRST.index(self._worst.status):
            self._worst, self._worst_seed = result, seed
        self._seconds += result.seconds
        self._attempts += [replace(each, seed=seed, gpus=each.gpus or result.gpus) for each in result.attempts or ()]
        self._notes |= dict.fromkeys(result.notes)
        if result.status == "cancelled" and self._count:
            return
        self._share = _of_both(self._share, result.share)
        self._count += result.status != "cancelled"
        self._failed += result.status == "failed"
        for case in result.cases:
            self._add_case(seed, case)
        failures, retried = _new(result.failures, self._failures), _new(result.retried or [], self._retried)
        self._failures += [replace(failure, seed=seed) for failure in failures]
        self._retried += [replace(failure, seed=seed) for failure in retried]
        shown = {failure.attempt for failure in failures + retried}
        self._stacks += [group for group in result.stacks if group.attempt in shown]

    def _add_case(self, seed: int, case: Case) -> None:
        self._cases[case.name] = worse(self._cases.get(case.name, case), case)
        self._runs[case.name] += case.outcome in ("passed", "failed", "xfailed")
        if case.outcome == "failed" or case.flaky:
            self._failed_seeds[case.name].append(seed)

    def result(self) -> LaunchResult:
        """Returns one result for all repeats.

        Its cause, variables and rerun command are those of the first that failed.
        """
        failures, left_out = within_bounds(self._failures)
        cases = [
            replace(case, runs=self._runs[name], failed_seeds=self._failed_seeds.get(name))
            for name, case in self._cases.items()
        ]
        return replace(
            self._worst,
            started=self._first.started,
            seconds=round(self._seconds, 3),
            seed=self._worst_seed,
            repeats=self._count,
            gpus=list(dict.fromkeys(gpu for attempt in self._attempts for gpu in attempt.gpus or ())),
            logs=[log for attempt in self._attempts for log in attempt.logs],
            cases=cases,
            failures=failures,
            more_failures=max(left_out, self._worst.more_failures or 0) or None,
            retried=within_bounds(self._retried)[0] or None,
            stacks=self._stacks,
            attempts=self._attempts,
            share=self._share,
            notes=[*self._rates(cases), *self._notes],
        )

    def _rates(self, cases: list[Case]) -> list[str]:
        unsteady = [case for case in cases if case.failed_seeds]
        unsteady.sort(key=lambda case: -len(case.failed_seeds or ()))
        first = f", first with seed {self._worst_seed}" if self._failed else ""
        return [f"{self._failed} of {plural(self._count, 'repeat')} failed{first}", *map(_rate, unsteady[:MOST_RATES])]


def _of_both(first: Share | None, later: Share | None) -> Share | None:
    """Returns a shard's share over several repeats. It has proved only what each of them has."""
    if not first or first.tests is None:
        return later or first
    if not later or later.tests is None:
        return first
    listed, tests = (list(dict.fromkeys(each)) for each in (first.listed + later.listed, first.tests + later.tests))
    return Share(first.shards, listed, tests, first.unproved + _new(later.unproved, first.unproved))


def _new(failures: list[Failure], known: list[Failure]) -> list[Failure]:
    seen = {failure.likeness for failure in known}
    return [failure for failure in failures if failure.likeness not in seen]


def _rate(case: Case) -> str:
    seeds, runs = case.failed_seeds or [], case.runs or 1
    shown = ", ".join(map(str, seeds[:MOST_SEEDS])) + (", ..." if len(seeds) > MOST_SEEDS else "")
    word = "seed" if len(seeds) == 1 else "seeds"
    return f"{case.name} failed {len(seeds)} of {plural(runs, 'run')} ({len(seeds) / runs:.0%}), with {word} {shown}"
