"""Generation at TP 2, or on as many ranks as the checkpoint needs. One case runs under mpirun, the others alone."""

import asyncio
from contextlib import suppress

import pytest
from checks import assert_as_one_process, assert_sharded, greedy, plain_layout
from engines.interface import Unsupported
from families import SOYER
from mpi4py import MPI

PROMPTS, TOKENS = ["deep learning", SOYER], 4


def check_generation(engine, checkpoint, record_property):
    layout = plain_layout(checkpoint, tp=2)
    with engine.open(checkpoint, layout) as model:
        if model is None:
            return
        outputs = greedy(model, PROMPTS, TOKENS)
        with suppress(Unsupported):  # The `tp` suite checks the shares of every engine.
            assert_sharded(model.shares(), layout.ranks)
    assert_as_one_process(checkpoint, PROMPTS, outputs, TOKENS, record_property)


def test_driven_from_rank_0(engine, checkpoint, record_property):
    assert MPI.COMM_WORLD.size > 1, "run this under mpirun"
    check_generation(engine, checkpoint, record_property)


def test_driven_from_parent(engine, checkpoint, record_property):
    assert MPI.COMM_WORLD.size == 1, "run this without mpirun"
    check_generation(engine, checkpoint, record_property)


def sync_stats(model):
    greedy(model, PROMPTS[:1], TOKENS)
    return model.stats()


async def async_stats(model):
    # TensorRT-LLM feeds asyncio only if its first generation happens inside the running loop.
    greedy(model, PROMPTS[:1], TOKENS)
    return [iteration async for iteration in model.stats_async()]


@pytest.mark.parametrize("interface", ["sync", "asyncio"])
def test_iteration_stats(engine, checkpoint, interface):
    engine.require_stats()
    with engine.open(checkpoint, plain_layout(checkpoint, tp=2)) as model:
        prompt_tokens = len(model.encode(PROMPTS[0]))
        iterations = sync_stats(model) if interface == "sync" else asyncio.run(async_stats(model))

    assert len(iterations) >= 2
    prefill, decode = iterations[:2]
    assert decode.number == prefill.number + 1
    assert (prefill.context_tokens, prefill.generation_requests) == (prompt_tokens, 0)
    assert (decode.context_tokens, decode.generation_requests) == (0, 1)
    assert prefill.used_kv_blocks == 1
    assert prefill.gpu_memory > 0
    assert prefill.cpu_memory is None or prefill.cpu_memory > 0
