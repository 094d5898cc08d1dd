"""Runs one recorded session again, and shows how this machine differs from the recorded one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpumatrix import __version__
from gpumatrix.errors import Unavailable
from gpumatrix.interactive.debug import Debugged, open_debugger, to_debug
from gpumatrix.interactive.ready_session import Interaction, with_ready_session
from gpumatrix.interactive.shell import open_shell
from gpumatrix.machine.host import Host, inspect_host
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import Project
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan, describe, place
from gpumatrix.plan.tailoring import with_options
from gpumatrix.reports.terminal import Terminal, short_path
from gpumatrix.reports.terminal.errors import interactive_exit_code, print_errors
from gpumatrix.reports.terminal.summary import StyledLine, summarise
from gpumatrix.results import Record
from gpumatrix.runner.group import BuildGroup
from gpumatrix.runner.run import MatrixRun
from gpumatrix.runner.session import SessionRun
from gpumatrix.supervisor import launchers
from gpumatrix.supervisor.probes.environment_probe import UNKNOWN

MOST_PACKAGES = 30
_OF_HOST = ("gpus", "driver")
_TOOLCHAINS = {"pinned": "the pinned toolchain", "path": "the tools on PATH"}


@dataclass
class Repeater:
    recorded: Record
    project: Project
    session: Session
    options: Options
    _compared: bool = False
    _explained: bool = False

    def check_host(self, terminal: Terminal) -> None:
        """Shows how the GPUs differ, and refuses if no launch can run on them."""
        if self.options.cluster:  # the run will tell, once it has its nodes
            return
        host, session = inspect_host(), with_options(self.session, Options(one_host=True))
        plan = place(self.project.manifest, session, host, self.options.device, self.options.any_gpu)
        terminal.say_all(_host_differences(self.recorded, host, plan))
        if plan.left_out and not plan.launches and not self.options.build_only:
            name, obstacle = next(iter(plan.obstacles.items()))
            raise Unavailable(
                f"{self.session.name}/{name} does not fit this host: {obstacle}; {self._offers(host, plan)}"
            )

    def _offers(self, host: Host, plan: Plan) -> str:
        offers = []
        if plan.device == "gpu" and not plan.gpus:
            offers += [f"--sm {sm} to build it for this GPU" for sm in sorted({gpu.sm for gpu in host.inventory.gpus})]
        if place(self.project.manifest, plan.session, host, "cpu").launches:
            offers.append("--device cpu to run it without a GPU")
        if any(launch.nodes for launch in self.recorded.launches):
            offers.append("--cluster slurm on a login node")
        if offers:
            return f"use {', or '.join(offers)}"
        return "use a host like the recorded one (--sm suits another GPU; --device cpu cannot run this launch)"

    def repeat(self, times: int, out: Path) -> Iterator[Record]:
        """Runs the session that many times. Only the first run builds, and an error or a signal ends the series."""
        for number in range(1, times + 1):
            with Terminal() as terminal:
                if times > 1:
                    terminal.say(f"\nattempt {number} of {times}", "bold")
                record = self._attempt(out / f"attempt-{number}" if times > 1 else out, terminal, times == 1)
            if record.error:
                print_errors([record])
            yield record
            if record.error or record.exit_code > 128:
                return

    def _attempt(self, out: Path, terminal: Terminal, alone: bool) -> Record:
        async def when_ready(group: BuildGroup, session: SessionRun) -> None:
            self._compare_once(session.record, terminal)
            await group.run_session(session)

        run = MatrixRun(
            self.project, [self._started_as_recorded()], replace(self.options, out=out), terminal, when_ready
        )
        (record,) = run.execute()
        self._compare_once(record, terminal)  # a failed build has kept `when_ready` from being called
        first_failure = record.verdict == "failed" and not self._explained
        if (alone or first_failure) and any(launch.started for launch in record.launches):
            self._explained = True
            terminal.say_all(summarise([record], {record.session: short_path(run.sessions[0].folder)}))
        return record

    def _started_as_recorded(self) -> Session:
        """Turns warm start off for the launches that began afresh."""
        fresh = {each.name for each in self.recorded.launches if each.attempts and not each.attempts[0].warm}
        launches = (replace(each, warm=False) if each.name in fresh else each for each in self.session.launches)
        return replace(self.session, launches=tuple(launches))

    def shell(self) -> int:
        return self._interact(self.session, self.options, open_shell)

    def debug(self, debugged: Debugged) -> int:
        options = replace(self.options, sanitize=None)
        return self._interact(to_debug(self.session, debugged), options, partial(open_debugger, debugged=debugged))

    def _interact(self, session: Session, options: Options, interaction: Interaction) -> int:
        async def compare_first(group: BuildGroup, run: SessionRun) -> int | None:
            self._compare_once(run.record, terminal)
            return await interaction(group, run)

        with Terminal() as terminal:
            ending = with_ready_session(self.project, session, options, terminal, compare_first)
        return interactive_exit_code(ending)

    def _compare_once(self, now: Record, terminal: Terminal) -> None:
        if not self._compared:
            self._compared = True
            terminal.say_all(_environment_differences(self.recorded, now))


def _host_differences(recorded: Record, host: Host, plan: Plan) -> Iterator[StyledLine]:
    """Yields the differences that are known before anything is built."""
    gpus = plan.gpus or (host.inventory.gpus if recorded.device == "gpu" else ())
    there = {name: recorded.machine[name] for name in _OF_HOST if name in recorded.machine}
    there |= {"device": recorded.device, "sm": recorded.sm or "none", "gpumatrix": recorded.version}
    here = {"gpus": describe(gpus) or "none", "driver": host.inventory.driver or "none", "device": plan.device}
    here |= {"sm": plan.session.sm or "none", "gpumatrix": __version__}
    yield from _table("GPUs and driver", _changes(there, {name: here[name] for name in there}))


def _environment_differences(recorded: Record, now: Record) -> Iterator[StyledLine]:
    if "environment" not in recorded.machine or "environment" not in now.machine:
        return  # one of the two runs ended before it had an environment
    packages = _changes(recorded.packages, now.packages, "package ")
    if recorded.versions and now.versions and recorded.versions.conda and now.versions.conda:
        there, here = (dict(pin.split("=", 1) for pin in each.conda) for each in (recorded.versions, now.versions))
        packages += _changes(there, here, "conda package ")
    more = [f"and {len(packages) - MOST_PACKAGES} more packages"] if len(packages) > MOST_PACKAGES else []
    changes = _changes(_environment(recorded), _environment(now)) + packages[:MOST_PACKAGES] + more
    yield from _table("image, tools, packages and limits", changes)


def _environment(record: Record) -> dict[str, str]:
    facts = {"runtime": record.runtime} | {name: each for name, each in record.machine.items() if name not in _OF_HOST}
    if facts.get("mpi", UNKNOWN) != UNKNOWN:
        facts.setdefault("launcher", launchers.DEFAULT.title)  # an older record has no other
    # Its description also says why it was chosen, which is no difference.
    facts["environment"] = "an image" if "image" in facts else _TOOLCHAINS.get(record.toolchain or "", "unknown")
    return facts


def _changes(there: Mapping[str, str], here: Mapping[str, str], prefix: str = "") -> list[str]:
    return [
        f"{prefix}{name:.60}: {there.get(name, 'none'):.200} there, {here.get(name, 'none')} here".replace("\n", " ")
        for name in {**there, **here}
        if there.get(name) != here.get(name)
    ]


def _table(what: str, changes: list[str]) -> Iterator[StyledLine]:
    yield f"{what}: {'this machine differs from the record' if changes else 'as recorded'}", "bold" if changes else ""
    yield from ((f"  {change}", "yellow") for change in changes)
