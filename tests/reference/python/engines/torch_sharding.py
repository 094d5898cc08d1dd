"""Explicit sharding of transformers models, by slicing weights and adding hooks.

transformers' own plans leave GPT-2, T5 and DBRX whole, and it does not combine tensor and pipeline parallelism.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engines.interface import Layout
from engines.torch_job import Place


@dataclass(frozen=True)
class Plan:
    """How to split one kind of module. Each rank computes a partial result, which `summed` adds up."""

    # Parameter -> the dimension to split, or that and the sections packed into it, which are split one by one.
    cuts: dict[str, int | tuple[int, Callable[[Any], int | list[int]]]]
    summed: str  # A submodule, or "" for the module itself.
    divided: tuple[str, ...] = ()  # Attributes that count heads or features.
    heads: Callable[[Any], int] | None = None  # The module stays whole unless the ranks divide this number.


def _weights(dim: int, *names: str) -> dict[str, Any]:
    return {f"{name}.weight": dim for name in names}


def _dbrx_qkv(attention: Any) -> list[int]:
    return [attention.hidden_size, *[attention.num_key_value_heads * attention.head_dim] * 2]


ATTENTION = Plan(
    _weights(0, "q_proj", "k_proj", "v_proj") | _weights(1, "o_proj"),
    "o_proj",
    heads=lambda m: m.config.num_key_value_heads,
)
GATED_MLP = Plan(_weights(0, "gate_proj", "up_proj") | _weights(1, "down_proj"), "")
PLANS = {
    "LlamaAttention": ATTENTION,
    "LlamaMLP": GATED_MLP,
    "MixtralAttention": ATTENTION,
    "MixtralExperts": Plan({"gate_up_proj": (1, lambda m: m.intermediate_dim), "down_proj": 2}, ""),
    "GPT2Attention": Plan(
        {"c_attn.weight": (1, lambda m: m.split_size), "c_attn.bias": (0, lambda m: m.split_size), "c_proj.weight": 0},
        "c_proj",
        ("split_size", "num_heads", "c_attn.nf"),
    ),
    "GPT2MLP": Plan({"c_fc.weight": 1, "c_fc.bias": 0, "c_proj.weight": 0}, "c_proj", ("c_fc.nf",)),
    "DbrxAttention": Plan(
        {"Wqkv.weight": (0, _dbrx_qkv), "out_proj.weight": 1}, "out_proj", ("hidden_size", "num_key_value_heads")
    ),
    "DbrxExperts": Plan(
        {f"mlp.{name}": (0, lambda m: m.ffn_hidden_size) for name in ("w1", "v1", "w2")}, "", ("ffn_hidden_size",)
    ),
    "T5Attention": Plan(_weights(0, "q", "k", "v") | _weights(1, "o", "relative_attention_bias"), "o", ("n_heads",)),
    "T5DenseGatedActDense": Plan(_weights(0, "wi_0", "wi_1") | _weights(1, "wo"), ""),
}


def shard(model: nn.Module, layout: Layout, place: Place) -> None:
    """Keep this rank's part of `model`. Every rank still computes the logits, and so chooses the same tokens."""
    if layout.pp > 1:
        _keep_stage(model, layout.pp, place)
    if layout.tp > 1:
        for module in model.modules():
            plan = PLANS.get(type(module).__name__)
            if plan and (plan.heads is None or plan.heads(module) % layout.tp == 0):
                _keep_part(module, plan, layout.tp, place)


def _keep_part(module: nn.Module, plan: Plan, parts: int, place: Place) -> None:
    for name, weight in module.named_parameters():
        if name in plan.cuts:
            cut = plan.cuts[name]
            dim, sections = (cut, weight.shape[cut]) if isinstance(cut, int) else (cut[0], cut[1](module))
            weight.data = _slice(weight.data, dim, sections, parts, place.part)
    for path in plan.divided:
        owner, _, name = path.rpartition(".")
        setattr(module.get_submodule(owner), name, getattr(module.get_submodule(owner), name) // parts)
    summed = module.get_submodule(plan.summed)
    if place.part and getattr(summed, "bias", None) is not None:
        summed.bias.data.zero_()  # Or the sum would hold it once for each rank.
    summed.register_forward_hook(lambda _module, _inputs, output: dist.all_reduce(output, group=place.tensor_group))


def _slice(weight: Tensor, dim: int, sections: int | list[int], parts: int, part: int) -> Tensor:
    pieces = [section.unflatten(dim, (parts, -1)).select(dim, part) for section in weight.split(sections, dim)]
    return torch.cat(pieces, dim)


def _keep_stage(model: nn.Module, stages: int, place: Place) -> None:
    (layers,) = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    start, stop = (len(layers) * stage // stages for stage in (place.stage, place.stage + 1))
    del layers[stop:], layers[:start]
    for module in layers.modules():
        if hasattr(module, "layer_idx"):
            module.layer_idx -= start  # The KV cache reads its length from layer 0.

    def receive(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden = inputs[0].new_empty(inputs[0].shape)
        dist.recv(hidden, group=place.pipeline_group, group_src=place.stage - 1)
        return hidden, *inputs[1:]

    def pass_on(_layer: nn.Module, _inputs: object, hidden: Tensor) -> None:
        if place.stage < stages - 1:
            dist.send(hidden, group=place.pipeline_group, group_dst=place.stage + 1)
        dist.broadcast(hidden, group=place.pipeline_group, group_src=stages - 1)

    if place.stage:
        layers[0].register_forward_pre_hook(receive)
    layers[-1].register_forward_hook(pass_on)
