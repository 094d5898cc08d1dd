"""The comparisons that the model suites share."""

import math

import engines
from engines.interface import Layout, Sampling

# The largest relative error in a step's logits, by the least precise thing in the layout.
TOLERANCE = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.06, "int8_kv": 0.05, "int8_wo": 0.05, "int4_wo": 0.01}


def plain_layout(checkpoint, tp=1):
    return Layout(tp=max(tp, checkpoint.min_tp), dtype=checkpoint.dtype)


def greedy(model, prompts, max_tokens):
    """One output for each prompt, from one batch."""
    return [output for (output,) in model.generate(prompts, [Sampling(max_tokens)] * len(prompts))]


def logit_errors(actual, expected):
    """The relative error at each step."""
    assert actual.shape == expected.shape
    assert actual.isfinite().all(), "the logits are not finite"
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_complete(checkpoint, prompt, output, max_tokens):
    """It has every token, and upstream's text where that is known."""
    assert len(output.tokens) == max_tokens, f"{len(output.tokens)} tokens of {max_tokens} for {prompt!r}"
    for (known_prompt, known_tokens), text in checkpoint.texts.items():
        if (known_prompt, known_tokens) == (prompt, max_tokens):
            assert output.text.strip(" ") == text
        elif known_prompt == prompt and known_tokens > max_tokens:
            assert output.text.strip() and text.startswith(output.text.strip(" "))


def assert_same(actual, expected, dtype):
    """Compare two greedy outputs. Gives the worst error in their logits, or NaN if the engine gives none."""
    assert actual.tokens == expected.tokens, f"tokens differ: {actual.text!r}, not {expected.text!r}"
    if expected.logits is None:
        return math.nan
    error = logit_errors(actual.logits, expected.logits).max().item()
    assert error < TOLERANCE[dtype], f"logits differ by {error:.2g}"
    return error


def assert_varied(outputs):
    """A model that ignores its input agrees with itself however it is broken."""
    assert len({tuple(output.tokens) for output in outputs}) == len(outputs), "different prompts gave the same tokens"
    assert any(len(set(output.tokens)) > 1 for output in outputs), "the model only repeats one token"


def assert_as_one_process(checkpoint, prompts, outputs, max_tokens, record_property):
    """Compare with upstream's texts if there are any, else with the unsharded model."""
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_complete(checkpoint, prompt, output, max_tokens)
    assert_varied(outputs)
    # A model that no one GPU holds has no unsharded self to compare with.
    if checkpoint.min_tp > 1 or all((prompt, max_tokens) in checkpoint.texts for prompt in prompts):
        return
    with engines.current().open(checkpoint, plain_layout(checkpoint)) as whole:
        expected = greedy(whole, prompts, max_tokens)
    error = max(assert_same(*pair, checkpoint.dtype) for pair in zip(outputs, expected, strict=True))
    if not math.isnan(error):
        record_property("logit_error", float(f"{error:.2g}"))


def assert_sharded(shares, ranks):
    """A model that silently stayed whole gives the right answers too."""
    assert len(shares) == ranks
    for rank, share in enumerate(shares):
        # Embeddings, norms and routers are on every rank.
        held = share.held / share.whole
        assert 0.95 / ranks <= held <= 1 / ranks + 0.08, f"rank {rank} of {ranks} holds {held:.0%} of the weights"
