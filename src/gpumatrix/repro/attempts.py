"""Runs one recorded session again, once or many times."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpumatrix.errors import Unavailable
from gpumatrix.interactive.debug import Debugged, open_debugger, to_debug
from gpumatrix.interactive.ready_session import Stay, visit
from gpumatrix.interactive.shell import open_shell
from gpumatrix.machine.host import Host, inspect_host
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import Project
from gpumatrix.plan import Plan, place
from gpumatrix.plan.options import Options
from gpumatrix.plan.tailoring import with_options
from gpumatrix.reports.errors import print_errors, status_of_visit
from gpumatrix.reports.summary import summarise
from gpumatrix.reports.terminal import Terminal, short_path
from gpumatrix.repro import differences
from gpumatrix.results import Record
from gpumatrix.runner.group import Group
from gpumatrix.runner.run import Run
from gpumatrix.runner.session import SessionRun


@dataclass
class Attempts:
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
        terminal.say_all(differences.of_host(self.recorded, host, plan))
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
        """Only the first attempt finds anything to build. An error or a signal ends the series."""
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
        async def when_ready(group: Group, session: SessionRun) -> None:
            self._compare_once(session.record, terminal)
            await group.run_session(session)

        run = Run(self.project, [self.session], replace(self.options, out=out), terminal, when_ready)
        (record,) = run.execute()
        self._compare_once(record, terminal)  # a failed build has kept `when_ready` from being called
        first_failure = record.verdict == "failed" and not self._explained
        if (alone or first_failure) and any(launch.started for launch in record.launches):
            self._explained = True
            terminal.say_all(summarise([record], {record.session: short_path(run.sessions[0].folder)}))
        return record

    def shell(self) -> int:
        return self._visit(self.session, self.options, open_shell)

    def debug(self, debugged: Debugged) -> int:
        debugged = replace(debugged, is_recorded=True)
        options = replace(self.options, sanitize=None)
        return self._visit(to_debug(self.session, debugged), options, partial(open_debugger, debugged=debugged))

    def _visit(self, session: Session, options: Options, stay: Stay) -> int:
        async def compare_and_stay(group: Group, run: SessionRun) -> int | None:
            self._compare_once(run.record, terminal)
            return await stay(group, run)

        with Terminal() as terminal:
            ending = visit(self.project, session, options, terminal, compare_and_stay)
        return status_of_visit(ending)

    def _compare_once(self, now: Record, terminal: Terminal) -> None:
        if not self._compared:
            self._compared = True
            terminal.say_all(differences.of_environment(self.recorded, now))
