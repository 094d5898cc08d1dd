"""Generation from one process. The cases are independent, and run under pytest-xdist."""

from concurrent.futures import Future
from difflib import SequenceMatcher
from itertools import pairwise
from threading import Thread

import pytest
from checks import assert_complete, assert_same, assert_varied, greedy, plain_layout
from engines.interface import Sampling
from families import ALPHABET, BEAM_PROMPT, QUESTION, SOYER


@pytest.fixture
def open_model(engine, checkpoint):
    return lambda **options: engine.open(checkpoint, plain_layout(checkpoint), **options)


def test_single(open_model, checkpoint):
    requests = [(ALPHABET, 4), (ALPHABET, 8), (SOYER, 10), (QUESTION, 10)]
    with open_model() as model:
        outputs = [greedy(model, [prompt], max_tokens)[0] for prompt, max_tokens in requests]

    for (prompt, max_tokens), output in zip(requests, outputs, strict=True):
        assert_complete(checkpoint, prompt, output, max_tokens)
    assert outputs[0].tokens == outputs[1].tokens[:4]
    assert_varied(outputs[1:])


def test_batch(open_model, checkpoint):
    requests = [(ALPHABET, 4), (ALPHABET, 8), (SOYER, 10)]
    prompts = [prompt for prompt, _ in requests] + [ALPHABET]
    samplings = [Sampling(max_tokens) for _, max_tokens in requests] + [Sampling(8, temperature=5.0, top_k=50, seed=1)]
    with open_model() as model:
        *batched, (sampled,) = model.generate(prompts, samplings)
        singles = [greedy(model, [prompt], max_tokens)[0] for prompt, max_tokens in requests]

    for (prompt, max_tokens), (output,), single in zip(requests, batched, singles, strict=True):
        assert_complete(checkpoint, prompt, output, max_tokens)
        assert_same(output, single, checkpoint.dtype)
    assert len(sampled.tokens) == 8
    assert sampled.tokens != singles[1].tokens, "the sampled request was decoded greedily"


def test_stream(open_model, checkpoint):
    with open_model() as model:
        (whole,) = greedy(model, [ALPHABET], 8)
        partials = list(model.stream(ALPHABET, Sampling(8)))

    assert_complete(checkpoint, ALPHABET, whole, 8)
    assert len(partials) > 1, f"the stream had {len(partials)} deliveries"
    for earlier, later in pairwise(partials):
        assert later[: len(earlier)] == earlier, "the stream took tokens back"
    assert partials[-1] == whole.tokens, f"the stream ended with {len(partials[-1])} tokens of 8"


def test_beams(open_model, checkpoint):
    with open_model(beams=2) as model:
        ((first, second),) = model.generate([BEAM_PROMPT], [Sampling(8, n=2, beams=2)])

    assert len(first.tokens) == len(second.tokens) == 8
    assert first.tokens != second.tokens
    assert first.score > second.score
    # Upstream's two texts resemble each other, so each beam must also be nearer to its own.
    for beam, own, other in zip((first, second), checkpoint.beams, reversed(checkpoint.beams), strict=False):
        assert similarity(beam.text, own) >= 0.8
        assert similarity(beam.text, own) > similarity(beam.text, other)


def similarity(text, expected):
    return SequenceMatcher(a=text.strip(), b=expected).ratio()


@pytest.mark.parametrize(
    ("invalid", "valid"),
    [
        pytest.param(Sampling(n=4, top_k=1, top_p=0.0), Sampling(n=4, temperature=0.8, top_k=5), id="greedy"),
        pytest.param(Sampling(n=4, beams=3), Sampling(n=3, beams=3), id="too-few-beams"),
    ],
)
def test_invalid_sampling(engine, invalid, valid):
    engine.check_sampling(valid)
    with pytest.raises(ValueError):
        engine.check_sampling(invalid)


def test_ipc_queue(engine):
    sent = [*range(10), None]
    received = Future()

    def receive(end):
        items = []
        while None not in items:
            message = end.get()
            items += message if isinstance(message, list) else [message]
        received.set_result(items)

    with engine.ipc_queue() as (sender, receiver):
        # Daemons, so that a queue that blocks fails the test and lets the process end.
        Thread(target=lambda: [sender.put(item) for item in sent], daemon=True).start()
        Thread(target=receive, args=[receiver], daemon=True).start()
        assert received.result(timeout=60) == sent
