"""The `tensorrt-llm` project's plans, against tables written from upstream's test_multi_gpu.py."""

import importlib
import json
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import made_up_gpus

DRIVER = "tests/integration/defs/cpp/test_multi_gpu.py"
CPP_SESSIONS = ["simple-90-*", "disagg-90-*", "executor-90-*", "encdec-90-*", "decoder-90-*"]
# The version, the folders under cpp/tests, and the driver's text.
CHECKOUTS = {
    "A1": ("0.20.0rc3", ["executor"], "def run_disagg_multi_gpu_tests(): ..."),
    "A2": ("1.0.0", ["executor"], "class TestDisagg: ..."),
    "B": ("1.2.1", ["e2e_tests", "unit_tests/multi_gpu"], ""),
    "C": ("1.4.0rc1", ["unit_tests/multi_gpu"], ""),
}
MUST = {
    "utils": ["MPIUtils.SendRecv", "MPIUtils.SessionCommunicator"],
    "cache2": ["SymmetricalCacheTest.SimpleTest"],
    "cache8": ["AsymmetricCaseTest0/AsymmetricalCacheTest.TestCase/*"],
    "ub": ["UserBuffer.basic"],
    "gemm": ["GemmAllReduceFixture/*.RunnerTest"],
    "nccl": ["NcclCommResourceManagerTest.*"],
    "orch": ["LlamaExecutorTest/AllParamsTest.TokenComparison/*BW1*tp4_pp1*OrchMode*"],
    "leader": ["LlamaExecutorTest/AllParamsTest.TokenComparison/*BW1*tp4_pp1*LeaderMode*"],
    "logits": ["LlamaExecutorTest/LogitsProcParamsTest.All/*tp4_pp1*"],
    "guided": ["LlamaExecutorGuidedDecodingTest/GuidedDecodingParamsTest.*tp4_pp1*"],
    "t5": ["T5MultiGPUTest/EncDecParamsTest.Forward/*_TP4_PP1"],
    "decoder": [f"LlamaTests/ParamTest.Test/*{shape}*" for shape in ("TP4", "PP4", "TP2PP2")],
    "gpt2": ["GptDisaggSymmetricExecutorTest/*"],
    "llama2": ["LlamaConditionalDisaggSymmetricExecutorTest/*"],
    "sym4": ["LlamaTP2DisaggSymmetricExecutorTest/*", "LlamaPP2DisaggSymmetricExecutorTest/*"],
    "sym8": ["LlamaTP2PP2DisaggSymmetricExecutorTest/*"],
    "asym4": ["LlamaConPP2GenTP2DisaggAsymmetricExecutorTest/*"],
    "asym6": ["LlamaConTP2PP2GenPP2DisaggAsymmetricExecutorTest/*"],
    "asym8": ["LlamaCon4TP1Gen1TP4DisaggAsymmetricExecutorTest/*"],
    "orch7": ["LlamaCon2TP1Gen2TP2DisaaggOrchestrator/*"],
    "spawn": ["LlamaCon2TP2Gen2TP1Disa*ggSpawnOrchestrator/*"],
}
SHAPES = ("tp4_pp1", "tp2_pp2", "tp1_pp4")
LOGITS = ":".join(f"LlamaExecutorTest/LogitsProcParamsTest*{shape}*" for shape in SHAPES)
GUIDED = ":".join(f"LlamaExecutorGuidedDecodingTest/GuidedDecodingParamsTest*{shape}*" for shape in SHAPES)
LEADER = "*LlamaExecutorTest*LeaderMode*:*LlamaMultiExecutorTest*LeaderMode*"
VARIABLES = {
    "mpi": {"TRTLLM_USE_MPI_KVCACHE": "1"},
    "ucx": {"TRTLLM_USE_UCX_KVCACHE": "1"},
    "nixl": {"TRTLLM_USE_NIXL_KVCACHE": "1"},
    "mooncake": {"TRTLLM_USE_MOONCAKE_KVCACHE": "1", "MC_FORCE_TCP": "1"},
    "L": {"RUN_LLAMA_MULTI_GPU": "true"},
}


