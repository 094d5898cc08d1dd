"""Disaggregated serving: transformers prefills and decodes, and the reference library moves the KV cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import kvcache
import torch
import transformers
from mpi4py import MPI
from torch import Tensor

from engines import torch_job, torch_loading
from engines.interface import Layout, Output


def run(folder: Path, context: Layout, generation: Layout, prompts: Sequence[str], tokens: int) -> list[Output] | None:
    """The context ranks come first, then the generation ranks. Any others only take part in collective calls."""
    world = MPI.COMM_WORLD
    if world.size < context.ranks + generation.ranks:
        raise ValueError(f"this handoff needs mpirun -n {context.ranks + generation.ranks}, not {world.size} ranks")
    prefiller, decoder = _load(folder, context, 0), _load(folder, generation, context.ranks)
    sender, receiver = (
        kvcache.Layout(context.tp, context.pp),
        kvcache.Layout(generation.tp, generation.pp, context.ranks),
    )
    geometry = _geometry(folder, context)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    outputs = []
    with kvcache.Transceiver(world) as transceiver:
        for prompt in map(tokenizer.encode, prompts):
            first, sent = _prefill(prefiller, prompt) if prefiller else (None, None)
            first = world.bcast(first)
            received = transceiver.reshard(geometry, len(prompt), sender, receiver, sent)
            logits = None
            if decoder:
                # These ranks never see the prompt: all that they know of it came over the transport.
                share = kvcache.share(geometry, receiver, world.rank)
                logits = _decode(decoder, _unpack(received, share, geometry, decoder), first, tokens)
            logits = world.bcast(logits, root=receiver.first_rank)
            chosen = logits.argmax(dim=-1).tolist()
            outputs.append(Output(chosen, tokenizer.decode(chosen), logits=logits))
    return outputs if world.rank == 0 else None


def _load(folder: Path, layout: Layout, first_rank: int) -> Any:
    place = torch_job.place(layout, first_rank)
    return torch_loading.load(folder, layout, place) if place else None


def _geometry(folder: Path, layout: Layout) -> kvcache.Geometry:
    config = transformers.AutoConfig.from_pretrained(folder)
    return kvcache.Geometry(
        layers=config.num_hidden_layers,
        heads=getattr(config, "num_key_value_heads", config.num_attention_heads),
        head_dim=config.hidden_size // config.num_attention_heads,
        element_bytes=getattr(torch, layout.dtype).itemsize,
    )


@torch.no_grad()
def _step(model: Any, tokens: list[int], cache: transformers.Cache) -> Tensor:
    result = model(torch.tensor([tokens], device=model.device), past_key_values=cache, use_cache=True)
    return result.logits[0, -1].float().cpu()


def _prefill(model: Any, prompt: list[int]) -> tuple[Tensor, bytes]:
    """The first token's logits, and this rank's cache as [layers, 2, heads, tokens, head_dim]."""
    cache = transformers.DynamicCache()
    logits = _step(model, prompt, cache)
    packed = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    return logits, packed.cpu().contiguous().view(torch.uint8).numpy().tobytes()


def _unpack(data: bytes, share: kvcache.Share, geometry: kvcache.Geometry, model: Any) -> transformers.Cache:
    packed = torch.frombuffer(bytearray(data), dtype=model.dtype).to(model.device)
    cache = transformers.DynamicCache()
    for index, layer in enumerate(packed.view(len(share.layers), 2, 1, len(share.heads), -1, geometry.head_dim)):
        cache.update(layer[0], layer[1], index)
    return cache


def _decode(model: Any, cache: transformers.Cache, first: Tensor, tokens: int) -> Tensor:
    logits = [first]
    while len(logits) < tokens:
        logits.append(_step(model, [int(logits[-1].argmax())], cache))
    return torch.stack(logits)
