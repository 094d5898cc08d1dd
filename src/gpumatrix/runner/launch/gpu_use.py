"""How a launch uses its GPUs: which suit it, what its report says of them, and when its failure is their fault."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpumatrix.errors import BuildFailed, plural
from gpumatrix.machine.gpus import Gpu, on_each
from gpumatrix.machine.health import EXCLUSIVE, EXCLUSIVE_REMEDY, Health, driver_remedy, health_of_all
from gpumatrix.matrix import Launch
from gpumatrix.plan import Plan
from gpumatrix.results import LaunchResult
from gpumatrix.runtime.agent import Runner
from gpumatrix.store.paths import PACKAGE
from gpumatrix.supervisor.protocol import Job
from gpumatrix.verdict.blame.remedies import OUT_OF_MEMORY
from gpumatrix.workspace.jobs import plain_job
from gpumatrix.workspace.steps import run_step

_BUSY = r"busy or unavailable|cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE"
# Not "Driver Not Loaded": the host's driver has just answered, so that comes from a stub in the image.
_CUT_OFF = r"Failed to initialize NVML: (Unknown Error|Insufficient Permissions|Driver/library version mismatch)"


def usable(plan: Plan, launch: Launch) -> tuple[Gpu, ...]:
    """Whole GPUs for a launch that needs several, where there are enough: MIG instances cannot reach each other."""
    if not launch.gpus:
        return ()
    fitting = plan.candidates(launch.gpu_memory, launch.gpu_model)
    whole = tuple(gpu for gpu in fitting if not gpu.is_instance)
    return whole if launch.gpus > 1 and launch.gpus_per_node <= on_each(whole, launch.nodes) else fitting


def shares_gpus(launch: Launch, count: int) -> bool:
    """A program that starts its own ranks counts itself among them, and may well stay off the GPUs."""
    if launch.has_launcher:
        return count < launch.ranks
    return count < (launch.workers or min(launch.ranks, launch.gpus))


def gpu_notes(launch: Launch, held: list[Gpu], job: Job) -> list[str]:
    notes, count, env = [], len(held), job["env"]
    if 0 < count < max(launch.gpus, launch.ranks):
        notes.append(_fewer_gpus(launch, count))
    on_first_node = [gpu for gpu in held if gpu.node == held[0].node]
    if count and (visible := env["CUDA_VISIBLE_DEVICES"]) != ",".join(gpu.uuid for gpu in on_first_node):
        notes.append(_own_choice(visible, on_first_node))
    if job["shares_gpu"] and "NCCL_HOSTID" not in env:
        notes.append("share-gpus gave each rank its own NCCL_HOSTID, so NCCL used neither NVLink nor peer-to-peer")
    if count > 1 and any(gpu.is_instance for gpu in held):
        notes.append("ran on MIG instances, between which neither NCCL nor CUDA IPC works")
    if count and (transports := env.get("UCX_TLS")) and not re.search(r"^\^|cuda|all", transports):
        notes.append(f"UCX_TLS={transports} lacks cuda_copy and cuda_ipc, so GPU buffers may crash UCX")
    return notes


def _own_choice(visible: str, held: list[Gpu]) -> str:
    entries = [entry for entry in visible.split(",") if entry not in ("", "-1")]
    if strangers := [entry for entry in entries if not any(gpu.uuid.startswith(entry) for gpu in held)]:
        return f"its own CUDA_VISIBLE_DEVICES names {', '.join(strangers)}, which it has no lock on; use indexes"
    return f"its own CUDA_VISIBLE_DEVICES counts within its {plural(len(held), 'GPU')}, and shows it {len(entries)}"


def _fewer_gpus(launch: Launch, count: int) -> str:
    sharing = f"{plural(launch.processes, 'rank')} shared" if launch.processes > 1 else "ran on"
    asked = f" of the {launch.gpus} asked for" if count < launch.gpus else ""
    untested = "; transfers between GPUs were not exercised" if count == 1 else ""
    return f"{sharing} {plural(count, 'GPU')}{asked}{untested}"


def blame_on_gpus(
    result: LaunchResult, held: list[Gpu], ask: Callable[[list[Gpu]], dict[Gpu, Health]] = health_of_all
) -> str | None:
    texts = _texts(result)
    for gpu, state in ask(held).items():
        if state.fault:
            return f"{gpu.label} {state.fault}"
        if state.exclusive and re.search(_BUSY, texts):
            return f"{gpu.label} {EXCLUSIVE}, and refused a second process; {EXCLUSIVE_REMEDY}"
        if state.strangers and re.search(OUT_OF_MEMORY, texts):
            time.sleep(1)  # the driver frees our own ranks' memory a moment after their end
            if strangers := ask([gpu])[gpu].strangers:
                return f"{gpu.label} ran out of memory while {strangers}"
    return None


async def blame_on_environment(result: LaunchResult, agent: Runner, failed: Job) -> str | None:
    """A container can lose its GPUs while the host still has them, so this asks NVML from inside."""
    log = Path(failed["log"], f".nvml-{os.urandom(8).hex()}")
    job = plain_job(log, ["python3", "-c", (PACKAGE / "supervisor/probes/nvml_check.py").read_text()])
    job["timeout"] = 30
    if "spread" in failed:
        job["spread"] = failed["spread"]
    with suppress(BuildFailed):  # a check that cannot be made has no answer
        await run_step(agent, job, "asking NVML")
    answer = log.read_text(errors="replace")
    log.unlink()
    # Only where NVML cannot be asked do the ranks' own words count.
    problem = re.search(_CUT_OFF, answer if "NVML" in answer else _texts(result))
    if not problem:
        return None
    return f'the ranks cannot reach their GPUs ("{problem[0]}"); {driver_remedy(problem[0])}'


def _texts(result: LaunchResult) -> str:
    return "\n".join(f"{failure.message}\n{failure.log_tail}" for failure in result.failures)
