"""Asks Slurm what it has, and what has become of a job."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpumatrix.environment.variables import matching
from gpumatrix.errors import Unavailable, UsageError, suggest
from gpumatrix.machine.gpus import Gpu, Inventory
from gpumatrix.machine.host import Host

ANSWER_SECONDS = 15
# These say how to reach Slurm. Its other variables describe the caller's own job or step, and would shape ours.
_REACHING = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_SHAPING = ("SLURM_*", "SRUN_*", "SINFO_*", "SQUEUE_*", "SCANCEL_*", "SCONTROL_*", "CUDA_VISIBLE_DEVICES")
_GRANT = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES\w*=(\S*)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[^,(]*)?:(\d+)(?=$|[,(])")
_OUT_OF_SERVICE = ("inval", "down", "drain", "fail", "future")


@dataclass(frozen=True)
class Node:
    """A node as Slurm knows it. In an allocation the figures are those of the granted part."""

    name: str
    cores: int
    memory: int  # MiB; 0 where Slurm does not count it
    gpus: int


@dataclass(frozen=True)
class AvailableNodes:
    """The nodes that a run may get."""

    nodes: tuple[Node, ...]
    job: str | None = None  # the allocation that has them already
    partition: str = ""
    most_minutes: int | None = None

    def as_host(self) -> Host:
        """Describes the nodes hopefully, for a plan that is made before the nodes have been seen."""
        gpus = [Gpu(f"gpu-{number}", "", "", 0, node.name) for node in self.nodes for number in range(node.gpus)]
        where = f"job {self.job}" if self.job else f"partition {self.partition}"
        inventory = Inventory(tuple(gpus), problems=() if gpus else (f"Slurm has no GPU in {where}",))
        memory = max(node.memory or 1 << 30 for node in self.nodes)
        names = tuple(node.name for node in self.nodes)
        return Host(max(node.cores for node in self.nodes), memory, memory, inventory, names)


def environment() -> dict[str, str]:
    """Returns the variables for Slurm's commands."""
    return matching(os.environ, ["*"], without=_SHAPING) | matching(os.environ, _REACHING)


def ask(*argv: str) -> str:
    try:
        done = subprocess.run(
            argv,
            env=environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=ANSWER_SECONDS,
        )
    except FileNotFoundError:
        raise Unavailable(
            f"{argv[0]} is not on PATH; run this on a login node of Slurm, or leave --cluster out"
        ) from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"Slurm has not answered {argv[0]} for {ANSWER_SECONDS} s; check `scontrol ping`") from None
    if done.returncode:
        said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise Unavailable(f"Slurm's {argv[0]} failed ({said}); check `scontrol ping`")
    return done.stdout


def available_nodes(arguments: Sequence[str]) -> AvailableNodes:
    """Finds the nodes of the allocation that we are in, or else of the partition that salloc's options lead to."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return _partition(option(arguments, "--partition", "-p") or os.environ.get("SALLOC_PARTITION"))
    if not job_state(job).startswith("RUNNING"):
        raise Unavailable(f"SLURM_JOB_ID names job {job}, which is not running; leave that allocation's shell")
    return allocation(job)


def option(arguments: Sequence[str], long: str, short: str = "") -> str | None:
    """Returns an option's last value."""
    value = None
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word in (long, short):
            value = following
        elif word.startswith(f"{long}="):
            value = word.partition("=")[2]
        elif short and word.startswith(short):
            value = word.removeprefix(short)
    return value


def allocation(job: str) -> AvailableNodes:
    # The id of one task of an array, or of one part of a heterogeneous job, also stands for all the others.
    records = re.split(r"^JobId=", ask("scontrol", "--details", "show", "job", job), flags=re.MULTILINE)
    record = next((each for each in records if each.startswith(f"{job} ")), "")
    nodes = []
    for names, cores, memory, resources in _GRANT.findall(record):
        nodes += [Node(name, _count_ids(cores), int(memory), _count_gpus(resources)) for name in _expand(names)]
    if not nodes:
        raise Unavailable(f"Slurm names no node for job {job}; check `scontrol --details show job {job}`")
    return AvailableNodes(tuple(nodes), job)


