"""Loads, quantises and saves one rank's part of a transformers model."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_model, save_model

from engines import torch_job, torch_sharding
from engines.interface import Layout, Share
from engines.torch_job import Place

transformers.logging.disable_progress_bar()

WEIGHT_BITS = {"int8_wo": torch.int8, "int4_wo": torch.int4}


def load(folder: Path, layout: Layout, place: Place) -> Any:
    """This rank's part of the whole model in `folder`."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if layout.sharding == "automatic":
        from transformers.distributed import DistributedConfig

        plan = DistributedConfig(tp_size=layout.tp)
        return _auto(config).from_pretrained(folder, distributed_config=plan, **_options(layout))
    model = _auto(config).from_pretrained(folder, **_options(layout))
    torch_sharding.shard(model, layout, place)
    model.to(torch_job.device())
    if layout.quantization in WEIGHT_BITS:
        from engines.torch_quantization import quantize_weights

        quantize_weights(model, WEIGHT_BITS[layout.quantization])
    return model


def save(model: Any, folder: Path, layout: Layout, place: Place) -> None:
    """Every rank must call it: transformers gathers an automatically sharded model to write it."""
    if layout.sharding == "automatic":
        model.save_pretrained(folder)
        return
    save_model(model, _shard_file(folder, place))
    if (place.part, place.stage) == (0, 0):
        model.config.save_pretrained(folder)


def load_saved(folder: Path, layout: Layout, place: Place) -> Any:
    if layout.sharding == "automatic":
        return load(folder, layout, place)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = _auto(config).from_config(config, **_options(layout)).eval()
    torch_sharding.shard(model, layout, place)
    load_model(model, _shard_file(folder, place))
    return model.to(torch_job.device())


def share(model: Any) -> Share:
    """Counted in elements."""
    with torch.device("meta"):
        whole = type(model)(model.config).num_parameters()
    local = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters()]
    quantized = [weight for weight in local if hasattr(weight, "qdata")]
    return Share(sum(map(torch.numel, local)), whole, sum(map(torch.numel, quantized)))


def _shard_file(folder: Path, place: Place) -> str:
    return str(folder / f"stage{place.stage}-part{place.part}.safetensors")


def _auto(config: Any) -> Any:
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _options(layout: Layout) -> dict[str, Any]:
    # As the oracle, this engine takes the plain kernels, which exist for every dtype, shape and GPU.
    return {"dtype": getattr(torch, layout.dtype), "attn_implementation": "eager", "experts_implementation": "eager"}
