"""The `torch` engine: transformers and torch.distributed.

Importing transformers takes seconds in every rank, so each method imports only what it uses.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import checkpoints
from families import Checkpoint

from engines.interface import Engine, Layout, Model, Output, Sampling, Share, Strategy, Unsupported

if TYPE_CHECKING:
    from torch import Tensor


class TorchEngine(Engine):
    real_checkpoints = False

    def allreduce(self, values: Tensor, strategy: Strategy, times: int) -> Tensor:
        from engines import torch_job

        return torch_job.allreduce(values, strategy, times)

    def check_sampling(self, sampling: Sampling) -> None:
        from engines.torch_model import generation_config

        generation_config([sampling])

    def require_stats(self) -> None:
        raise Unsupported("transformers' generate has no scheduler, and so no iteration statistics")

    def open(self, checkpoint: Checkpoint, layout: Layout, beams: int = 1) -> AbstractContextManager[Any]:
        return _open(checkpoint, layout, built=None)

    def open_built(self, checkpoint: Checkpoint, layout: Layout, folder: Path) -> AbstractContextManager[Any]:
        return _open(checkpoint, layout, built=folder)

    def build_rank(self, checkpoint: Checkpoint, layout: Layout, folder: Path) -> Share:
        from engines import torch_job, torch_loading

        place = torch_job.place(layout)
        module = torch_loading.load(checkpoints.locate(checkpoint), layout, place)
        torch_loading.save(module, folder, layout, place)
        return torch_loading.share(module)

    def rouge1(self, checkpoint: Checkpoint, layout: Layout) -> float | None:
        import summaries

        with self.open(checkpoint, layout) as model:
            answers = model.answer(summaries.prompts(), summaries.MAX_TOKENS) if model else None
        return summaries.rouge1(answers) if answers else None

    def handoff(
        self, checkpoint: Checkpoint, context: Layout, generation: Layout, prompts: Sequence[str], sampling: Sampling
    ) -> list[Output] | None:
        from engines import torch_handoff

        return torch_handoff.run(checkpoints.locate(checkpoint), context, generation, prompts, sampling.max_tokens)


def _open(checkpoint: Checkpoint, layout: Layout, built: Path | None) -> AbstractContextManager[Model | None]:
    load = partial(_load_part, checkpoint, layout, built)
    if layout.ranks == 1:
        return nullcontext(load())
    from engines import torch_driver

    return torch_driver.drive(layout.ranks, load)


def _load_part(checkpoint: Checkpoint, layout: Layout, built: Path | None) -> Model:
    from engines import torch_job, torch_loading, torch_model

    source = checkpoints.locate(checkpoint)
    place = torch_job.place(layout) if layout.ranks > 1 else torch_job.Place()
    module = torch_loading.load_saved(built, layout, place) if built else torch_loading.load(source, layout, place)
    return torch_model.LocalModel(module, source, layout)


def create() -> Engine:
    return TorchEngine()
