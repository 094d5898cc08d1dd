"""Shows what a record brings that the repository does not vouch for, and uses it only if the user agrees."""

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.projects import CheckoutOptions
from gpumatrix.reports.terminal import Terminal
from gpumatrix.results import Record
from gpumatrix.runtime import DEFAULT_ENGINE, ENGINES
from gpumatrix.supervisor.scrubber import HIDDEN


class Consent:
    def __init__(self, given: bool, terminal: Terminal) -> None:
        self._given, self._terminal = given, terminal
        self._accepted: list[list[str]] = [[]]  # the sessions of one run bring the same things

    def require(self, lines: list[str]) -> None:
        if lines in self._accepted:
            return
        self._terminal.say("The record brings the following, which can run any code as you:", "bold yellow")
        for line in lines:
            self._terminal.say(f"  {line}")
        if not (self._given or _agrees()):
            raise UsageError("nothing was run, as that needs your consent; if you trust what is shown, add --yes")
        self._accepted.append(lines)


def _agrees() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    try:
        return input("Use it? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def without_hidden(env: dict[str, str]) -> dict[str, str]:
    """Drops the variables whose value was kept out of the record."""
    return {name: value for name, value in env.items() if HIDDEN not in value}


def recorded_models(record: Record) -> Path | None:
    models = record.settings.models
    return Path(models) if models and os.path.isabs(models) and os.path.isdir(models) else None


def needing_consent(record: Record, arguments: Namespace) -> Iterator[str]:
    """Yields what the record brings that needs consent, unless the user has replaced it or set the same value."""
    settings = record.settings
    stays_on_host = record.runtime == "host" and not (arguments.runtime or arguments.image or arguments.cluster)
    if stays_on_host and _docker_answers():
        yield "the host runtime, so it runs outside any container; --runtime docker runs it in one"
    if settings.image and not arguments.image:
        yield f"the image {settings.image}"
    if settings.wrapper and arguments.wrapper is None:
        yield f"the wrapper {shlex.join(settings.wrapper)}".replace("\n", "\\n")
    if recorded_models(record) and not arguments.models:
        yield f"the models folder {settings.models!r}"
    yield from CheckoutOptions.from_arguments(arguments).needing_consent(settings.checkout or {})
    passed = [(name, text) for name, text in without_hidden(settings.passed_env).items() if os.getenv(name) != text]
    given = [(name, text) for name, text in without_hidden(settings.env).items() if name not in dict(arguments.env)]
    for name, value in passed + given:
        yield f"the variable {name}={value}".replace("\n", "\\n")
    if record.source.diff and not arguments.here and record.source.kind != "bundled":
        yield from _diff_lines(record.source.diff)


def _docker_answers() -> bool:
    with suppress(Unavailable):
        ENGINES[DEFAULT_ENGINE]()
        return True
    return False


def _diff_lines(diff: str) -> Iterator[str]:
    unreadable = ", some in binary form that cannot be read here" if "GIT binary patch" in diff else ""
    yield f"uncommitted changes{unreadable}:"
    for line in diff.removesuffix("\n").split("\n"):
        yield f"| {line}"
