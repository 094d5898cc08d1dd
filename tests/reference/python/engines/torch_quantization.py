"""Quantised weights and KV caches, from torchao."""

import torch
from torch import Tensor, nn
from torchao.quantization import Int8Tensor, IntxWeightOnlyConfig, PerGroup, PerRow, quantize_
from transformers.cache_utils import Cache, QuantizedLayer

# Rounding these changes which expert or token is chosen, so they keep their precision.
UNQUANTIZED = ("lm_head", "router.layer")


def quantize_weights(model: nn.Module, bits: torch.dtype) -> None:
    """Reaches linear layers only: the experts of Mixtral and DBRX are bare parameters."""
    # Groups of 32 never straddle two shards, so a sharded model is rounded just as the whole one is.
    config = IntxWeightOnlyConfig(weight_dtype=bits, granularity=PerGroup(32))
    quantize_(model, config, lambda module, name: isinstance(module, nn.Linear) and not name.endswith(UNQUANTIZED))


def int8_kv_cache() -> Cache:
    return Cache(layer_class_to_replicate=_Int8Layer)


class _Int8Layer(QuantizedLayer):
    """transformers' own 8-bit back end is hqq, which once installed adds over a second to the start of every rank."""

    def __init__(self) -> None:
        super().__init__(nbits=8, residual_length=1)  # By default the latest 128 tokens stay unquantised.

    def _quantize(self, tensor: Tensor, axis: int) -> tuple[Tensor, torch.Size]:
        return Int8Tensor.from_hp(tensor.flatten(end_dim=-2), PerRow()), tensor.shape

    def _dequantize(self, quantized: tuple[Tensor, torch.Size]) -> Tensor:
        rows, shape = quantized
        return rows.dequantize().view(shape)
