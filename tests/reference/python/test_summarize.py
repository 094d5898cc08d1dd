"""Large layouts and quantisation. A launch selects the cases that have its number of ranks."""

from dataclasses import replace

import engines
import pytest
from checks import TOLERANCE, assert_sharded, assert_varied, greedy, logit_errors
from engines.interface import Layout
from families import (
    PRETRAINED_SUMMARIZERS,
    QUANTIZED_ROUGE1_THRESHOLD,
    QUESTION,
    ROUGE1_THRESHOLD,
    SOYER,
    SUMMARIZE_LAYOUTS,
    session_family,
)

TOKENS = 10


def rouge_cases():
    cases = PRETRAINED_SUMMARIZERS
    if engines.current().real_checkpoints:
        cases = [(real, layout) for real in session_family().real for layout in SUMMARIZE_LAYOUTS]
    return [pytest.param(checkpoint, layout, id=f"{checkpoint.folder}-{layout}") for checkpoint, layout in cases]


@pytest.mark.parametrize(("summarizer", "layout"), rouge_cases())
def test_rouge(engine, summarizer, layout, record_property):
    from mpi4py import MPI

    score = engine.rouge1(summarizer, layout)
    if MPI.COMM_WORLD.rank == 0:
        record_property("rouge1", round(score, 1))
        assert score > (QUANTIZED_ROUGE1_THRESHOLD if layout.quantization else ROUGE1_THRESHOLD)


@pytest.mark.parametrize("layout", SUMMARIZE_LAYOUTS, ids=str)
def test_matches_unsharded(engine, checkpoint, layout, record_property):
    with engine.open(checkpoint, layout) as model:
        if model is None:
            return
        # Rounding changes which token wins, so all models are made to decode the same ones.
        tokens = varied_tokens(engine, checkpoint)
        actual, shares = model.logits(SOYER, tokens), model.shares()

    # Four bits move the logits as far as a small bug would, so those are compared with four bits.
    oracle = replace(layout, tp=1) if layout.quantization == "int4_wo" else Layout()
    error = typical_error(actual, unsharded_logits(engine, checkpoint, oracle, tokens))
    record_property("logit_error", float(f"{error:.2g}"))
    assert error < TOLERANCE[layout.quantization or layout.dtype], f"logits differ by {error:.2g}"
    # A model that silently stayed in float32 would meet every tolerance.
    assert layout.quantization or error > TOLERANCE["float32"], f"the model did not run in {layout.dtype}"
    assert_sharded(shares, layout.ranks)

    if layout.quantization in ("int8_wo", "int4_wo"):
        record_property("fraction_quantized", round(shares[0].quantized / shares[0].held, 3))
        assert all(share.quantized for share in shares), "no weight was quantised"


def test_int8_kv_cache_is_used(engine, checkpoint):
    """A cache that silently stayed in full precision would meet every tolerance."""
    tokens = varied_tokens(engine, checkpoint)
    plain, quantized = (unsharded_logits(engine, checkpoint, Layout(quantization=q), tokens) for q in (None, "int8_kv"))
    assert logit_errors(quantized, plain)[1:].min() > TOLERANCE["float32"]


def varied_tokens(engine, checkpoint):
    with engine.open(checkpoint, Layout()) as whole:
        outputs = greedy(whole, [SOYER, QUESTION], TOKENS)
    assert_varied(outputs)
    return outputs[0].tokens


def unsharded_logits(engine, checkpoint, layout, tokens):
    with engine.open(checkpoint, layout) as whole:
        return whole.logits(SOYER, tokens)


def typical_error(actual, expected):
    """The median over the steps: rounding sends an odd token to another expert, while a fault spoils them all."""
    return logit_errors(actual, expected).median().item()