class Row(NamedTuple):
    env: str
    ranks: int
    gpus: int
    binary: str
    filter: str | None
    timeout: int
    must: str
    args: str = ""

    def launch(self, folder):
        return {
            "env": {name: value for word in self.env.split() for name, value in VARIABLES[word].items()},
            "ranks": self.ranks,
            "gpus": self.gpus,
            "start": "direct" if self.must == "spawn" else "mpirun",
            "cwd": folder,
            "gtest": f"{{source}}/{folder}/{self.binary}",
            "filter": self.filter,
            "args": self.args.split(),
            "timeout": self.timeout,
            "must-pass": [pattern for key in self.must.split() for pattern in MUST[key]],
        }


def disagg(env, ranks, gpus, pattern, must):
    return Row(env, ranks, gpus, "executor/disaggExecutorTest", pattern, 1500, must)


def disagg_a1(transport):
    llama = f"{transport} L"
    return [
        disagg(transport, 2, 2, "*DisaggSymmetricExecutorTest*", "gpt2"),
        disagg(llama, 4, 4, "*DisaggSymmetricExecutorTest*", "sym4"),
        disagg(llama, 8, 4, "*LlamaTP2PP2DisaggSymmetricExecutorTest*", "sym8"),
        *(disagg(llama, ranks, 4, "*DisaggAsymmetricExecutorTest*", f"asym{ranks}") for ranks in (4, 6, 8)),
        disagg(llama, 7, 4, "*DisaggOrchestratorParamsTest*", "orch7"),
        *([disagg(llama, 1, 4, "*DisaaggSpawnOrchestrator*", "spawn")] if transport == "ucx" else []),
    ]


def disagg_by_family(transport, spawn):
    env = f"{transport} L"
    return [
        disagg(env, 2, 2, "*Gpt*DisaggSymmetricExecutorTest*", "gpt2"),
        disagg(env, 2, 2, "*Llama*DisaggSymmetricExecutorTest*", "llama2"),
        *(disagg(env, ranks, 4, "*Llama*DisaggSymmetricExecutorTest*", f"sym{ranks}") for ranks in (4, 8)),
        *(disagg(env, ranks, 4, "*Llama*DisaggAsymmetricExecutorTest*", f"asym{ranks}") for ranks in (4, 6, 8)),
        disagg(env, 7, 4, "*Llama*DisaggOrchestratorParamsTest*", "orch7"),
        *([] if transport == "mpi" else [disagg(env, 1, 4, spawn, "spawn")]),
    ]


def executor(pattern, must, ranks=4):
    return Row("L", ranks, 4, "executor/executorTest", pattern, 1500, must)


def cache(transports, binary, timeout_of_2):
    return [
        Row(transport, ranks, 1, binary, None, timeout, f"cache{ranks}")
        for transport in transports
        for ranks, timeout in ((2, timeout_of_2), (8, 600))
        if ranks == 8 or transport in ("mpi", "ucx")
    ]


