"""Shows a run as it goes: live rows on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gpumatrix import progress
from gpumatrix.reports.terminal.summary import STYLES, StyledLine
from gpumatrix.reports.wording import brief_outcome, duration, printable
from gpumatrix.results import Failure, LaunchResult
from gpumatrix.verdict.blame.names import with_nodes

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

PLAIN_PROGRESS_SECONDS = 20


@dataclass
class _Row:
    """What the terminal shows of an activity that is going on."""

    started: float
    last_printed: float
    detail: str = ""

    @property
    def elapsed(self) -> str:
        return duration(time.monotonic() - self.started)


class Terminal:
    """Prints for a command, and shows each event of a run that it is called with."""

    def __init__(self) -> None:
        self._activities: dict[progress.ActivityStarted, _Row] = {}
        self._said: set[str] = set()
        self._failed: set[tuple[str, str | None]] = set()  # the launch and the test of each failure that was shown
        self._live: Live | None = None
        if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            from rich import console, live

            self._live = live.Live(
                console=console.Console(), get_renderable=self._rows, transient=True, refresh_per_second=8
            )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.hand_over()

    def __call__(self, event: progress.RunEvent) -> None:
        match event:
            case progress.Noted():
                self._show_note(event)
            case progress.ActivityStarted():
                self._start_activity(event)
            case progress.ActivityProgressed(activity, detail):
                self._show_progress(activity, detail)
            case progress.ActivityEnded(activity, result):
                self._end_activity(activity, result)
            case progress.FailureSeen(label, failure):
                self._show_failure(label, failure)
            case progress.LaunchEnded(session, launch):
                self._show_result(session, launch)
            case progress.ShellOpening():
                self._open_shell(event)
            case progress.PromptOpening():
                self._open_prompt(event)
            case progress.OutputSeen(label, rank, text):
                mark = f"{label} [{'launcher' if rank is None else rank}]"
                self.say("\n".join(f"{mark} {line}" for line in text.splitlines()))

    def hand_over(self) -> None:
        """Stops redrawing, so that something else can use the terminal."""
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        with suppress(OSError):  # a closed pipe or terminal must not keep us from cleaning up
            if self._live:
                self._live.console.print(
                    printable(text), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True
                )
            else:
                print(printable(text), flush=True)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def say_all(self, lines: Iterable[StyledLine]) -> None:
        for text, style in lines:
            self.say(text, style)

    def _show_note(self, note: progress.Noted) -> None:
        if note.once:
            self.say_once(note.text)
        else:
            self.say(note.text)

    def _start_activity(self, activity: progress.ActivityStarted) -> None:
        if activity.announce and not self._live:
            self.say(f"{activity.label}: started")
        now = time.monotonic()
        self._activities[activity] = _Row(started=now, last_printed=now)

    def _show_progress(self, activity: progress.ActivityStarted, detail: str) -> None:
        row = self._activities.get(activity)
        if not row:  # a step that was given up may still report
            return
        row.detail = printable(detail)
        if not self._live and time.monotonic() - row.last_printed > PLAIN_PROGRESS_SECONDS:
            row.last_printed = time.monotonic()
            self.say(f"{activity.label}: after {row.elapsed}: {row.detail[:160]}")

    def _end_activity(self, activity: progress.ActivityStarted, result: str | None) -> None:
        row = self._activities.pop(activity)
        if result:
            self.say(f"{activity.label}: {result} ({row.elapsed})")

    def _show_result(self, session: str, result: LaunchResult) -> None:
        label = f"{session}/{result.name}"
        if result.status == "failed" and result.failures:
            self._show_failure(label, result.failures[0])
        self.say(
            f"{label}: {result.status}: {brief_outcome(result)} ({duration(result.seconds)})", STYLES[result.status]
        )

    def _show_failure(self, label: str, failure: Failure) -> None:
        """Shows a test's first failure in a line. The whole explanation comes at the end of the run."""
        if (label, failure.test) not in self._failed:
            self._failed.add((label, failure.test))
            rank = failure.node if failure.rank is None else with_nodes(f"rank {failure.rank}", failure.node)
            who = ", ".join(filter(None, (failure.test, rank)))
            self.say(f"{label}: {f'{who}: ' if who else ''}{' '.join(failure.message.split())[:200]}", "red")

    def _open_shell(self, event: progress.ShellOpening) -> None:
        first = next(iter(event.commands))
        self.say(f"\nThe shell has the variables of launch {first}; --only chooses another.")
        for launch, command in event.commands.items():
            self.say(f"# {launch}", "dim")
            self.say(command)
        if event.problem:
            self.say(event.problem, "red")
        self.hand_over()

    def _open_prompt(self, event: progress.PromptOpening) -> None:
        test = f", for {event.test} alone" if event.test else ""
        waits = f"of {event.ranks} waits" if event.ranks else "will wait, once the program starts it,"
        self.say(f"\n{event.launch}: rank {event.rank} {waits} in the debugger{test}.", "bold")
        self.say(
            "Set breakpoints, then `continue`. No timeout runs. `quit` ends every rank; to start over, quit first."
        )
        self.hand_over()

    def _rows(self) -> "RenderableType":
        from rich.table import Table
        from rich.text import Text

        rows = Table.grid(padding=(0, 1))
        frame = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"[int(time.monotonic() * 8) % 10]
        for activity, row in list(self._activities.items()):
            parts = [(f"{frame} ", "cyan"), (activity.label, "bold"), f"  {row.elapsed}  ", (row.detail, "dim")]
            rows.add_row(Text.assemble(*parts, no_wrap=True, overflow="ellipsis"))  # type: ignore[arg-type]
        return rows


def short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
