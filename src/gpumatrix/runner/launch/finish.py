"""Adds to a launch's result what its events do not know."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpumatrix.plan.command_line import rerun_command
from gpumatrix.results import AttemptResult, Failure, Finding, LaunchResult, StackGroup
from gpumatrix.runtime.base import NO_NETWORK, OWN_NETWORK
from gpumatrix.supervisor.protocol import Job, nodes_of, seats_of
from gpumatrix.supervisor.sanitizers import FOR_GPU_FAULTS
from gpumatrix.verdict.blame.names import name_nodes
from gpumatrix.verdict.blame.remedies import NETWORK_REMEDY, lacks_network
from gpumatrix.verdict.blame.tool_findings import is_bare_gpu_fault
from gpumatrix.workspace.folders import Workspace
from gpumatrix.workspace.jobs import as_typed


@dataclass(frozen=True)
class Circumstances:
    """Of one launch. They change no verdict."""

    workspace: Workspace
    session: str
    job: Job
    started: float  # Unix time
    devices: list[str]
    notes: Sequence[str]
    seed: int | None = None  # None: the run's

    def describe(self, result: LaunchResult, attempts: Sequence[AttemptResult] = ()) -> LaunchResult:
        context = self.workspace.context
        env, seed = context.secrets.hide_env(context.options.env), self.seed or context.options.seed
        options = replace(context.options, env=env, seed=seed)
        checked = shlex.join(rerun_command(self.session, result.name, replace(options, sanitize=FOR_GPU_FAULTS)))
        folder = result.name  # under the session's
        nodes_by_attempt = {number: attempt.nodes for number, attempt in enumerate(attempts, 1)}
        nodes = nodes_by_attempt.get(1) or nodes_of(self.job)

        def described(failure: Failure) -> Failure:
            own = nodes_by_attempt.get(failure.attempt or 1, nodes)
            failure = self._with_network_remedy(_with_command(on_its_node(failure, own), checked))
            return self._failure(failure, folder)

        return replace(
            result,
            nodes=nodes,
            started=self.started,
            gpus=self.devices,
            seed=None if seed == context.options.seed else seed,
            command=as_typed(self.job),
            env=context.secrets.hide_env(self.job["env"]),
            rerun=shlex.join(rerun_command(self.session, result.name, options)),
            notes=[*self.notes, *result.notes],
            logs=[f"{folder}/{name}" for name in result.logs],
            stacks=[self._stack_group(group, folder) for group in result.stacks],
            failures=list(map(described, result.failures)),
            retried=result.retried and list(map(described, result.retried)),
            attempts=[self._attempt(attempt, folder) for attempt in attempts],
        )

    def _with_network_remedy(self, failure: Failure) -> Failure:
        is_cut_off = self.workspace.network_for(len(seats_of(self.job))) in (NO_NETWORK, OWN_NETWORK)
        if not is_cut_off or not lacks_network(f"{failure.message}\n{failure.details}\n{failure.log_tail}"):
            return failure
        return replace(failure, remedy=" ".join(filter(None, (failure.remedy, NETWORK_REMEDY))))

    def _attempt(self, attempt: AttemptResult, folder: str) -> AttemptResult:
        logs = [f"{folder}/{name}" for name in attempt.logs]
        return replace(attempt, logs=logs)

    def _stack_group(self, group: StackGroup, folder: str) -> StackGroup:
        return replace(group, files=[f"{folder}/{name}" for name in group.files])

    def _failure(self, failure: Failure, folder: str) -> Failure:
        return replace(
            failure,
            log=failure.log and f"{folder}/{failure.log}",
            file=failure.file and self.workspace.relative(failure.file),
            finding=failure.finding and self._finding(failure.finding),
        )

    def _finding(self, finding: Finding) -> Finding:
        return replace(finding, file=finding.file and self.workspace.relative(finding.file))


def on_its_node(failure: Failure, nodes: Sequence[str] | None) -> Failure:
    """`nodes` has that of each rank, or is None without a cluster."""
    return replace(failure, node=name_nodes([] if failure.rank is None else [failure.rank], nodes))


def _with_command(failure: Failure, command: str) -> Failure:
    if not is_bare_gpu_fault(failure):
        return failure
    return replace(failure, remedy=f"{failure.remedy} Look for it with: {command}")
