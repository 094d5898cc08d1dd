"""The `tensorrt_llm` engine: TensorRT-LLM's TensorRT back end, as of releases 1.1 to 1.3.

Written from upstream's source, and never run against the real library. Importing that library starts MPI and loads
CUDA, so the modules that do it are imported late.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import workers
from families import Checkpoint

from engines import trtllm_tools
from engines.interface import Engine, Layout, Model, Output, Sampling, Share, Strategy, Unsupported

if TYPE_CHECKING:
    from torch import Tensor


class TensorRTLLM(Engine):
    real_checkpoints = True

    def allreduce(self, values: Tensor, strategy: Strategy, times: int) -> Tensor:
        from engines import trtllm_networks

        return trtllm_networks.allreduce(values, strategy, times)

    def check_sampling(self, sampling: Sampling) -> None:
        from engines import trtllm_llm

        trtllm_llm.sampling_params(sampling)

    def open(self, checkpoint: Checkpoint, layout: Layout, beams: int = 1) -> AbstractContextManager[Model | None]:
        from mpi4py import MPI

        from engines import trtllm_executor, trtllm_llm

        world, encoder_decoder = MPI.COMM_WORLD, trtllm_tools.is_encoder_decoder(checkpoint)
        if encoder_decoder and world.size < layout.ranks:
            raise Unsupported("TensorRT-LLM's LLM API, which starts the workers, takes no encoder-decoder engine")
        folder = trtllm_tools.saved_engine(checkpoint, layout, beams)
        if world.size == 1 and not encoder_decoder:
            return trtllm_llm.open_model(checkpoint, layout, folder, beams)
        ranks = [world.rank] if layout.ranks == 1 else list(range(layout.ranks))
        return trtllm_executor.open_model(checkpoint, folder, ranks, beams)

    def build_rank(self, checkpoint: Checkpoint, layout: Layout, folder: Path) -> Share:
        if layout.sharding == "automatic":
            raise Unsupported("TensorRT-LLM has had no auto-parallel since release 1.2")
        from engines import trtllm_networks

        return trtllm_networks.build_rank(checkpoint, layout, folder)

    def open_built(self, checkpoint: Checkpoint, layout: Layout, folder: Path) -> AbstractContextManager[Model]:
        from engines import trtllm_llm

        return trtllm_llm.open_model(checkpoint, layout, folder, beams=1)

    def rouge1(self, checkpoint: Checkpoint, layout: Layout) -> float:
        return trtllm_tools.rouge1(checkpoint, layout)

    def handoff(
        self, checkpoint: Checkpoint, context: Layout, generation: Layout, prompts: Sequence[str], sampling: Sampling
    ) -> list[Output] | None:
        from mpi4py import MPI

        folders = [trtllm_tools.saved_engine(checkpoint, side) for side in (context, generation)]

        def take_part() -> list[Output] | None:
            from engines import trtllm_executor

            return trtllm_executor.handoff(checkpoint, *folders, context.ranks, prompts, sampling)

        if MPI.COMM_WORLD.size > 1:
            return take_part()
        with workers.pool(context.ranks + generation.ranks) as on_each:
            return on_each(take_part)[0]

    @contextmanager
    def ipc_queue(self) -> Iterator[tuple[Any, Any]]:
        from tensorrt_llm.executor.ipc import FusedIpcQueue

        with (
            closing(FusedIpcQueue(is_server=True, fuse_message=False)) as sender,
            closing(FusedIpcQueue(address=sender.address, is_server=False, fuse_message=False)) as receiver,
        ):
            yield sender, receiver


def create() -> Engine:
    return TensorRTLLM()
