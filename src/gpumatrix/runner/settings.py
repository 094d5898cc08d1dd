"""Puts the options of a run into its record, and takes them out again for `repro`."""

from typing import Any

from gpumatrix.manifest.schema import AUTO
from gpumatrix.matrix.project import Project
from gpumatrix.plan.options import OPTIONS, Options
from gpumatrix.results import Settings
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.workspace.variables import passed_variables

_RECORD_KEYS = {name: spec.record_key for name, spec in OPTIONS.items() if spec.record_key}


def recorded_settings(project: Project, options: Options, secrets: Secrets) -> Settings:
    values = {key: _as_recorded(options, name) for name, key in _RECORD_KEYS.items()}
    values["env"] = secrets.hide_env(options.env)
    if options.test_timeout == AUTO:  # earlier releases read only a number there
        values |= {"test_timeout": None, "auto_timeout": True}
    return Settings(
        **values,
        passed_env=secrets.hide_env(passed_variables(project.manifest, options.passed_env)),
        image=options.image,
        models=str(project.models) if project.models else None,
        checkout=project.recorded_options or None,
        package=project.package,
    )


def _as_recorded(options: Options, name: str) -> Any:
    value = getattr(options, name)
    if isinstance(value, bool) and value == getattr(Options, name):
        return None  # a switch is recorded only where it was given
    return list(value) if isinstance(value, tuple) else value


def recorded_options(settings: Settings) -> Options:
    """Returns the table's options as a record has them. Its secrets stay hidden, and nothing is checked here."""
    values = {name: getattr(settings, key) for name, key in _RECORD_KEYS.items()}
    values["seed"] = settings.seed or None
    if settings.auto_timeout:
        values["test_timeout"] = AUTO
    return Options.from_values(values)
