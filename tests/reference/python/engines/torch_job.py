"""torch.distributed over the job's MPI ranks: NCCL on GPUs, gloo on the CPU."""

import atexit
import functools
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from engines.interface import Layout, Strategy

# Some images turn TF32 on. It keeps 10 bits, far fewer than the float32 tolerance allows for.
torch.set_float32_matmul_precision("highest")


def on_gpu() -> bool:
    # When the runner says "gpu", a torch that cannot reach one must fail, not pass on the CPU.
    return os.environ.get("GPUMATRIX_DEVICE", "gpu" if torch.cuda.is_available() else "cpu") == "gpu"


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu() else torch.device("cpu")


@functools.cache
def join() -> None:
    """Start the process group. MPI makes the introductions, so spawned workers join as mpirun's ranks do."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if on_gpu():
        _take_gpu(world.rank, world.size)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if world.rank == 0 else None
    port = world.bcast(store.port if store else None)
    store = store or dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("nccl" if on_gpu() else "gloo", store=store, rank=world.rank, world_size=world.size)
    atexit.register(dist.destroy_process_group)


def _take_gpu(rank: int, ranks: int) -> None:
    torch.cuda.init()
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(rank % gpus)
    os.environ["LOCAL_RANK"] = str(rank % gpus)  # transformers takes this for the index of its GPU.
    if ranks > gpus:
        # NCCL refuses two ranks of one host on one GPU.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


@dataclass(frozen=True)
class Place:
    """One rank's position in a layout."""

    part: int = 0
    stage: int = 0
    tensor_group: dist.ProcessGroup | None = None
    pipeline_group: dist.ProcessGroup | None = None


def place(layout: Layout, first: int = 0) -> Place | None:
    """This rank's position when the layout starts at rank `first`, if it has one. Every rank must call it."""
    join()
    ranks = range(first, first + layout.ranks)
    tensor = [_group(ranks[stage * layout.tp : (stage + 1) * layout.tp]) for stage in range(layout.pp)]
    pipeline = [_group(ranks[part :: layout.tp]) for part in range(layout.tp)]
    if dist.get_rank() not in ranks:
        return None
    stage, part = divmod(dist.get_rank() - first, layout.tp)
    return Place(part, stage, tensor[stage], pipeline[part])


@functools.cache
def _group(ranks: range) -> dist.ProcessGroup | None:
    return dist.new_group(list(ranks)) if len(ranks) > 1 else None


def allreduce(values: torch.Tensor, strategy: Strategy, times: int) -> torch.Tensor:
    join()
    values = values.to(device(), copy=True)
    for _ in range(times):
        values = {"ring": _ring, "oneshot": _oneshot, "twoshot": _twoshot}[strategy](values)
    return values.cpu()


def _ring(values: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(values)
    return values


def _oneshot(values: torch.Tensor) -> torch.Tensor:
    gathered = values.new_empty(dist.get_world_size(), len(values))
    dist.all_gather(list(gathered), values)
    return gathered.sum(dim=0)


def _twoshot(values: torch.Tensor) -> torch.Tensor:
    parts = list(values.chunk(dist.get_world_size()))
    mine = torch.empty_like(parts[dist.get_rank()])
    dist.reduce_scatter(mine, parts)
    dist.all_gather(parts, mine)
    return values