# Launches that use no transport are in the MPI session, and so get its variable.
UTILS = Row("mpi", 4, 1, "mpiUtilsTest", None, 300, "utils")
GEMM_ARGS = "--m=2032 --n=8200 --k=1024 --iterations=1"
SIMPLE_A = [UTILS, *cache(["mpi", "ucx"], "batch_manager/cacheTransceiverTest", 300)]
SIMPLE_B = [
    UTILS,
    *(Row("mpi", ranks, ranks, "kernels/gemmAllReduceTest", None, 300, "gemm", GEMM_ARGS) for ranks in (2, 4)),
    *(Row("mpi", ranks, ranks, "userBufferTest", None, 300, "ub") for ranks in (2, 8)),
    *cache(["ucx", "nixl"], "cacheTransceiverTest", 600),
]
SIMPLE_C = [
    *SIMPLE_B,
    *(Row("mpi", ranks, ranks, "ncclUtilsTest", None, 300, "nccl") for ranks in (2, 8)),
    *cache(["mooncake"], "cacheTransceiverTest", 600),
]
DISAGG_C = cache(["mpi", "ucx", "nixl", "mooncake"], "cacheTransceiverTest", 600)
ENGINES = [
    executor(LEADER, "leader"),
    executor("*LlamaExecutorTest*OrchMode*", "orch", ranks=1),
    Row("", 4, 4, "executor/encDecTest", "T5MultiGPUTest/EncDecParamsTest.Forward*", 1500, "t5"),
    Row("", 4, 4, "batch_manager/trtGptModelRealDecoderTest", "*TP*:*PP*", 3600, "decoder"),
]
LATER_ENGINES = [*ENGINES, executor(LOGITS, "logits"), executor(GUIDED, "guided")]
ROWS_A1 = [*SIMPLE_A, *ENGINES, executor(f"{LOGITS}:{GUIDED}", "logits guided"), *disagg_a1("mpi"), *disagg_a1("ucx")]
DISAGG_A2 = [row for each in ("mpi", "ucx") for row in disagg_by_family(each, "*Llama*DisaaggSpawnOrchestrator*")]
DISAGG_B = [row for each in ("mpi", "ucx", "nixl") for row in disagg_by_family(each, "*Llama*DisaggSpawnOrchestrator*")]
EXPECTED = {
    "A1": {"cpp/build/tests": ROWS_A1},
    "A2": {"cpp/build/tests": SIMPLE_A + LATER_ENGINES + DISAGG_A2},
    "B": {"cpp/build/tests/unit_tests/multi_gpu": SIMPLE_B, "cpp/build/tests/e2e_tests": LATER_ENGINES + DISAGG_B},
    "C": {"cpp/build/tests/unit_tests/multi_gpu": SIMPLE_C + DISAGG_C},
}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def checkout(tmp_path):
    def make(layout, version=None):
        usual, folders, driver = CHECKOUTS[layout]
        root = tmp_path / "TensorRT-LLM"
        write(root / "tensorrt_llm/version.py", f'# A licence.\n__version__ = "{version or usual}"\n')
        write(root / DRIVER, driver)
        for folder in folders:
            (root / "cpp/tests" / folder).mkdir(parents=True)
        return root

    return make


@pytest.fixture
def plan(gpumatrix):
    def launches(source, *arguments):
        result = gpumatrix("plan", *arguments, "--source", source, "--json")
        assert result.code == 0, result
        sessions = json.loads(result.stdout)["sessions"]
        return [launch | {"session": session["name"]} for session in sessions for launch in session["launches"]]

    return launches


def comparable(launch):
    return {key: launch[key] for key in UTILS.launch("")}


def in_any_order(launches):
    return sorted(json.dumps(launch, sort_keys=True) for launch in launches)


@pytest.mark.parametrize(("layout", "live"), [("A1", 24), ("A2", 27), ("B", 40), ("C", 11 + 6)])
def test_the_plan_has_each_of_upstreams_launches_once(checkout, plan, layout, live):
    launches = [launch for launch in plan(checkout(layout), *CPP_SESSIONS) if "gtest" in launch]

    expected = [row.launch(folder) for folder, rows in EXPECTED[layout].items() for row in rows]
    assert in_any_order(map(comparable, launches)) == in_any_order(expected)
    skipped = [launch for launch in launches if "skip" in launch]
    assert len(launches) - len(skipped) == live
    assert all(launch["filter"] == LEADER and "5026255" in launch["skip"] for launch in skipped)


def test_disagg_over_ucx_in_layout_a1_is_upstreams_eight_launches_in_order(checkout, plan):
    launches = plan(checkout("A1"), "disagg-90-ucx")
    assert list(map(comparable, launches)) == [row.launch("cpp/build/tests") for row in disagg_a1("ucx")]


@pytest.mark.parametrize("layout", ["B", "C"])
def test_the_transport_must_be_named_wherever_upstream_logs_it(checkout, plan, layout):
    for launch in plan(checkout(layout), "simple-90-*", "disagg-90-*"):
        logs = (launch["session"].startswith("disagg") and layout == "B") or launch["name"] == "cache-8"
        transport = launch["session"].split("-")[-1].upper()
        assert launch["evidence"] == (logs and f"Enable {transport} KV cache transport")


