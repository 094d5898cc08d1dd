"""Chained all-reduces, under mpirun with 2, 4 or 8 ranks."""

import functools

import pytest
import torch
from mpi4py import MPI

CHAIN = 5
RANK, RANKS = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


def contribution(rank, elements, dtype):
    """Values in [-1, 1], so that 8 ranks stay below float16's maximum.

    They are as fine as they can be while every partial sum is exact, so any order of adding gives the same bits.
    """
    steps = int(2 / torch.finfo(dtype).eps) // RANKS**2
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-steps, steps + 1, (elements,), generator=generator, dtype=torch.float32) / steps


@functools.lru_cache(maxsize=1)
def input_and_result(elements, dtype):
    total = sum(contribution(rank, elements, dtype) for rank in range(RANKS))
    return contribution(RANK, elements, dtype).to(dtype), total * RANKS ** (CHAIN - 1)


@pytest.mark.parametrize("strategy", ["ring", "oneshot", "twoshot"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("elements", [4480000, 4480, 64])
def test_allreduce(engine, elements, dtype, strategy):
    assert RANKS in (2, 4, 8), "run this under mpirun with 2, 4 or 8 ranks"
    values, expected = input_and_result(elements, getattr(torch, dtype))

    result = engine.allreduce(values, strategy, CHAIN)

    assert (result.dtype, result.shape) == (values.dtype, values.shape)
    # `expected` is finite and in float32, so an overflow cannot match it.
    wrong = (result.float() != expected).nonzero().flatten()
    if len(wrong):
        at = wrong[0]
        pytest.fail(f"{len(wrong)} of {elements} sums are wrong; element {at} is {result[at]}, not {expected[at]}")
