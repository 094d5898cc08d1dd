"""Turns options back into arguments, for the commands that gpumatrix gives people and workflows to run."""

import shlex
from collections.abc import Iterable
from typing import Any

from gpumatrix.manifest.tables import AXES
from gpumatrix.matrix import Selection
from gpumatrix.plan.options import OPTIONS, Options, Rerun
from gpumatrix.projects import ProjectChoice

Given = tuple[str, object]  # an option and its value; None leaves it out


def project_arguments(choice: ProjectChoice) -> tuple[str, ...]:
    return (*_apart([("-C", choice.folder)]), *_apart(_long_options(choice)), *choice.options.arguments())


def selection_arguments(choice: ProjectChoice, selection: Selection) -> list[str]:
    """Returns the words that make `gpumatrix run` choose these launches."""
    narrowing: list[Given] = []
    for axis, values in selection.narrowed_axes.items():
        narrowing += [(f"--{axis}", value) if axis in AXES else ("--axis", f"{axis}={value}") for value in values]
    narrowing += [("--tag", tag) for tag in selection.tags]
    narrowing += [("--only", pattern) for pattern in selection.only]
    narrowing.append(("--filter", selection.filter))
    project = [*_apart([("-C", choice.folder)]), *_joined(_long_options(choice)), *choice.options.arguments()]
    return [*selection.patterns, *project, *_joined(narrowing)]


def rerun_command(session: str, launch: str, options: Options) -> list[str]:
    """Returns the command that runs one launch as it ran now. The caller takes the secrets out of `options.env`."""
    start = ["nox", "-s", session, "--"] if options.by_nox else ["gpumatrix", "run", session]
    words = [*start, *options.project_arguments, "--only", launch, "--seed", str(options.seed)]
    defaults = Options()
    for style in Rerun:
        for name, spec in OPTIONS.items():
            if spec.rerun is style and getattr(options, name) != getattr(defaults, name):
                words += _rerun_words(spec.flags[-1], style, getattr(options, name))
    return words


def _rerun_words(flag: str, style: Rerun, value: Any) -> list[str]:
    if style is Rerun.VALUE:
        return [flag, str(value)]
    if style is Rerun.SWITCH:
        return [flag]
    if style is Rerun.PAIRS:
        return [f"{flag}={name}={text}" for name, text in value.items()]
    if isinstance(value, tuple):
        return [f"{flag}={shlex.join(value)}"]
    return [f"{flag}={value}"] if value else []


def _long_options(choice: ProjectChoice) -> list[Given]:
    waivers = [("--waivers", path) for path in choice.waivers]
    return [("--source", choice.source), ("--models", choice.models), ("--image", choice.image or None), *waivers]


def _apart(options: Iterable[Given]) -> list[str]:
    return [word for name, value in options if value is not None for word in (name, str(value))]


def _joined(options: Iterable[Given]) -> list[str]:
    """Writes each option as one word, so that its value may start with a dash."""
    return [f"{name}={value}" for name, value in options if value is not None]
