"""Keeps the import paths and calls of earlier releases working.

Every process that imports gpumatrix loads this, the supervisor too, so it must run on Python 3.8 and stay light.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

_COMMANDS = ("choosing", "clean", "doctor", "init", "listing", "matrix", "report", "repro", "run", "schema", "shell")

# A module's old name, and the modules that now hold its names.
MOVED = {
    "arguments": ["cli.arguments"],
    "bootstrap": ["cli.bootstrap"],
    "commands": ["cli.commands"],
    **{f"commands.{name}": [f"cli.commands.{name}"] for name in _COMMANDS},
    "globs": ["frameworks.globs", "frameworks.gtest_filter"],
    "gpus": ["machine.gpus", "machine.health"],
    "host": ["machine.host"],
    "locks": ["store.locks", "machine.locks"],
    "options": ["plan.options"],
    "paths": ["store.paths"],
    "placeholders": ["manifest.placeholders"],
    "project": ["projects"],
    "provenance": ["results.provenance"],
    "reports.collect": ["results.collect"],
    "scheduler": ["machine.scheduler"],
    "schema": ["manifest.schema"],
    "sources": ["store.sources", "store.mirror", "store.git"],
    "supervisor.mpi": ["supervisor.launchers.openmpi_settings"],
    "tables": ["manifest.tables"],
    "variables": ["environment.variables", "execution.variables", "results.secrets"],
}
# The names that have left a module which is still there.
_WATCHED = {"WATCHED": "supervisor.launchers.openmpi:WATCHED", "WATCHED_IN_COMMANDS": "frameworks.command:SUMMARIES"}
MOVED_NAMES = {
    "cli.commands.clean": {"Entry": "runtime.base:Stored"},
    "cli.commands.run": {"options_from": "cli.commands.choosing:options_from"},
    "execution.context": {"transport_variables": "execution.variables:transport_variables"},
    "execution.launches": {"HEADROOM": "execution.claims:HEADROOM", "OVERLOAD": "execution.claims:OVERLOAD"},
    "reports.layout": {name: f"reports.timeline:{name}" for name in ("Bar", "Timeline", "timeline")},
    "verdict": _WATCHED,
    "verdict.history": {**_WATCHED, "Ending": "verdict.rank:Ending"},
}


class MovedModules:
    """An import hook. Python asks it last, so only about modules that have no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "gpumatrix" or rest not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=rest == "commands")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = [import_module(f"gpumatrix.{home}") for home in MOVED[module.__name__.partition(".")[2]]]
        if hasattr(module, "__path__"):
            return  # a package stays apart, or its modules would be loaded a second time under their old names
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]
            return
        for home in homes:
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})


def moved_module(name: str) -> ModuleType:
    """The package's `__getattr__`: a program may have reached a module as `gpumatrix.paths` without importing it."""
    if name not in MOVED:
        raise AttributeError(f"module 'gpumatrix' has no attribute {name!r}")
    return import_module(f"gpumatrix.{name}")


def moved_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module of MOVED_NAMES."""
    homes = MOVED_NAMES[module.partition(".")[2]]

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, new_name = homes[name].partition(":")
        return getattr(import_module(f"gpumatrix.{home}"), new_name)

    return find


def once_took(name: str, position: int) -> Callable[[Function], Function]:
    """Accepts, and drops, a text argument that a function has stopped taking.

    `position` is where it stood, counted from 0 and with `self`. No other text may stand there now.
    """
    from functools import wraps

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            keywords.pop(name, None)
            if len(arguments) > position and isinstance(arguments[position], str):
                arguments = arguments[:position] + arguments[position + 1 :]
            return function(*arguments, **keywords)

        return call  # type: ignore[return-value]

    return decorate
