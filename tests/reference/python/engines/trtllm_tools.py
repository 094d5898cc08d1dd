"""Runs TensorRT-LLM's command-line tools: its converters, trtllm-build and summarize.py."""

import json
import os
import re
import shlex
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from families import Checkpoint
from saved import fingerprint, reuse_or_make

import engines
from engines.interface import Layout

MAX_BATCH, MAX_INPUT, MAX_OUTPUT = 8, 256, 256
KV_CACHE_TOKENS = MAX_BATCH * (MAX_INPUT + MAX_OUTPUT)  # By default one model takes nearly all of a GPU's memory.

# By the model_type in a checkpoint's config.json: the converter's folder under examples/models.
CONVERTERS = {
    "gpt2": "core/gpt",
    "llama": "core/llama",
    "mixtral": "core/llama",
    "dbrx": "contrib/dbrx",
    "t5": "core/enc_dec",
}
# A tool that inherited these would take itself for a rank of our job.
JOB_VARIABLES = re.compile(r"(OMPI|PMIX|PRTE)_.*|RANK|LOCAL_RANK|WORLD_SIZE")

Options = dict[str, object]


def model_folder(checkpoint: Checkpoint) -> Path:
    return engines.models_root() / checkpoint.folder


def model_config(checkpoint: Checkpoint) -> dict:
    return json.loads((model_folder(checkpoint) / "config.json").read_text())


def is_encoder_decoder(checkpoint: Checkpoint) -> bool:
    return bool(model_config(checkpoint).get("is_encoder_decoder"))


def saved_engine(checkpoint: Checkpoint, layout: Layout, beams: int = 1) -> Path:
    """An engine for generation. An encoder-decoder model has two, in `encoder` and `decoder`."""
    parts = _generation_parts(checkpoint, layout, beams)
    return reuse_or_make(
        engines.cache_root() / "engines",
        partial(_convert_and_build, checkpoint, layout, parts),
        model=[checkpoint.folder, fingerprint(model_folder(checkpoint))],
        # A checkout changes long before its version number does, and each build writes the libraries anew.
        version=[version("tensorrt_llm"), fingerprint(_package() / "libs")],
        sm=os.environ.get("GPUMATRIX_SM"),
        options=[layout, parts],
    )


def rouge1(checkpoint: Checkpoint, layout: Layout) -> float:
    """Upstream's recipe for DBRX. Each engine is as large as the model and is used once, so none is kept."""
    options: Options = {"max_batch_size": 8, "max_input_len": 924, "max_seq_len": 1024, "moe_plugin": layout.dtype}
    models = engines.models_root()
    engines.cache_root().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=engines.cache_root()) as folder:
        _convert_and_build(checkpoint, layout, {"": options}, Path(folder))
        output = _run(
            ["mpirun", "-n", str(layout.ranks), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
            [sys.executable, str(_examples() / "summarize.py")],
            _flags({"test_trt_llm": True, "engine_dir": folder, "hf_model_dir": model_folder(checkpoint)}),
            _flags({"batch_size": 8, "max_ite": 40, "dataset_dir": models / "datasets", "rouge_dir": models / "rouge"}),
        )
    score = re.search(r"\brouge1 ?: (\d+(?:\.\d+)?)", output)
    if not score:
        raise RuntimeError("summarize.py succeeded, but printed no ROUGE-1 score")
    return float(score[1])


def _generation_parts(checkpoint: Checkpoint, layout: Layout, beams: int) -> dict[str, Options]:
    """trtllm-build's options for each subfolder of a converted checkpoint."""
    common: Options = {"max_batch_size": MAX_BATCH, "max_beam_width": beams, "max_input_len": MAX_INPUT}
    if not is_encoder_decoder(checkpoint):
        return {"": common | {"max_seq_len": MAX_INPUT + MAX_OUTPUT}}
    # T5's relative attention has no fused kernel.
    common |= {"context_fmha": "disable", "moe_plugin": "disable", "bert_attention_plugin": layout.dtype}
    return {
        "encoder": common | {"paged_kv_cache": "disable"},
        "decoder": common | {"max_input_len": 1, "max_seq_len": 1 + MAX_OUTPUT, "max_encoder_input_len": MAX_INPUT},
    }


def _convert_and_build(checkpoint: Checkpoint, layout: Layout, parts: dict[str, Options], folder: Path) -> None:
    common: Options = {"gpt_attention_plugin": layout.dtype, "gemm_plugin": layout.dtype, "workers": layout.ranks}
    with TemporaryDirectory(dir=folder) as converted:
        _convert(checkpoint, layout, converted)
        for part, options in parts.items():
            folders: Options = {"checkpoint_dir": Path(converted, part), "output_dir": folder / part}
            _run(["trtllm-build"], _flags(folders | common | options))


def _convert(checkpoint: Checkpoint, layout: Layout, folder: str) -> None:
    kind = model_config(checkpoint)["model_type"]
    if kind not in CONVERTERS:
        raise ValueError(f"no converter is known for model type {kind!r}; add it to CONVERTERS in {__file__}")
    options: Options = {"model_dir": model_folder(checkpoint), "output_dir": folder, "dtype": layout.dtype}
    options |= {"tp_size": layout.tp, "pp_size": layout.pp}
    options |= {"model_type": kind} if is_encoder_decoder(checkpoint) else {"workers": layout.ranks}
    options |= {
        None: {},
        "int8_wo": {"use_weight_only": True, "weight_only_precision": "int8"},
        "int4_wo": {"use_weight_only": True, "weight_only_precision": "int4"},
        "int8_kv": {"int8_kv_cache": True, "calib_dataset": engines.models_root() / "datasets/ccdv/cnn_dailymail"},
    }[layout.quantization]
    _run([sys.executable, str(_examples() / "models" / CONVERTERS[kind] / "convert_checkpoint.py")], _flags(options))


def _package() -> Path:
    return Path(find_spec("tensorrt_llm").origin).parent


def _examples() -> Path:
    """A package that was built here lies in its checkout. For a prebuilt one, gpumatrix sets the variable."""
    return Path(os.environ.get("LLM_ROOT") or _package().parent) / "examples"


def _flags(options: Options) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]


def _run(*pieces: list[str]) -> str:
    """Gives the output, and shows it as it comes, since a step can take an hour."""
    command = [word for piece in pieces for word in piece]
    env = {name: value for name, value in os.environ.items() if not JOB_VARIABLES.fullmatch(name)}
    print("+", shlex.join(command), flush=True)
    lines = []
    with subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise RuntimeError(f"`{shlex.join(command)}` failed with status {process.returncode}:\n{''.join(lines[-20:])}")
    return "".join(lines)
