"""How well a list with the shape of TensorRT-LLM's `l0_dgx_h100` uses eight made-up GPUs, in containers."""

import json
import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import ROOT, Row, gpumatrix, ratio_row, record, run

FIXTURES = ROOT / "tests/runner/fixtures"
ENTRIES, SHORTEST, LONGEST = 136, 6, 30  # seconds
TESTS = """
import pytest, socket, time

@pytest.mark.parametrize("entry", {entries})
def test_sleeps(entry):
    with socket.create_server(("127.0.0.1", {port})):
        time.sleep(int(entry.partition("_")[2]))
"""
BLOCK = "- condition: {{ranges: {{system_gpu_count: {{eq: {gpus}}}}}, wildcards: {{gpu: '*h100*'}}}}\n  tests:\n"


def _write_list(checkout: Path) -> tuple[int, int]:
    """A quarter of the entries take 2 GPUs, and two thirds a fixed port. Returns their seconds and GPU-seconds."""
    chance = random.Random(0)
    seconds = [chance.randint(SHORTEST, LONGEST) for _ in range(ENTRIES)]
    names = [f"{number}_{each}" for number, each in enumerate(seconds)]
    gpus = [4 if number % 4 else 2 for number in range(ENTRIES)]
    files = [f"{'disaggregated' if number % 3 else 'accuracy'}/test_sleeps.py" for number in range(ENTRIES)]
    defs = checkout / "tests/integration/defs"
    for file, port in (("accuracy/test_sleeps.py", 0), ("disaggregated/test_sleeps.py", 8000)):
        (defs / file).write_text(TESTS.format(entries=names, port=port))
    ids = [f"{file}::test_sleeps[{name}]" for file, name in zip(files, names, strict=True)]
    (defs / ".test_durations").write_text(json.dumps(dict(zip(ids, seconds, strict=True))))
    text = "l0_sleeps:\n"
    for count in (2, 4):
        text += BLOCK.format(gpus=count)
        text += "".join(f"  - {test}\n" for test, own in zip(ids, gpus, strict=True) if own == count)
    (checkout / "tests/integration/test_lists/test-db/l0_sleeps.yml").write_text(text)
    return sum(seconds), sum(time * count for time, count in zip(seconds, gpus, strict=True))


def _built_in_image(scratch: Path) -> str:
    (scratch / "gpumatrix.toml").write_text('suites.s.launches = { name = "a", command = "true" }')
    gpumatrix("run", "s", "--runtime", "docker", "--out", scratch / "image", cwd=scratch)
    return str(record(scratch / "image", "s")["machine"]["image"].split()[0])


def upstream_list(scratch: Path) -> Iterator[Row]:
    checkout = shutil.copytree(FIXTURES / "miniature_checkout", scratch / "checkout")
    in_turn, gpu_seconds = _write_list(checkout)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, checkout)
    gpus = [{"uuid": f"GPU-{number:04}", "name": "NVIDIA H100", "sm": 90, "memory": 81559} for number in range(8)]
    (scratch / "gpus.json").write_text(json.dumps(gpus))
    env = {"FAKE_GPUS": str(scratch / "gpus.json"), "PYTHONPATH": str(FIXTURES / "fakes")}
    options = ("--source", checkout, "--wheel", next(scratch.glob("*.whl")), "--image", _built_in_image(scratch))
    command = ("run", "l0_sleeps", *options, "--runtime", "docker", "--out", scratch / "out")
    gpumatrix(*command, "--build-only", env=env)
    seconds = gpumatrix(*command, env=env).seconds
    launches = record(scratch / "out", "l0_sleeps")["launches"]
    held = sum(launch["seconds"] * len(launch["gpus"]) for launch in launches)
    yield ratio_row("GPU-seconds held by a list of 136 entries", held, gpu_seconds, "the tests' own", 1.1)
    yield ratio_row("the time of that list on 8 GPUs", seconds, in_turn, "its tests in turn", 0.5)
