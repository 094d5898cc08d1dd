"""A miniature TensorRT-LLM checkout goes through the image, the build, the preparation and the launches."""

import shutil
from collections import Counter

import pytest
from harness import FIXTURES, git, made_up_gpus

from gpumatrix.store import paths

pytestmark = pytest.mark.slow

WEIGHTS = ["gpt2/pytorch_model.bin", "datasets/cimec/lambada/rows", "llama-3.2-models/Llama-3.2-1B/weights"]
GPT_SCRIPTS = ["build_gpt_engines.py", "generate_expected_gpt_output.py", "generate_xgrammar_tokenizer_info.py"]


class Miniature:
    def __init__(self, gpumatrix, folder, options, env):
        self.gpumatrix, self.options, self.env = gpumatrix, options, env
        self.source, self.models = folder / "TensorRT-LLM", folder / "models"
        shutil.copytree(FIXTURES / "miniature_checkout", self.source, ignore=shutil.ignore_patterns("__pycache__"))
        git(self.source, "init")
        self.commit()
        for name in [*WEIGHTS, "t5-small/weights"]:
            (self.models / name).parent.mkdir(parents=True)
            (self.models / name).write_text(name)
        (self.source / "tensorrt_llm/owner").write_text(str(self.source))  # It marks this checkout's copies.

    def commit(self):
        git(self.source, "add", "--all")
        git(self.source, "commit", "--allow-empty", "--message", "A commit")

    def run(self, *arguments, gpus=4):
        folders = ["--source", self.source, "--models", self.models]
        return self.gpumatrix("run", *arguments, *folders, *self.options, env=self.env, gpus=made_up_gpus(gpus))

    def copies(self):
        marks = paths.cache().glob("trees/tensorrt-llm-*/source/tensorrt_llm/owner")
        return sorted(mark.parents[1] for mark in marks if mark.read_text() == str(self.source))

    def calls(self):
        """The checkout's scripts that ran since the last look."""
        logs = [copy / "calls.log" for copy in self.copies() if (copy / "calls.log").exists()]
        calls = [line for log in logs for line in log.read_text().splitlines()]
        for log in logs:
            log.unlink()
        return calls


@pytest.fixture
def miniature(gpumatrix, runtime, tmp_path, request):
    env = {"GPUMATRIX_TRTLLM_BASE": request.getfixturevalue("builtin_image")} if runtime == "docker" else {}
    checkout = Miniature(gpumatrix, tmp_path, ["--runtime", runtime], env)
    yield checkout
    for copy in checkout.copies():
        shutil.rmtree(copy.parent)
        copy.parent.with_name(f"{copy.parent.name}.lock").unlink(missing_ok=True)


def statuses(result, session):
    return {name: launch["status"] for name, launch in result.launches(session).items()}


def test_every_launch_passes_and_a_second_run_builds_and_prepares_nothing(miniature):
    sessions = {
        "disagg-90-ucx": 8,
        "simple-90-mpi": 3,
        "executor-90-llama": 2,
        "encdec-90-t5": 1,
        "decoder-90-llama": 1,
    }
    before = sorted(miniature.source.rglob("*"))

    first = miniature.run(*sessions)

    assert first.code == 0, first
    assert {name: Counter(statuses(first, name).values())["passed"] for name in sessions} == sessions
    assert statuses(first, "executor-90-llama")["leader"] == "skipped"
    assert "5026255" in first.stdout
    calls = Counter(miniature.calls())
    assert calls["build_wheel.py 90-real --clean"] == calls["build_gpt_engines.py"] == 1
    assert (calls["generate_expected_llama_output.py"], calls["generate_test_lora_weights.py"]) == (1 + 2 + 4, 6)
    assert sorted(miniature.source.rglob("*")) == before

    second = miniature.run("disagg-90-ucx", "--only", "gpt-symmetric-2", "--only", "spawn")
    assert second.code == 0, second
    assert miniature.calls() == []

    skipping = miniature.run("disagg-90-ucx", "--tag", "gpt", "--env", "MINIATURE_SKIPS=1")
    assert skipping.code == 1, skipping
    assert skipping.launches("disagg-90-ucx")["gpt-symmetric-2"]["cause"] == "nothing-ran"


def test_a_small_host_prepares_and_runs_what_fits_and_a_new_commit_prepares_again(miniature):
    result = miniature.run("disagg-90-mpi", gpus=2)

    assert result.code == 3, result
    assert Counter(statuses(result, "disagg-90-mpi").values()) == {"passed": 1, "skipped": 6}
    assert miniature.calls() == ["build_wheel.py 90-real --clean", *GPT_SCRIPTS]

    (miniature.source / "README.md").write_text("Changed.")
    miniature.commit()
    assert miniature.run("disagg-90-mpi", "--tag", "gpt").code == 0
    assert miniature.calls() == ["build_wheel.py 90-real", *GPT_SCRIPTS]

    assert miniature.run("simple-80-mpi", "--build-only").code == 0
    assert miniature.calls() == ["build_wheel.py 80-real --clean"]
    assert len(miniature.copies()) == 2


def test_a_build_that_left_ucx_out_fails_before_any_preparation(miniature):
    (miniature.source / "cpp/tensorrt_llm/ucx_wrapper.cpp").unlink()
    miniature.commit()

    result = miniature.run("disagg-90-ucx")

    assert result.code == 4, result
    assert "libtensorrt_llm_ucx_wrapper.so" in result.stdout + result.stderr
    assert miniature.calls() == ["build_wheel.py 90-real --clean"]
