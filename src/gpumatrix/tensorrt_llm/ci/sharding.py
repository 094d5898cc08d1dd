"""Deals a stage's entries to its shards as upstream does: by pytest-split's `least_duration`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpumatrix.errors import UsageError
from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci.entries import Entry

FILE = "tests/integration/defs/.test_durations"


def shard_of(entries: Sequence[Entry], shard: int, shards: int, root: Path) -> set[str]:
    """The ids of that shard, which counts from 1."""
    nodes = {_node_id(entry): entry.id for entry in entries}
    recorded = _durations(root) if shards > 1 else {}
    known = {node: recorded[node] for node in nodes if node in recorded}
    usual = sum(known.values()) / len(known) if known else 1
    totals = [0.0] * shards
    own = set()
    for node in sorted(nodes, key=lambda node: (-known.get(node, usual), _as_printed(node))):
        lightest = totals.index(min(totals))
        totals[lightest] += known.get(node, usual)
        if lightest == shard - 1:
            own.add(nodes[node])
    return own


def _node_id(entry: Entry) -> str:
    return f"test_unittests.py::test_unittests_v2[{entry.id}]" if entry.is_unit else entry.id


def _as_printed(node: str) -> str:
    """pytest-split breaks a tie by the item's text, which has neither its file nor its class."""
    name, bracket, parameters = node.partition("[")
    return f"{name.rpartition('::')[2]}{bracket}{parameters}>"


def _durations(root: Path) -> dict[str, float]:
    try:
        recorded: dict[str, Any] = dict(json.loads(text_of(root / FILE) or "{}"))
        return {node: float(seconds) for node, seconds in recorded.items()}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{root / FILE}, which decides the shards, is damaged ({error}); restore it") from None
