"""How the `tensorrt_llm` engine drives upstream's command-line tools, with stand-ins that note their arguments."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

SUITES = Path(__file__).parents[2] / "reference/python"
TOOL = """#!{python}
import json, os, sys
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps([os.path.basename(sys.argv[0]), *sys.argv[1:]]), file=calls)
print(os.environ.get("TOOL_PRINTS", ""))
if "PMIX_RANK" in os.environ or os.environ.get("FAILING_TOOL") == os.path.basename(sys.argv[0]):
    sys.exit("out of memory")
"""


class Bench:
    def __init__(self, root):
        self.root = root
        self.tools = importlib.import_module("engines.trtllm_tools")
        self.layout = importlib.import_module("engines.interface").Layout
        self.dbrx = importlib.import_module("families").FAMILIES["dbrx"].real[0]

    def calls(self):
        """The tools that ran since the last look."""
        log = self.root / "calls"
        calls = [json.loads(line) for line in log.read_text().splitlines()]
        log.write_text("")
        return calls

    def builds(self, **layout):
        self.tools.saved_engine(self.dbrx, self.layout(**layout))
        return bool(self.calls())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    tool = TOOL.format(python=sys.executable)
    files = {
        "calls": "",
        "models/dbrx-base/config.json": '{"model_type": "dbrx"}',
        "tensorrt_llm/__init__.py": "",
        "tensorrt_llm/libs/libtensorrt_llm.so": "",
        "tensorrt_llm-1.2.1.dist-info/METADATA": "Name: tensorrt_llm\nVersion: 1.2.1\n",
        "examples/models/contrib/dbrx/convert_checkpoint.py": tool,
        "bin/trtllm-build": tool,
        "bin/mpirun": tool,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    folders = {"CALLS": "calls", "SUITE_MODELS": "models", "SUITE_CACHE": "cache"}
    for variable, name in folders.items():
        monkeypatch.setenv(variable, str(tmp_path / name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("GPUMATRIX_SM", "90")
    monkeypatch.setenv("PMIX_RANK", "0")  # The tools fail if they inherit it.
    monkeypatch.syspath_prepend(SUITES)
    monkeypatch.syspath_prepend(tmp_path)
    return Bench(tmp_path)


def test_an_engine_is_reused_only_while_all_that_made_it_is_the_same(bench, monkeypatch):
    assert bench.builds(tp=4)
    assert not bench.builds(tp=4)
    assert bench.builds(tp=8)
    monkeypatch.setenv("GPUMATRIX_SM", "80")
    assert bench.builds(tp=4)
    (bench.root / "tensorrt_llm/libs/libtensorrt_llm.so").write_text("built again")
    assert bench.builds(tp=4)
    (bench.root / "models/dbrx-base/model.safetensors").write_text("other weights")
    assert bench.builds(tp=4)
    assert not bench.builds(tp=4)


def test_an_unfinished_engine_is_built_again(bench, monkeypatch):
    monkeypatch.setenv("FAILING_TOOL", "trtllm-build")
    with pytest.raises(RuntimeError, match=r"(?s)trtllm-build .* failed with status 1.*out of memory"):
        bench.builds(tp=4)
    bench.calls()
    monkeypatch.delenv("FAILING_TOOL")
    assert bench.builds(tp=4)


def test_rouge_is_read_from_the_output_of_upstreams_recipe(bench, monkeypatch):
    monkeypatch.setenv("TOOL_PRINTS", "[TRT-LLM] [I]   rouge1: 26.8\n[TRT-LLM] [I]   rouge2: 7.5")

    assert bench.tools.rouge1(bench.dbrx, bench.layout(4, 2, "bfloat16", "int4_wo")) == 26.8

    convert, build, summarize = map(set, bench.calls())
    assert {"--tp_size=4", "--pp_size=2", "--workers=8", "--use_weight_only", "--weight_only_precision=int4"} < convert
    assert {"trtllm-build", "--max_input_len=924", "--moe_plugin=bfloat16", "--gemm_plugin=bfloat16"} < build
    assert {"mpirun", "8", "--test_trt_llm", "--max_ite=40", f"--rouge_dir={bench.root}/models/rouge"} < summarize
    assert not any((bench.root / "cache").iterdir())


def test_no_score_is_no_pass(bench):
    with pytest.raises(RuntimeError, match="printed no ROUGE-1"):
        bench.tools.rouge1(bench.dbrx, bench.layout(tp=8))
