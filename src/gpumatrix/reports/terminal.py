"""Shows a run as it goes: live rows on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gpumatrix.reports.summary import STYLES, Line
from gpumatrix.reports.wording import brief_outcome, duration, printable
from gpumatrix.results import Failure, LaunchResult, progress
from gpumatrix.verdict.blame.names import with_nodes

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

PLAIN_PROGRESS_SECONDS = 20


class Activity:
    """Something that takes a while."""

    def __init__(self, terminal: "Terminal", label: str) -> None:
        self.label, self.detail = label, ""
        self._terminal = terminal
        self._started = self._last_said = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def show(self, detail: str) -> None:
        self.detail = printable(detail)
        if not self._terminal.is_live and time.monotonic() - self._last_said > PLAIN_PROGRESS_SECONDS:
            self._last_said = time.monotonic()
            self._terminal.say(f"{self.label}: after {duration(self.seconds)}: {self.detail[:160]}")

    def finish(self, result: str) -> None:
        self._terminal.say(f"{self.label}: {result} ({duration(self.seconds)})")


class Terminal:
    """It is also the listener for a run's events."""

    def __init__(self) -> None:
        self._activities: dict[progress.ActivityStarted, Activity] = {}
        self._said: set[str] = set()
        self._failed: set[tuple[str, str | None]] = set()  # launches and tests
        self._live: Live | None = None
        if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            from rich import console, live

            self._live = live.Live(
                console=console.Console(), get_renderable=self._rows, transient=True, refresh_per_second=8
            )

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.hand_over()

    def __call__(self, event: progress.RunEvent) -> None:
        match event:
            case progress.Noted(text, once=True):
                self.say_once(text)
            case progress.Noted(text):
                self.say(text)
            case progress.ActivityStarted() | progress.ActivityProgressed() | progress.ActivityEnded():
                self._follow_activity(event)
            case progress.FailureSeen(label, failure):
                self._show_failure(label, failure)
            case progress.LaunchEnded(session, launch):
                self.launch_ended(session, launch)
            case progress.ShellOpening():
                self._open_shell(event)
            case progress.PromptOpening():
                self._open_prompt(event)
            case progress.OutputSeen(label, rank, text):
                mark = f"{label} [{'launcher' if rank is None else rank}]"
                self.say("\n".join(f"{mark} {line}" for line in text.splitlines()))

    def _follow_activity(self, event: progress.RunEvent) -> None:
        match event:
            case progress.ActivityStarted():
                self._start_activity(event)
            # A step that was given up may still report.
            case progress.ActivityProgressed(started, detail) if started in self._activities:
                self._activities[started].show(detail)
            case progress.ActivityEnded(started, result):
                activity = self._activities.pop(started)
                if result:
                    activity.finish(result)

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

    def say_all(self, lines: Iterable[Line]) -> None:
        for text, style in lines:
            self.say(text, style)

    @contextmanager
    def activity(self, label: str, announce: bool = True) -> Iterator[Activity]:
        started = progress.ActivityStarted(label, announce)
        try:
            yield self._start_activity(started)
        finally:
            del self._activities[started]

    def _start_activity(self, started: progress.ActivityStarted) -> Activity:
        if started.announce and not self._live:
            self.say(f"{started.label}: started")
        self._activities[started] = Activity(self, started.label)
        return self._activities[started]

    def launch_ended(self, session: str, result: LaunchResult) -> None:
        label = f"{session}/{result.name}"
        if result.status == "failed" and result.failures:
            self._show_failure(label, result.failures[0])
        self.say(
            f"{label}: {result.status}: {brief_outcome(result)} ({duration(result.seconds)})", STYLES[result.status]
        )

    def _show_failure(self, label: str, failure: Failure) -> None:
        """In a line, and once. The whole explanation comes at the end of the run."""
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
        self.say(f"\n{event.launch}: rank {event.rank} of {event.ranks} waits in the debugger{test}.", "bold")
        self.say(
            "Set breakpoints, then `continue`. No timeout runs. `quit` ends every rank; to start over, quit first."
        )
        self.hand_over()

    def _rows(self) -> "RenderableType":
        from rich.table import Table
        from rich.text import Text

        rows = Table.grid(padding=(0, 1))
        frame = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"[int(time.monotonic() * 8) % 10]
        for each in list(self._activities.values()):
            parts = [(f"{frame} ", "cyan"), (each.label, "bold"), f"  {duration(each.seconds)}  ", (each.detail, "dim")]
            rows.add_row(Text.assemble(*parts, no_wrap=True, overflow="ellipsis"))  # type: ignore[arg-type]
        return rows


def short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
