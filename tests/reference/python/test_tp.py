"""Build for TP 2 in spawned workers, save, and load again in new ones."""

from dataclasses import replace

import engines
import pytest
import workers
from checks import assert_as_one_process, assert_sharded, greedy, plain_layout
from families import QUESTION, SOYER

PROMPTS, TOKENS = [SOYER, QUESTION], 10


@pytest.mark.parametrize("sharding", ["explicit", "automatic"])
def test_build_save_load(engine, checkpoint, sharding, tmp_path, record_property):
    layout = replace(plain_layout(checkpoint, tp=2), sharding=sharding)

    with workers.pool(layout.ranks) as on_each:
        shares = on_each(lambda: engines.current().build_rank(checkpoint, layout, tmp_path))
    record_property("largest_share", round(max(share.held / share.whole for share in shares), 3))
    assert_sharded(shares, layout.ranks)

    with engine.open_built(checkpoint, layout, tmp_path) as model:
        outputs = greedy(model, PROMPTS, TOKENS)
    assert_as_one_process(checkpoint, PROMPTS, outputs, TOKENS, record_property)