def _partition(wanted: str | None) -> AvailableNodes:
    rows = [line.split("|") for line in ask("sinfo", "-hNa", "-o", "%N|%P|%c|%m|%G|%l|%T").splitlines()]
    known = [partition.rstrip("*") for _, partition, *_ in rows]
    chosen = wanted.split(",") if wanted else [each.rstrip("*") for _, each, *_ in rows if each.endswith("*")][:1]
    if not chosen:
        raise UsageError(
            f"Slurm has no default partition; give one with --slurm-args=--partition=NAME: {suggest('', known)}"
        )
    for name in chosen:
        if name not in known:
            raise UsageError(f"Slurm has no partition {name!r}; {suggest(name, known)}")
    nodes, limits = {}, []
    for name, partition, cores, memory, resources, limit, state in rows:
        if partition.rstrip("*") in chosen and not state.startswith(_OUT_OF_SERVICE):
            nodes[name] = Node(name, int(cores.rstrip("+")), int(memory.rstrip("+")), _count_gpus(resources))
            limits.append(_minutes(limit))
    if not nodes:
        raise Unavailable(f"every node of partition {','.join(chosen)} is down or drained; see `sinfo -R`")
    return AvailableNodes(tuple(nodes.values()), None, ",".join(chosen), min(filter(None, limits), default=None))


def job_state(job: str) -> str:
    """Returns a job's state and reason, such as "RUNNING None". Slurm forgets a job some minutes after its end."""
    try:
        rows = ask("squeue", "-h", "--states=all", f"--jobs={job}", "-o", "%A %T %r").splitlines()
    except Unavailable as error:
        if "Invalid job id" in str(error):
            return "OVER"
        raise
    return next((row.partition(" ")[2] for row in rows if row.startswith(f"{job} ")), "OVER")


def cancel(job: str) -> None:
    with suppress(Unavailable):  # it has ended, or its time limit will end it
        ask("scancel", "--quiet", job)


def why_waiting(job: str) -> str:
    reason, _, start = ask("squeue", "-h", f"--jobs={job}", "-o", "%r|%S").strip().partition("|")
    return reason + ("" if start in ("", "N/A") else f", expected to start at {start}")


def addresses(names: Sequence[str]) -> dict[str, str]:
    """Returns the host name or the address by which Slurm reaches each node."""
    rows = ask("sinfo", "-hNa", f"--nodes={','.join(names)}", "-o", "%N %o").splitlines()
    return dict(row.split() for row in rows)


def failed_nodes(names: Sequence[str]) -> list[str]:
    rows = [row.split() for row in ask("sinfo", "-hNa", f"--nodes={','.join(names)}", "-o", "%N %T").splitlines()]
    return list(dict.fromkeys(name for name, state in rows if state.startswith("down") or state.endswith("*")))


def _expand(names: str) -> list[str]:
    return ask("scontrol", "show", "hostnames", names).split() if "[" in names else names.split(",")


def _count_ids(ranges: str) -> int:
    """Counts the ids in a list such as 0-3,8."""
    bounds = [each.split("-") for each in ranges.split(",")]
    return sum(int(each[-1]) - int(each[0]) + 1 for each in bounds)


def _count_gpus(resources: str) -> int:
    """Counts the GPUs in a list such as gpu:h100:4(S:0-1),nic:2."""
    return sum(map(int, _GPUS.findall(resources)))


def _minutes(limit: str) -> int | None:
    """Reads a time limit such as 2-00:00:00 or 30:00. Returns None where there is no limit."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)):
        return None
    days, hours, minutes = (int(each or 0) for each in found.groups())
    return (days * 24 + hours) * 60 + minutes
