"""What one launch learns from earlier runs, and what it leaves for later ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from gpumatrix.matrix import Launch
from gpumatrix.results import LaunchResult
from gpumatrix.results.history.store import LaunchKey, PassDurations, RunHistory
from gpumatrix.runner.launch.cores import CoreUse
from gpumatrix.runner.session import SessionRun
from gpumatrix.workspace.context import RunContext

HEADROOM = 10  # a launch that needs no more than a tenth of its time can afford to be slowed down


def mark_new_skips(history: RunHistory, session: SessionRun) -> None:
    """Marks the skipped tests that passed last time, once a session's launches have ended."""
    for name, result in session.results.items():
        session.results[name] = history.with_new_skips(_place(session, name), result)


def _place(session: SessionRun, launch: str) -> LaunchKey:
    return LaunchKey(session.record.session, launch, session.plan.device)


class PastResults:
    """The history of this host comes first. --timings stands in where that knows nothing."""

    def __init__(self, context: RunContext, session: SessionRun, launch: Launch) -> None:
        self._context, self._session, self._launch = context, session, launch
        self._history = context.history
        self._place = _place(session, launch.name)
        self._timing = context.options.timings.get(f"{self._place.session}/{launch.name}")

    @property
    def seconds(self) -> float | None:
        """The seconds that the launch, or this shard's share of it, takes one set of ranks."""
        known = self._context.past_durations.get(self._key())
        seconds = self._timing.seconds if known is None and self._timing else known
        spread = self._launch.narrowing.spread
        return seconds * spread.fractions[spread.own] if seconds and spread else seconds

    @property
    def can_be_slowed_down(self) -> bool:
        limit = min(self._launch.timeout, self._launch.test_timeout or math.inf)
        auto = self.launch_with_limits().auto_timeout
        if auto and any(time * HEADROOM >= (auto.seconds([test]) or math.inf) for test, time in auto.longest.items()):
            return False
        return self.seconds is not None and self.seconds * HEADROOM < limit

    @property
    def usable_cores(self) -> int:
        return min(self._launch.processes_per_node, self._context.launch_machine.host.cores)

    @property
    def cores_to_reserve(self) -> float:
        return self._core_use.to_reserve(self.usable_cores, self.can_be_slowed_down)

    @property
    def _core_use(self) -> CoreUse:
        return CoreUse(*(self._context.past_durations.get(self._key("cores", name), 0) for name in CoreUse._fields))

    def peak_memory(self, gpus: int) -> float | None:
        """The most MiB that the launch took of one GPU, when it last had so many to itself."""
        return self._context.past_durations.get(self._key(f"memory-on-{gpus}"))

    def keep_peak_memory(self, gpus: int, memory: int) -> None:
        self._history.add_duration(self._key(f"memory-on-{gpus}"), memory)

    def _key(self, *figure: str) -> str:
        """Names the launch's duration in the history, or another of its figures."""
        return "/".join([*self._place, *figure])

    @property
    def common_test_times(self) -> dict[str, float]:
        """The times that every runner has: those of --timings."""
        return self._timing.tests if self._timing else {}

    @cached_property
    def _times(self) -> PassDurations:
        return self._history.times(self._place)

    @cached_property
    def test_times(self) -> dict[str, float]:
        return self.common_test_times | self._times.usual

    def launch_with_limits(self) -> Launch:
        if not (auto := self._launch.auto_timeout):
            return self._launch
        return replace(self._launch, auto_timeout=replace(auto, longest=self._times.longest))

    def keep(self, result: LaunchResult) -> None:
        """Adds a result to the history, unless an option has chosen a tool, which changes both times and outcomes."""
        options = self._context.options
        if options.sanitize or options.wrapper is not None:
            return
        is_whole = options.filter is None and result.has_all_tests
        self._history.add(self._place, self._session.record.source, self._context.secrets.scrubbed(result), is_whole)
        if is_whole and result.status == "passed":
            self._history.add_duration(self._key(), result.work)
            use = self._core_use.after(CoreUse.of(result), had_all_cores=self.cores_to_reserve >= self.usable_cores)
            for name, figure in use._asdict().items():
                self._history.add_duration(self._key("cores", name), figure)

    def histories_of(self, tests: Sequence[str]) -> Mapping[str, str]:
        """Returns, in words, what earlier runs tell of these tests."""
        return self._history.describe_tests(self._place, tests) if tests else {}
