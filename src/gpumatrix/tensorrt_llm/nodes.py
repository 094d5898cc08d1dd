"""Turns an entry's pytest launch into one on several nodes, started as upstream's CI starts it."""

import json
import shlex
from collections.abc import Sequence

from gpumatrix.frameworks.globs import skip_patterns
from gpumatrix.manifest.placeholders import literal
from gpumatrix.tensorrt_llm.launches import Made, Table

LAUNCHER = "tensorrt_llm/llmapi/trtllm-llmapi-launch"
NEVER_RUN = "launches on several nodes have never run with the real TensorRT-LLM"
_REPORT = "{out}/pytest.xml"
_ONLY_FOR_PYTEST = ("pytest", "filter", "test-timeout")


def on_nodes(made: Made, nodes: int) -> Made:
    """With a rank for each GPU. It is a command, since a `pytest` launch expects every rank to run the tests."""
    single = made.launch
    launch = {key: value for key, value in single.items() if key not in _ONLY_FOR_PYTEST}
    launch |= {
        "command": f"python3 -m gpumatrix_trtllm_nodes --note {shlex.quote(NEVER_RUN)}",
        "args": [f"--launcher={{source}}/{LAUNCHER}", f"--report={_REPORT}", "--", *_pytest_arguments(made)],
        "junit": [_REPORT],
        "nodes": nodes,
        "ranks": single["gpus"],
        "exclusive": True,  # two launchers on one node may choose the same port
    }
    return Made(launch, made.waivers)


def _pytest_arguments(made: Made) -> list[str]:
    launch = made.launch
    arguments = [f"{{source}}/{launch['pytest']}", *launch["args"]]
    if "filter" in launch:
        arguments += ["-k", launch["filter"]]
    if skipped := _skipped_tests(made.waivers):
        arguments.append(f"--waived={literal(json.dumps(skip_patterns(skipped)))}")
    return arguments


def _skipped_tests(waivers: Sequence[Table]) -> dict[str, str]:
    """gpumatrix cannot skip a test within a command, so pytest is told of these."""
    return {each["test"]: each["reason"] for each in waivers if "test" in each and each["action"] == "skip"}
