"""Disaggregated serving: some ranks prefill, the KV cache crosses the transport, and other ranks decode."""

from dataclasses import replace

import pytest
from checks import assert_as_one_process
from engines.interface import Layout, Sampling
from families import QUESTION, SOYER
from mpi4py import MPI

PROMPTS, TOKENS = [SOYER, QUESTION], 10
ONE, TP2, PP2 = Layout(), Layout(tp=2), Layout(pp=2)
PAIRS = [(ONE, ONE), (TP2, TP2), (TP2, ONE), (ONE, TP2), (TP2, PP2), (PP2, TP2)]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: "-to-".join(f"tp{side.tp}pp{side.pp}" for side in pair))
def test_handoff(engine, checkpoint, pair, record_property):
    context, generation = (replace(side, dtype=checkpoint.dtype) for side in pair)

    outputs = engine.handoff(checkpoint, context, generation, PROMPTS, Sampling(TOKENS))

    if MPI.COMM_WORLD.rank == 0:
        assert_as_one_process(checkpoint, PROMPTS, outputs, TOKENS, record_property)