def test_the_fused_gemm_is_for_sm_90_and_100(checkout, plan):
    launches = plan(checkout("B"), "simple-*")
    assert {launch["session"] for launch in launches if "gemm" in launch["gtest"]} == {
        "simple-90-mpi",
        "simple-100-mpi",
    }
    assert all("NVLS" in launch["hint"] for launch in launches if "gemm" in launch["gtest"])


def test_mooncake_comes_with_a_late_checkout_of_layout_b(checkout, plan):
    source = checkout("B")
    assert "simple-90-mooncake" not in {launch["session"] for launch in plan(source, "simple-90-*")}
    (source / "cpp/tensorrt_llm/executor/cache_transmission/mooncake_utils").mkdir(parents=True)
    assert [launch["name"] for launch in plan(source, "simple-90-mooncake")] == ["cache-8"]


def test_the_build_gets_the_sm_and_only_the_chosen_targets(checkout, gpumatrix):
    result = gpumatrix("plan", "simple-103-mpi", "--only", "user-*", "--source", checkout("B"), "--json")
    (build,) = json.loads(result.stdout)["sessions"][0]["build"]
    assert build.endswith("--sm 103 --generator Ninja --targets userBufferTest")


def test_mpi_utils_asks_for_its_memory_unless_a_waiver_skips_the_case_that_needs_it(checkout, plan, tmp_path):
    source, waivers = checkout("B"), tmp_path / "waivers.toml"
    waivers.write_text('[[waivers]]\ntest = "*.VectorBcastOverflow"\naction = "skip"\nreason = "small host"')
    assert plan(source, "simple-90-mpi")[0]["host-memory"] == 104_000
    assert plan(source, "simple-90-mpi", "--waivers", waivers)[0]["host-memory"] == 0


def test_what_upstreams_four_gpu_host_lacks_is_no_error(checkout, plan, tmp_path):
    source, models = checkout("B"), tmp_path / "models"
    assert {launch["name"] for launch in plan(source, "simple-90-*") if launch["gpus"] > 4} == {"user-buffer-8"}
    assert {launch["name"] for launch in plan(source, "simple-90-*") if launch["optional"]} == {"user-buffer-8"}
    handoff = ("disagg-90-ucx", "--only", "python-handoff", "--models", models)
    assert "llama-7b-hf" in plan(source, *handoff)[0]["skip"]
    (models / "llama-models/llama-7b-hf").mkdir(parents=True)
    assert "skip" not in plan(source, *handoff)[0]


@pytest.mark.parametrize(("tag", "count", "steps"), [("gpt", 1, {"gpt"}), ("llama", 9, {"llama-1", "llama-n"})])
@pytest.mark.parametrize("option", ["--tag", "--family"])
def test_disagg_is_narrowed_to_one_family(checkout, plan, option, tag, count, steps):
    launches = plan(checkout("B"), "disagg-90-ucx", option, tag)
    assert len(launches) == count
    assert {step for launch in launches for step in launch["needs"]} == steps


@pytest.mark.parametrize(
    ("layout", "version", "session", "reason"),
    [
        ("C", None, "executor-90-llama", "layout C has no executorTest"),
        ("A2", None, "disagg-90-nixl", "NIXL from layout B"),
        ("A2", None, "generate-90-llama", "need TensorRT-LLM 1.1 to 1.3"),
        ("B", "1.4.0rc0", "allreduce-90", "this checkout is 1.4.0rc0"),
    ],
)
def test_a_session_that_the_checkout_lacks_says_why(checkout, gpumatrix, layout, version, session, reason):
    result = gpumatrix("run", session, "--source", checkout(layout, version))
    assert result.code == 2
    assert reason in result.stderr


