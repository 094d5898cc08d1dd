"""The reference project's model suites pass as they are, and go red when the code under them is broken."""

import runpy
import shutil
from typing import NamedTuple

import pytest
from conftest import why_no_docker
from harness import ROOT

pytestmark = pytest.mark.slow


class Fault(NamedTuple):
    file: str
    good: str
    bad: str
    run: list[str]
    test: str
    message: str


FAULTS = {
    "wrong-addend": Fault(
        "engines/torch_job.py",
        "values = values.to(device(), copy=True)",
        "values = values.to(device(), copy=True); values[-1] += dist.get_rank()",
        ["allreduce-90", "--only", "ranks-2", "--filter", "64 and ring and float32"],
        "test_allreduce[64-float32-ring]",
        "1 of 64 sums are wrong; element 63",
    ),
    "stream-cut-short": Fault(
        "engines/torch_model.py",
        "for delivery in deliveries:",
        "for delivery in list(deliveries)[:-1]:",
        ["generate-90-llama", "--only", "single", "--filter", "test_stream"],
        "test_stream",
        "the stream ended with 7 tokens of 8",
    ),
    # Swapping every weight between two ranks changes nothing, so only the attention's output weights are.
    "swapped-shards": Fault(
        "engines/torch_sharding.py",
        "_slice(weight.data, dim, sections, parts, place.part)",
        "_slice(weight.data, dim, sections, parts, place.part ^ name.startswith('o_proj'))",
        ["tp-90-llama", "--filter", "explicit"],
        "test_build_save_load[explicit]",
        "tokens differ",
    ),
    "left-whole": Fault(
        "engines/torch_sharding.py",
        "plan = PLANS.get(type(module).__name__)",
        "plan = None",
        ["generate-90-gpt", "--only", "tp2-rank0"],
        "test_driven_from_rank_0",
        "holds 100% of the weights",
    ),
    # 1024 bytes are one block of one head's values: 16 tokens of 16 floats.
    "damaged-kv-block": Fault(
        "kvcache.py",
        "source.write(sent, data)",
        "source.write(sent, data[:-1024] + bytes(1024))",
        ["handoff-90-ucx-llama", "--filter", "tp2pp1-to-tp1pp1"],
        "test_handoff[tp2pp1-to-tp1pp1]",
        "differ",
    ),
    "ruined-weights": Fault(
        "engines/torch_quantization.py",
        "def quantize_weights(model: nn.Module, bits: torch.dtype) -> None:",
        "def quantize_weights(model, bits):\n    for weight in model.parameters(): weight.data = weight.data.flip(0)",
        ["summarize-90-dbrx", "--only", "rouge-2", "--filter", "int8_wo"],
        "test_rouge[flan-t5-small-tp2pp1-float32-int8_wo]",
        "> 20.0",
    ),
    "echoed-prompt": Fault(
        "engines/torch_engine.py",
        "summaries.rouge1(answers)",
        "summaries.rouge1(summaries.prompts())",
        ["summarize-90-dbrx", "--only", "rouge-2", "--filter", "int8_wo"],
        "test_rouge[flan-t5-small-tp2pp1-float32-int8_wo]",
        "> 20.0",
    ),
}


@pytest.fixture(scope="module")
def one_runtime():
    """These runs take minutes, so they use a container if there is one, and do not repeat themselves on the host."""
    return ["--runtime", "host" if why_no_docker() else "docker"]


def patched_project(folder, file, good, bad):
    shutil.copy(ROOT / "gpumatrix.toml", folder)
    for part in ("tests/reference/cpp", "tests/reference/python"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    path = folder / "tests/reference/python" / file
    assert path.read_text().count(good) == 1, f"{file} has changed; move the fault with it"
    path.write_text(path.read_text().replace(good, bad))
    return folder


@pytest.mark.parametrize(
    ("session", "passed", "skipped", "figure"),
    [
        ("allreduce-90", 81, 0, None),
        ("generate-90-llama", 8, 3, "logit_error"),
        ("tp-90-mixtral", 2, 0, "largest_share"),
        ("summarize-90-dbrx", 12, 0, "rouge1"),
        ("handoff-90-ucx-gpt", 6, 0, "logit_error"),
    ],
)
def test_a_session_of_each_suite_passes(gpumatrix, one_runtime, session, passed, skipped, figure):
    result = gpumatrix("-C", ROOT, "run", session, *one_runtime, timeout=3600)

    assert result.code == 0, result
    cases = [case for launch in result.launches(session).values() for case in launch["cases"]]
    assert sorted(case["outcome"] for case in cases) == ["passed"] * passed + ["skipped"] * skipped
    assert figure is None or any(figure in case["properties"] for case in cases)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_turns_its_suite_red(gpumatrix, one_runtime, tmp_path, fault):
    project = patched_project(tmp_path, fault.file, fault.good, fault.bad)

    result = gpumatrix("-C", project, "run", *fault.run, *one_runtime, timeout=3600)

    assert result.code == 1, result
    (launch,) = result.launches(fault.run[0]).values()
    assert launch["cause"] == "assertion", result
    assert launch["test"].endswith(f"::{fault.test}")
    assert fault.message in launch["failures"][0]["message"]


def test_a_failed_download_names_the_model_and_the_remedy(gpumatrix, one_runtime, tmp_path):
    # Under another name, the model is not in the cache.
    project = patched_project(tmp_path, "families.py", "google/flan-t5-small", "example/absent")

    result = gpumatrix(
        "-C", project, "run", "summarize-90-dbrx", "--tag", "pretrained", *one_runtime, env={"HF_HUB_OFFLINE": 1}
    )

    assert result.code == 4, result
    assert "cannot download example/absent" in result.stdout + result.stderr
    assert "DIR/flan-t5-small and pass --models DIR" in result.stdout + result.stderr


def test_what_was_saved_is_reused_only_if_it_matches_and_was_finished(tmp_path):
    reuse_or_make = runpy.run_path(str(ROOT / "tests/reference/python/saved.py"))["reuse_or_make"]
    made = []

    def interrupted(folder):
        (folder / "half").touch()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        reuse_or_make(tmp_path, interrupted, model="a", sm="90")
    first = reuse_or_make(tmp_path, made.append, model="a", sm="90")
    again = reuse_or_make(tmp_path, made.append, sm="90", model="a")
    other = reuse_or_make(tmp_path, made.append, model="a", sm="80")

    assert made == [first, other]
    assert first == again != other
    assert not (first / "half").exists()
