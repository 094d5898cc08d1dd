"""Finds the server that has a plan's modules, and has it grown where there is none.

The servers of one kind of Python form a tree, in a folder of their own. Each is a fork of its parent that has
imported a little more, so plans that start alike share that start.
"""

from __future__ import annotations

import fcntl
import os
import sys

from . import variables, wire
from .commands import Afresh, Command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

ROOT = "root"
MOST_DOUBTS = 2  # in a row, after which a plan is cut short, or not tried again
MOST_TRIES = 40  # that add no server
_SITE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "plugin", "site")


def site_module(name: str) -> Any:
    if name not in sys.modules:
        sys.path.append(_SITE)
    return __import__(name)


class Plan:
    """What a kind of process imports. plans.py writes its file."""

    def __init__(self, settings: dict[str, Any], kind: str) -> None:
        if settings["why_not"]:
            raise Afresh(settings["why_not"])
        self.kind, self.path = kind, f"{settings['plans']}/{kind}"
        if not (stored := wire.load(self.path)):
            raise Afresh("no earlier run has shown what it imports")
        if stored["edited"]:
            raise Afresh(f"what {stored['edited']} does between its imports has changed")
        if stored["doubts"] >= MOST_DOUBTS:
            raise Afresh(stored["doubt"])
        self.steps: list[Any] = stored["steps"]
        self._why_cut = [stored["doubt"]] if stored["end"] else []
        if stored["end"]:
            self.steps = self.steps[: self.steps.index(stored["end"])]
        self.modules = [each for each in self.steps if isinstance(each, str)]
        self.changes = [each for each in self.steps if not isinstance(each, str)]

    @property
    def unfit(self) -> dict[str, str]:
        """The modules that no server may have, each with the reason."""
        return wire.load(f"{self.path}-unfit") or {}

    @property
    def why_incomplete(self) -> list[str]:
        return [*self._why_cut, *dict.fromkeys(self.unfit.values())]

    def add_unfit(self, more: dict[str, str]) -> None:
        wire.save(f"{self.path}-unfit", {**self.unfit, **more})

    def still_needs(self, server: dict[str, Any]) -> list[str]:
        unfit = self.unfit
        within = tuple(f"{name}." for name in unfit)
        left = (name for name in self.modules if name not in server["modules"])
        return [name for name in left if name not in unfit and not name.startswith(within)]


def plan_for(settings: dict[str, Any], kind: str) -> Plan:
    """The long plan holds only for a job that starts with the same test."""
    try:
        return Plan(settings, kind + wire.LONG if settings["has_long_plans"] else kind)
    except Afresh:
        return Plan(settings, kind)


class Tree:
    def __init__(self, settings: dict[str, Any], command: Command, env: dict[str, str]) -> None:
        self._settings, self._command, self._env = settings, command, env
        start = repr((command.python, command.flags, os.getcwd(), variables.at_start(env)))
        self._folder = f"{settings['servers']}/{site_module('gpumatrix_process').short_name(start)}"
        self._known: dict[str, dict[str, Any]] = {}

    def server_for(self, plan: Plan) -> str:
        """Returns the address of a server that has all of the plan that it may have."""
        os.makedirs(self._folder, exist_ok=True)
        tries = 0
        while tries < MOST_TRIES:
            name, server = self._best(plan)
            if server and not plan.still_needs(server):
                if not server["is_worthwhile"]:
                    raise Afresh(next(iter(plan.why_incomplete), "its imports take little time"))
                return f"{self._folder}/{name}.socket"
            with self._locked(name):  # whoever had the lock may have done just this
                if self._best(plan)[0] == name:
                    tries += not (self._grow(name, server, plan) if server else self._start_root())
        raise Afresh("too few of its modules can be loaded beforehand")

    def _locked(self, name: str) -> BinaryIO:
        file = open(f"{self._folder}/{name}.lock", "wb")  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def _best(self, plan: Plan) -> tuple[str, dict[str, Any] | None]:
        names = [file[: -len(".server")] for file in os.listdir(self._folder) if file.endswith(".server")]
        for name in names:
            if name not in self._known and (server := wire.load(f"{self._folder}/{name}.server")):
                self._known[name] = server
        root = self._known.get(ROOT) if ROOT in names else None
        if root and root["refusal"]:
            raise Afresh(root["refusal"])
        wanted = set(plan.modules)
        fitting = [name for name in names if name in self._known and self._fits(self._known[name], wanted, plan)]
        best = max(fitting, key=lambda name: len(self._known[name]["modules"]), default="none")
        return best, self._known.get(best)

    def _fits(self, server: dict[str, Any], wanted: set[str], plan: Plan) -> bool:
        """A first look. hiding.py checks each module against the variables at the moment of its import."""
        if not server["steps"] <= wanted:
            return False
        for name, value in server["reads"]:
            own, written = self._env.get(name), server["writes"].get(name, ...)
            is_as_written = written == value or (
                name in server["defaults"] and written == variables.portable(own, self._env)
            )
            if own != value and (name, value) not in plan.changes and not is_as_written:
                return False
        changed = {name for name, *_ in plan.changes} | server["writes"].keys()
        return all(variables.differing(sweep, self._env, start) <= changed for start, sweep in server["sweeps"])

    def _start_root(self) -> bool:
        request = {"argv": [self._command.python, *self._command.flags], "env": self._env, "cwd": os.getcwd()}
        self._ask(f"{self._settings['servers']}/agent", {**request, "folder": self._folder})
        self._known.pop(ROOT, None)
        return False

    def _grow(self, name: str, server: dict[str, Any], plan: Plan) -> bool:
        if not (needed := plan.still_needs(server)):
            return True
        request = {"what": "grow", "steps": plan.steps, "needed": needed, "unfit": plan.unfit, "env": self._env}
        unfit = self._ask(f"{self._folder}/{name}.socket", {**request, "own": self._settings["own"]})
        if unfit:
            plan.add_unfit(unfit)
        return not unfit

    def _ask(self, address: str, request: dict[str, Any]) -> Any:
        connection = wire.connect(address)
        try:
            wire.send(connection, request)
            return wire.receive(connection)[0]
        finally:
            connection.close()