@pytest.mark.parametrize(("version", "expected"), [("1.2.1", ["python-handoff"]), ("1.4.0rc0", [])])
def test_disagg_has_a_python_launch_where_the_api_is_supported(checkout, plan, version, expected):
    launches = plan(checkout("B", version), "disagg-90-ucx")
    assert [launch["name"] for launch in launches if "pytest" in launch] == expected


def test_python_launches_ask_for_what_their_family_needs(checkout, plan, monkeypatch):
    suites = Path(__file__).parents[2] / "reference/python"
    monkeypatch.syspath_prepend(suites)
    families = importlib.import_module("families").FAMILIES

    launches = plan(checkout("B"), "generate-90-*", "tp-90-*", "summarize-90-*", "handoff-90-*")

    assert {launch["session"] for launch in launches} >= {f"generate-90-{name}" for name in families}
    for launch in launches:
        real = families[launch["session"].split("-")[-1]].real[0]
        assert (suites / launch["pytest"].removeprefix("{project}/tests/reference/python/")).is_file()
        assert f"{{models}}/{real.folder}" in launch["requires"]
        assert launch["gpu-memory"] == real.gpu_memory
        assert launch["host-memory"] >= real.host_memory
        assert launch["gpus"] >= real.min_tp


def test_no_python_launch_falls_back_to_the_torch_engine(checkout, plan):
    launches = [launch for launch in plan(checkout("B"), "*-90*") if "pytest" in launch]
    assert {launch["env"].get("SUITE_ENGINE") for launch in launches} == {"tensorrt_llm"}


def test_a_folder_that_is_no_checkout_is_refused(gpumatrix, tmp_path):
    result = gpumatrix("list", "--source", tmp_path)
    assert result.code == 2
    assert "tensorrt_llm/version.py" in result.stderr


def test_an_unknown_layout_is_refused(checkout, gpumatrix):
    source = checkout("A1", "0.19.0")
    (source / DRIVER).unlink()
    result = gpumatrix("list", "--source", source)
    assert result.code == 2
    assert "0.19.0" in result.stderr
    assert "unknown layout" in result.stderr


def test_lfs_pointers_are_refused_unless_they_are_in_the_users_own_build(checkout, gpumatrix):
    source = checkout("A1")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    for name in ("tensorrt_llm/kernels/fmha.cubin.cpp", "build/old.a", "tests/resources/models/gpt2/tf_model.h5"):
        write(source / "cpp" / name, pointer)
    result = gpumatrix("run", "simple-90-mpi", "--source", source)
    assert result.code == 3
    assert "needs: cpp/tensorrt_llm/kernels/fmha.cubin.cpp. Run `git lfs install" in result.stderr


def test_a_checkout_without_the_tensorrt_back_end_is_refused_for_python_suites(checkout, gpumatrix):
    source = checkout("B", "1.3.0rc20")
    write(source / "scripts/build_wheel.py")
    result = gpumatrix("run", "allreduce-90", "--source", source)
    assert result.code == 2
    assert "tensorrt_llm/_tensorrt_engine" in result.stderr


def test_every_missing_model_is_listed_at_once(checkout, gpumatrix, tmp_path):
    source, models = checkout("A1"), tmp_path / "models"
    write(source / "scripts/build_wheel.py")
    write(models / "gpt2/pytorch_model.bin")
    sessions, env = ["disagg-90-ucx", "encdec-90-t5"], {"LLM_MODELS_ROOT": models}
    result = gpumatrix("run", *sessions, "--source", source, env=env, gpus=made_up_gpus(4))
    assert result.code == 3
    for missing in ("datasets/cimec/lambada", "llama-3.2-models/Llama-3.2-1B", "t5-small"):
        assert str(models / missing) in result.stderr
    assert "pytorch_model.bin" not in result.stderr


def test_on_a_prebuilt_package_the_python_suites_keep_out_of_the_checkouts_top_folder(checkout, plan):
    launches = plan(checkout("B"), "generate-90-dbrx", "--release", "1.2.1")
    assert {(launch["cwd"], launch["needs"][0]) for launch in launches} == {("{build}", "package")}
    assert all("gpumatrix_trtllm" in launch["args"] for launch in launches)
