"""Turns options back into arguments, for the commands that gpumatrix gives people and workflows to run."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from gpumatrix.manifest.tables import AXES
from gpumatrix.matrix import Selection
from gpumatrix.matrix.checkout_options import CheckoutOptions
from gpumatrix.plan.options import Options

Given = tuple[str, object]  # an option and its value; None leaves it out


class ProjectChoice(NamedTuple):
    """The options that choose the project, as `load_project` takes them."""

    folder: Path | None = None
    source: Path | None = None
    models: Path | None = None
    image: str | None = None
    waivers: Sequence[Path] = ()
    options: CheckoutOptions = CheckoutOptions()


def project_arguments(choice: ProjectChoice) -> tuple[str, ...]:
    return (*_apart([("-C", choice.folder)]), *_apart(_long_options(choice)), *choice.options.arguments())


def selection_arguments(choice: ProjectChoice, selection: Selection) -> list[str]:
    """What makes `gpumatrix run` choose these launches."""
    narrowing: list[Given] = []
    for axis, values in selection.narrowed_axes.items():
        narrowing += [(f"--{axis}", value) if axis in AXES else ("--axis", f"{axis}={value}") for value in values]
    narrowing += [("--tag", tag) for tag in selection.tags]
    narrowing += [("--only", pattern) for pattern in selection.only]
    narrowing.append(("--filter", selection.filter))
    project = [*_apart([("-C", choice.folder)]), *_joined(_long_options(choice)), *choice.options.arguments()]
    return [*selection.patterns, *project, *_joined(narrowing)]


def rerun_command(session: str, launch: str, options: Options) -> list[str]:
    """Runs that one launch as it ran now. The caller takes the secrets out of `options.env`."""
    start = ["nox", "-s", session, "--"] if options.by_nox else ["gpumatrix", "run", session]
    settings: list[Given] = [("--only", launch), ("--seed", options.seed)]
    defaults = Options()
    for name in ("runtime", "device", "toolchain", "timeout_scale", "test_timeout", "sanitize", "retries", "cluster"):
        if getattr(options, name) != getattr(defaults, name):
            settings.append((f"--{name.replace('_', '-')}", getattr(options, name)))
    texts: list[Given] = [("--filter", options.filter or None)]
    texts.append(("--wrapper", None if options.wrapper is None else shlex.join(options.wrapper)))
    texts.append(("--slurm-args", shlex.join(options.slurm_args) or None))
    texts += [("--env", f"{name}={value}") for name, value in options.env.items()]
    switches = {
        "--no-resume": not options.resume,
        "--no-diagnose": not options.diagnose,
        "--fail-flaky": options.fail_flaky,
        "--any-gpu": options.any_gpu,
        "--one-host": options.one_host,
    }
    flags = [flag for flag, is_given in switches.items() if is_given]
    return [*start, *options.project_arguments, *_apart(settings), *flags, *_joined(texts)]


def _long_options(choice: ProjectChoice) -> list[Given]:
    waivers = [("--waivers", path) for path in choice.waivers]
    return [("--source", choice.source), ("--models", choice.models), ("--image", choice.image or None), *waivers]


def _apart(options: Iterable[Given]) -> list[str]:
    return [word for name, value in options if value is not None for word in (name, str(value))]


def _joined(options: Iterable[Given]) -> list[str]:
    """For values that may start with a dash."""
    return [f"{name}={value}" for name, value in options if value is not None]
