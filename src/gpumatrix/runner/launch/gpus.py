"""A launch's GPUs: reserving healthy ones, what its report says of them, and when a failure is their fault."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import BuildFailed, Unavailable, plural
from gpumatrix.machine.gpus import Gpu, on_each
from gpumatrix.machine.health import EXCLUSIVE, EXCLUSIVE_REMEDY, Health, driver_remedy
from gpumatrix.machine.scheduler import ResourceRequest
from gpumatrix.machine.sharing import GpuShare
from gpumatrix.matrix import Launch
from gpumatrix.plan.placement import Plan
from gpumatrix.results import LaunchResult
from gpumatrix.runner.launch.past_results import PastResults
from gpumatrix.runner.launch.sharing import GpuSharing
from gpumatrix.runtime.agent import JobRunner, in_thread
from gpumatrix.runtime.plain_job import plain_job
from gpumatrix.store.locks import Lock
from gpumatrix.store.paths import PACKAGE
from gpumatrix.supervisor.protocol import Job
from gpumatrix.verdict.blame.reasons import reason_of
from gpumatrix.verdict.blame.remedies import OUT_OF_MEMORY
from gpumatrix.workspace.context import RunContext
from gpumatrix.workspace.steps import run_step

_BUSY = r"busy or unavailable|cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE"
# Not "Driver Not Loaded": the host's driver has just answered, so that comes from a stub in the image.
_CUT_OFF = r"Failed to initialize NVML: (Unknown Error|Insufficient Permissions|Driver/library version mismatch)"


class TooFewHealthy(Unavailable):
    pass


class Reservation(NamedTuple):
    devices: list[str]  # the labels of GPUs or slots
    gpus: list[Gpu]
    nodes: tuple[str, ...] = ()  # empty without a cluster
    is_share: bool = False  # other launches of this run may be on its GPUs


class _Complaint(NamedTuple):
    text: str
    is_fault: bool  # otherwise it may pass


class DeviceReserver:
    """Gets one launch its share of the machine from the scheduler, with healthy GPUs."""

    def __init__(self, context: RunContext, plan: Plan, launch: Launch, past: PastResults | None = None) -> None:
        self._machine, self._gpu_locks = context.launch_machine, context.local_machine.gpu_locks
        self._launch, self._past = launch, past
        self.sharing = GpuSharing(context, launch, past) if past else None
        self._label = f"{plan.session.name}/{launch.name}"
        self._candidates = _usable_gpus(plan, launch)
        self._least = 1 if context.project.manifest.project.share_gpus else launch.gpus_per_node
        self.notes: list[str] = []  # on the GPUs that were passed over

    def request(self, parts: int = 1) -> ResourceRequest:
        """Works out what one part needs, where the launch is split into so many."""
        launch, known = self._launch, self._past.seconds if self._past else None
        available = on_each(self._candidates, launch.nodes)
        gpus = min(launch.gpus_per_node, available) if self._candidates else launch.gpus_per_node
        has_own_gpus = self._candidates and gpus >= launch.processes_per_node
        load = 0 if has_own_gpus else self._load()
        known = launch.expected_time if known is None else known
        size = (launch.timeout if known is None else known) * max(gpus, 1) * launch.nodes
        whole = ResourceRequest(
            self._label, size, gpus, self._candidates, load, launch.host_memory, known or 0, nodes=launch.nodes
        )
        if launch.exclusive:  # with every GPU, so that other runs stay off them too
            return replace(whole, gpus=available or gpus, exclusive=True)
        if parts > 1:
            return replace(whole, size=size / parts, seconds=0)
        if self.sharing and self._candidates:
            return replace(whole, share=self.sharing.share(self._label, gpus, self._load()))
        return whole

    def _load(self) -> float:
        """Works out the fraction of a node's cores that is kept for the launch."""
        reserved = self._past.cores_to_reserve if self._past else self._launch.processes_per_node
        return min(1, reserved / self._machine.host.cores)

    def most_parts(self) -> int:
        """Counts the parts that the launch's `split` allows, and that the machine can run side by side."""
        launch, room = self._launch, self._machine.scheduler.most_at_once(self.request())
        if launch.exclusive:
            return 1
        if isinstance(launch.split, int):
            return min(launch.split, room or launch.split)
        if self._machine.scheduler.pool(self.request()):
            return room or 1
        host = self._machine.host
        by_cores = max(1, host.cores // launch.processes_per_node) * (len(host.nodes) or 1) // launch.nodes
        return min(by_cores, room or by_cores)

    @asynccontextmanager
    async def reserve(self, parts: int = 1) -> AsyncIterator[Reservation]:
        """Waits for devices, and holds them until the block ends. A sick GPU is passed over."""
        while True:
            if self.notes and on_each(self._candidates, self._launch.nodes) < self._least:
                raise TooFewHealthy("; ".join(self.notes))
            request = self.request(parts)
            async with self._machine.scheduler.reserve(request) as grants:
                devices = [device for grant in grants for device in grant.devices[: self._launch.gpus_per_node]]
                held = [gpu for gpu in request.candidates if gpu.label in devices]
                joined = request.share.joined if request.share else set()
                states, sick = await self._check(held, joined)
                if not sick:
                    nodes = tuple(grant.node for grant in grants if grant.node)
                    async with self._sharing(request.share, states):
                        yield Reservation(devices, held, nodes, is_share=request.share is not None)
                    return
            self.notes += [f"{gpu.label} {each.text}" for gpu, each in sick.items() if gpu in self._candidates]
            self._candidates = tuple(gpu for gpu in self._candidates if gpu not in sick)

    def _sharing(self, share: GpuShare | None, states: dict[Gpu, Health]) -> AbstractAsyncContextManager[None]:
        for gpu, state in states.items():
            if share and gpu.label not in share.joined and state.free and not state.takes_one_process:
                self._machine.scheduler.offer(gpu.label, state.free)
        free = {gpu: state.free for gpu, state in states.items()}
        return self.sharing.following(share, free) if self.sharing else nullcontext()

    async def _check(self, held: list[Gpu], joined: set[str]) -> tuple[dict[Gpu, Health], dict[Gpu, _Complaint]]:
        """Returns the state of the GPUs, and what is wrong with any. On `joined` ones, the processes are our own."""
        if not held:
            return {}, {}
        if locks := self._gpu_locks:
            for gpu in (gpu for gpu in held if gpu.label not in joined):
                with Lock(locks.busy_file(gpu.uuid)) as busy:  # the ranks of a killed run may be on their way out
                    while not busy.take():
                        await asyncio.sleep(0.05)
        states = await in_thread(lambda: self._machine.health(held))
        if any(not complaint.is_fault for complaint in self._complaints(states, joined).values()):
            await asyncio.sleep(1)  # and the driver frees a process's memory a moment after its end
            states = await in_thread(lambda: self._machine.health(held))
        return states, self._complaints(states, joined)

    def _complaints(self, states: dict[Gpu, Health], joined: set[str]) -> dict[Gpu, _Complaint]:
        shared = _shares_gpus(self._launch, len(states))
        complaints = {}
        for gpu, state in states.items():
            if text := state.fault if gpu.label in joined else state.complaint(self._launch.gpu_memory, shared):
                complaints[gpu] = _Complaint(text, is_fault=bool(state.fault))
        return complaints


def _usable_gpus(plan: Plan, launch: Launch) -> tuple[Gpu, ...]:
    """Prefers whole GPUs for a launch that needs several, since MIG instances cannot reach each other."""
    if not launch.gpus:
        return ()
    fitting = plan.candidates(launch.gpu_memory, launch.gpu_model)
    whole = tuple(gpu for gpu in fitting if not gpu.is_instance)
    return whole if launch.gpus > 1 and launch.gpus_per_node <= on_each(whole, launch.nodes) else fitting


def _shares_gpus(launch: Launch, count: int) -> bool:
    """Says whether several of the launch's processes will use one GPU."""
    if launch.has_launcher:
        return count < launch.ranks
    # A program that starts its own ranks counts itself among them, and may well stay off the GPUs.
    return count < (launch.workers or min(launch.ranks, launch.gpus))


def gpu_notes(launch: Launch, held: list[Gpu], job: Job) -> list[str]:
    notes, count, env = [], len(held), job["env"]
    if 0 < count < max(launch.gpus, launch.ranks):
        notes.append(_fewer_gpus_note(launch, count))
    on_first_node = [gpu for gpu in held if gpu.node == held[0].node]
    if count and (visible := env["CUDA_VISIBLE_DEVICES"]) != ",".join(gpu.uuid for gpu in on_first_node):
        notes.append(_own_choice_note(visible, on_first_node))
    if job["shares_gpu"] and "NCCL_HOSTID" not in env:
        notes.append("share-gpus gave each rank its own NCCL_HOSTID, so NCCL used neither NVLink nor peer-to-peer")
    if count > 1 and any(gpu.is_instance for gpu in held):
        notes.append("ran on MIG instances, between which neither NCCL nor CUDA IPC works")
    if count and (transports := env.get("UCX_TLS")) and not re.search(r"^\^|cuda|all", transports):
        notes.append(f"UCX_TLS={transports} lacks cuda_copy and cuda_ipc, so GPU buffers may crash UCX")
    return notes


def _own_choice_note(visible: str, held: list[Gpu]) -> str:
    entries = [entry for entry in visible.split(",") if entry not in ("", "-1")]
    if strangers := [entry for entry in entries if not any(gpu.uuid.startswith(entry) for gpu in held)]:
        return f"its own CUDA_VISIBLE_DEVICES names {', '.join(strangers)}, which it has no lock on; use indexes"
    return f"its own CUDA_VISIBLE_DEVICES counts within its {plural(len(held), 'GPU')}, and shows it {len(entries)}"


def _fewer_gpus_note(launch: Launch, count: int) -> str:
    sharing = f"{plural(launch.processes, 'rank')} shared" if launch.processes > 1 else "ran on"
    asked = f" of the {launch.gpus} asked for" if count < launch.gpus else ""
    untested = "; transfers between GPUs were not exercised" if count == 1 else ""
    return f"{sharing} {plural(count, 'GPU')}{asked}{untested}"


def blame_on_gpus(result: LaunchResult, held: list[Gpu], ask: Callable[[list[Gpu]], dict[Gpu, Health]]) -> str | None:
    """Says why the failure is the fault of a GPU, if it is. The call blocks, so make it in a thread.

    NVML takes the launches `beside` this one for strangers, so only a launch that was alone can blame those.
    """
    texts = _failure_texts(result)
    reasons = "\n".join(line for failure in result.failures for line in reason_of(failure))
    for gpu, state in ask(held).items():
        if state.fault:
            return f"{gpu.label} {state.fault}"
        if state.exclusive and re.search(_BUSY, texts):
            return f"{gpu.label} {EXCLUSIVE}, and refused a second process; {EXCLUSIVE_REMEDY}"
        if state.strangers and not result.beside and re.search(OUT_OF_MEMORY, reasons):
            time.sleep(1)  # the driver frees our own ranks' memory a moment after their end
            if strangers := ask([gpu])[gpu].strangers:
                return f"{gpu.label} ran out of memory while {strangers}"
    return None


async def blame_on_environment(result: LaunchResult, agent: JobRunner, failed: Job) -> str | None:
    """Asks NVML from inside the environment, since a container can lose its GPUs while the host still has them."""
    log = Path(failed["log"], f".nvml-{os.urandom(8).hex()}")
    job = plain_job(log, ["python3", "-c", (PACKAGE / "supervisor/probes/nvml_check.py").read_text()])
    job["timeout"] = 30
    if "placement" in failed:
        job["placement"] = failed["placement"]
    with suppress(BuildFailed):  # a check that cannot be made has no answer
        await run_step(agent, job, "asking NVML")
    answer = log.read_text(errors="replace")
    log.unlink()
    # Only where NVML cannot be asked do the ranks' own words count.
    problem = re.search(_CUT_OFF, answer if "NVML" in answer else _failure_texts(result))
    if not problem:
        return None
    return f'the ranks cannot reach their GPUs ("{problem[0]}"); {driver_remedy(problem[0])}'


def _failure_texts(result: LaunchResult) -> str:
    return "\n".join(f"{failure.message}\n{failure.log_tail}" for failure in result.failures)
