"""Turns options back into the command that runs a launch again."""

import shlex
from typing import Any

from gpumatrix.plan.options import OPTIONS, Options, Rerun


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
