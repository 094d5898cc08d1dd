"""TensorRT engines that each rank builds for itself, through TensorRT-LLM's Python API."""

import math
from pathlib import Path

import tensorrt_llm
import torch
from families import Checkpoint
from mpi4py import MPI
from tensorrt_llm._ipc_utils import can_access_peer
from tensorrt_llm.functional import AllReduceParams, AllReduceStrategy
from tensorrt_llm.models import LLaMAConfig, LLaMAForCausalLM
from tensorrt_llm.plugin.plugin import current_all_reduce_helper
from tensorrt_llm.runtime import Session

from engines.interface import Layout, Share, Strategy, Unsupported
from engines.trtllm_tools import MAX_BATCH, MAX_INPUT, MAX_OUTPUT, model_folder

WORLD = MPI.COMM_WORLD
STRATEGIES = {
    "ring": AllReduceStrategy.NCCL,
    "oneshot": AllReduceStrategy.ONESHOT,
    "twoshot": AllReduceStrategy.TWOSHOT,
}


def allreduce(values: torch.Tensor, strategy: Strategy, times: int) -> torch.Tensor:
    mapping = _take_gpu(tp=WORLD.size)
    if strategy != "ring" and not all(WORLD.allgather(can_access_peer(mapping))):
        raise Unsupported("these GPUs have no peer access, so the plugin would fall back to NCCL")
    session = _allreduce_session(values, STRATEGIES[strategy], times, mapping)
    # The workspace holds only pointers into the buffers, which are freed with their last reference.
    buffers, workspace = current_all_reduce_helper().allocate_workspace(mapping, values.nbytes)
    result = torch.full_like(values, math.nan, device="cuda")
    inputs = {"values": values.cuda(), "all_reduce_workspace": workspace}
    stream = torch.cuda.current_stream()
    if not session.run(inputs=inputs, outputs={"result": result}, stream=stream.cuda_stream):
        raise RuntimeError("TensorRT could not run the all-reduce engine")
    stream.synchronize()
    WORLD.barrier()
    del buffers
    return result.cpu()


def _allreduce_session(
    values: torch.Tensor, strategy: AllReduceStrategy, times: int, mapping: tensorrt_llm.Mapping
) -> Session:
    dtype = str(values.dtype).removeprefix("torch.")
    builder = tensorrt_llm.Builder()
    network = builder.create_network()
    network.plugin_config.set_nccl_plugin(dtype)
    with tensorrt_llm.net_guard(network):
        total = tensorrt_llm.Tensor(name="values", shape=values.shape, dtype=tensorrt_llm.str_dtype_to_trt(dtype))
        current_all_reduce_helper().set_workspace_tensor(mapping)
        for _ in range(times):
            total = tensorrt_llm.functional.allreduce(
                total, mapping.tp_group, all_reduce_params=AllReduceParams(strategy=strategy)
            )
        total.mark_output("result", dtype)
    engine = builder.build_engine(network, builder.create_builder_config(precision=dtype))
    if engine is None:
        raise RuntimeError("TensorRT could not build the all-reduce engine; its log says why")
    return Session.from_serialized_engine(engine)


def build_rank(checkpoint: Checkpoint, layout: Layout, folder: Path) -> Share:
    """Llama's classes serve Mixtral too."""
    source, mapping = str(model_folder(checkpoint)), _take_gpu(layout.tp, layout.pp)
    model = LLaMAForCausalLM.from_hugging_face(source, dtype=layout.dtype, mapping=mapping)
    # A model made from a configuration has shapes and no weights.
    whole = LLaMAForCausalLM(LLaMAConfig.from_hugging_face(source, dtype=layout.dtype))
    share = Share(held=_elements(model), whole=_elements(whole))
    config = tensorrt_llm.BuildConfig(
        max_batch_size=MAX_BATCH, max_input_len=MAX_INPUT, max_seq_len=MAX_INPUT + MAX_OUTPUT, strongly_typed=True
    )
    tensorrt_llm.build(model, config).save(str(folder))
    return share


def _elements(model: LLaMAForCausalLM) -> int:
    return sum(math.prod(parameter.shape) for _, parameter in model.named_parameters())


def _take_gpu(tp: int, pp: int = 1) -> tensorrt_llm.Mapping:
    torch.cuda.set_device(WORLD.rank)
    return tensorrt_llm.Mapping(
        world_size=WORLD.size, rank=WORLD.rank, gpus_per_node=WORLD.size, tp_size=tp, pp_size=pp
    )
