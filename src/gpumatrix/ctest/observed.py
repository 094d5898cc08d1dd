"""What CTest would have seen of one start of a test: its output, and how its ranks ended."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from posixpath import basename

from gpumatrix.ctest import expressions
from gpumatrix.ctest.commands import TestCommand
from gpumatrix.ctest.tests import CtestTest
from gpumatrix.results import Failure
from gpumatrix.supervisor.output.transcript import Passage
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.deaths import with_launcher_log, with_log
from gpumatrix.verdict.blame.names import signal_name

_FATAL_CALL = "*** MPI_ERRORS_ARE_FATAL"  # Open MPI aborts so, without the line of MPI_Abort
# All that `cmake -P` and `cmake -E` tell of a signal that has ended their program.
_SIGNAL_IN_CMAKES_WORDS = re.compile(
    r"Segmentation fault|Subprocess (aborted|killed|terminated)|Bus error|Illegal instruction|Floating-point exception"
)


@dataclass(frozen=True)
class ObservedRun:
    test: CtestTest
    command: TestCommand
    state: AttemptState
    passages: Sequence[Passage]  # in their order of arrival
    is_whole: bool = True  # they are all of its output
    passed_cases: Sequence[str] = ()

    @cached_property
    def output(self) -> str:
        return _as_ctest_reads("".join(passage.text for passage in self.passages))

    @property
    def statuses(self) -> dict[int, int]:
        return self.state.exit_statuses

    @property
    def bad_statuses(self) -> set[int]:
        """The ranks' statuses other than 0, or else the launcher's."""
        return (set(self.statuses.values()) - {0}) or {self.state.launcher_status or 0} - {0}

    @property
    def has_died(self) -> bool:
        """Whether a rank has died of a signal that CTest would have seen."""
        return any(status < 0 for status in self.statuses.values()) and not self.command.hides_signals

    def search(self, patterns: Sequence[str]) -> re.Match[str] | None:
        return expressions.search(patterns, self.output)

    def ranks_matching(self, patterns: Sequence[str]) -> list[int]:
        """Returns the ranks whose own output matches, or else those that have printed a part of the match."""
        if not (found := self.search(patterns)):
            return []
        ranks = range(len(self.state.ranks))
        if alone := [rank for rank in ranks if expressions.search(patterns, self._output_of(rank))]:
            return alone
        lines = {line for line in (found[0].splitlines()[:1] + found[0].splitlines()[-1:]) if line}
        return [rank for rank in ranks if any(line in self._output_of(rank) for line in lines)]

    def _output_of(self, rank: int) -> str:
        return _as_ctest_reads("".join(passage.text for passage in self.passages if passage.rank == rank))

    def bad_endings(self) -> Iterator[Failure]:
        """Yields every way in which the ranks have ended badly. An attempt's failures name only the first."""
        state = self.state
        for marked in state.seen["abort"] if self.bad_statuses else ():
            yield with_launcher_log(state, Failure("exit", state.launcher.abort_in_words(marked.line)))
        tails = "\n".join(log["tail"] for log in state.logs.values())
        # A launcher never learns the ranks' statuses from us. It ends with 1 where one has not finalized.
        has_aborted = state.launch.has_launcher and (state.launcher_status or 0) > 1
        if has_aborted or (self.bad_statuses and _FATAL_CALL in tails):
            yield with_launcher_log(state, Failure("exit", "MPI has aborted the job"))
        if state.stop_reason in ("stranded", "deadlock", "stuck"):
            yield Failure("hang", "some ranks never ended, after others had failed")
        for rank, own in self.statuses.items():
            status = state.framework.true_status(own)
            number = rank if state.launch.has_launcher else None
            if status and status < 0:
                yield Failure("crash", f"died of {signal_name(-status)}", number, exit_status=status)
            elif status:
                yield Failure("exit", f"exited with status {status}", number, exit_status=status)
        is_cmake = basename(self.command.words[0]) == "cmake"
        if is_cmake and self.bad_statuses and (found := _SIGNAL_IN_CMAKES_WORDS.search(tails)):
            yield with_log(state, Failure("crash", f"a program that CMake started has died: {found[0]}"), [0])


def _as_ctest_reads(text: str) -> str:
    text = text.replace("\r\n", "\n")
    return text if not text or text.endswith("\n") else f"{text}\n"
