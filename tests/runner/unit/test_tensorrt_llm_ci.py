"""What the miniature checkout's lists, waives and stages plan. They have a made-up twin of each form upstream uses."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from harness import FIXTURES, ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from miniature import LISTS

from gpumatrix.errors import UsageError
from gpumatrix.manifest.placeholders import fill
from gpumatrix.matrix import Selection, expand, select
from gpumatrix.projects import load_project
from gpumatrix.tensorrt_llm.ci import yaml_reading
from gpumatrix.tensorrt_llm.ci.entries import read_entry
from gpumatrix.tensorrt_llm.ci.stages import read_durations, read_stages, shard_of
from gpumatrix.tensorrt_llm.options import CheckoutOptions

MINIATURE = FIXTURES / "miniature_checkout"
SCORE = "accuracy/test_scores.py::TestLlama::test_score[tp2-fp8=True]"
OTHER_SCORE = "accuracy/test_scores.py::TestLlama::test_score[org/model-pp:1-len:60,20]"
KNOWN_BUG = "accuracy/test_scores.py::test_known_bug"
WIDGETS = 'unittest/widgets -m "gpu2" -k "not (slow or huge)"'
HANDOFF = "disaggregated/test_handoff.py::test_handoff"
STAGE = "DGX_H100-2_GPUs-PyTorch-Others-1"


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(MINIATURE, tmp_path / "checkout")


def sessions_of(source=MINIATURE, **options):
    return {
        each.name: each for each in expand(load_project(source=source, options=CheckoutOptions(**options)).manifest)
    }


def entries_of(launch):
    ids = [each.removeprefix("--entry=") for each in launch.args if each.startswith("--entry=")]
    return ids or [launch.program.removeprefix("tests/")]


def by_entry(session):
    return {entry: launch for launch in session.launches for entry in entries_of(launch)}


def write_list(source, name, text):
    (source / LISTS / f"test-db/{name}.yml").write_text(text)


@pytest.mark.parametrize("path", sorted((MINIATURE / LISTS).glob("test-db/*.yml")), ids=lambda path: path.stem)
def test_each_list_is_read_as_pyyaml_reads_it(path):
    def plain(node):
        if isinstance(node, dict):
            return {key: plain(value) for key, value in node.items()}
        return [plain(each) for each in node] if isinstance(node, list) else node or ""

    assert plain(yaml_reading.parse(path.read_text())) == yaml.load(path.read_text(), yaml.BaseLoader)


TEXTS = st.text("ab1 :,-#*[]{}'\"/", min_size=1, max_size=8)
NODES = st.recursive(TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(TEXTS, NODES, min_size=1, max_size=3), st.sampled_from([False, None, True]))
def test_what_pyyaml_writes_is_read_back(document, flow_style):
    text = yaml.dump(json.loads(json.dumps(document)), default_flow_style=flow_style, width=10_000)
    assert yaml_reading.parse(text) == document


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.text("a:- ,#[]{}'\"\n", max_size=16))
def test_any_text_is_read_or_refused_with_a_line(text):
    try:
        yaml_reading.parse(text)
    except yaml_reading.Malformed as error:
        assert 1 <= error.line <= text.count("\n") + 1


@pytest.mark.parametrize(
    ("line", "minutes", "is_isolated", "waive"),
    [
        ("a.py::t[x]", None, False, None),
        ("a.py::t[x] TIMEOUT (90) # slow", 90, False, None),
        ("a.py::t[x] TIMEOUT(90) ISOLATION", 90, True, None),
        ("a.py::t[x] TIMEOUT (90),ISOLATION", 90, True, None),
        ("a.py::t[x] ISOLATION,TIMEOUT (90)", 90, True, None),
        ("a.py::t[x] UNSTABLE (bug 1)", None, False, None),
        ("a.py::t[x] XFAIL (bug 1)", None, False, ("xfail", "bug 1 (f:1)")),
        ("a.py::t[x] SKIP", None, False, ("skip", "no reason given (f:1)")),
        ("a.py::t[x] SKIP bug 1", None, False, ("skip", "bug 1 (f:1)")),
        ("a.py::t[x] SKIP (SKIP after a TIMEOUT (twice))", None, False, ("skip", "SKIP after a TIMEOUT (twice) (f:1)")),
        ("a.py::t[x] SKIP (https://bugs.example/1#note)", None, False, ("skip", "https://bugs.example/1 (f:1)")),
    ],
)
def test_markers(line, minutes, is_isolated, waive):
    entry = read_entry(line, "f:1")
    assert (entry.id, entry.minutes, entry.is_isolated, entry.waive) == ("a.py::t[x]", minutes, is_isolated, waive)


def test_a_list_is_a_session_with_its_gpus_timeouts_and_tags():
    sessions = sessions_of()
    launches = by_entry(sessions["l0_demo"])
    score, widgets = launches[SCORE], launches["unittest/widgets"]
    assert (score.gpus, score.gpu_model, score.test_timeout, score.start) == (2, ("*h100*",), 5400, "direct")
    assert score.tags == ("pre_merge", "pytorch", "others", "mpi") and score.family == ("llama",)
    assert launches[OTHER_SCORE].test_timeout == 3600
    assert (widgets.args[:2], widgets.filter) == (("-m", "(gpu2) and (not cpu_only)"), "not (slow or huge)")
    assert "-k" not in widgets.args
    assert launches[f"{HANDOFF}_nixl[DeepSeek-Lite]"].test_timeout == 1200
    assert {entry for entry, launch in launches.items() if not (launch.exclusive or launch.isolated)} == {
        *(SCORE, OTHER_SCORE, KNOWN_BUG),
        *("unittest/widgets", "unittest/widgets/test_widgets.py::TestWaived"),
    }
    assert [len(entries_of(launch)) for launch in sessions["l0_demo"].launches if "cpp/" in launch.program] == [2, 1]

    blackwell = sessions["l0_blackwell"]
    assert {(each.gpus, each.gpu_memory) for each in blackwell.launches} == {(8, 150_001)}
    assert "supports_fp8" in blackwell.tags and len(blackwell.launches) == 3
    assert sessions["l0_cpu"].gpus == 0 and sessions["l0_cpu"].launches[0].args[:2] == ("-m", "cpu_only")
    assert [sessions[name].sm for name in ("l0_demo", "l0_blackwell", "l0_any_gpu")] == ["90", "100", None]

    (chosen,) = select([sessions["l0_demo"]], Selection(tags=["pre_merge", "deepseek"]))
    assert {launch.gpus for launch in chosen.launches} == {4}


@pytest.mark.parametrize(
    ("model", "sm"),
    [
        ("*a10*", "86"),
        ("*a100*", "80"),
        ("*l40s*", "89"),
        ("*gh200*", "90"),
        ("*gb10*", "121"),
        ("*gb100*", "100"),
        ("*gb200*", "100"),
        ("*gb300*", "103"),
        ("*gb110*", "103"),
        ("*6000*", "120"),
        ("*r900*", None),
    ],
)
def test_a_gpu_model_gives_the_sm(source, model, sm):
    write_list(source, "l0_x", f"l0_x:\n- condition: {{wildcards: {{gpu: '{model}'}}}}\n  tests: [a.py::t]")
    assert sessions_of(source)["l0_x"].sm == sm


MARKED = """
@pytest.mark.timeout(14400)
@pytest.mark.skip_less_device(
    8)
class TestLarge:
    def test_plain(self): ...

    @pytest.mark.timeout(timeout=7200)
    @parametrize("a", [1])
    async def test_own(self, a): ...

def test_plain(): ...
"""


@pytest.mark.parametrize(
    ("entry", "seconds"),
    [
        ("TestLarge::test_plain", 14400),
        ("TestLarge::test_own[1]", 7200),
        ("TestLarge::test_own[1] TIMEOUT (180)", 10800),
        ("test_plain", 3600),
    ],
)
def test_a_timeout_mark_in_the_source_counts(source, entry, seconds):
    (source / "tests/integration/defs/test_marked.py").write_text(MARKED)
    write_list(source, "l0_x", f"l0_x:\n- tests:\n  - test_marked.py::{entry}")
    assert sessions_of(source)["l0_x"].launches[0].test_timeout == seconds


def test_an_id_stays_text(source):
    test = "a.py::t[{out}-{{sm}}-$(x)]"
    write_list(source, "l0_x", f"l0_x:\n- tests:\n  - {test}")
    (launch,) = sessions_of(source)["l0_x"].launches
    assert fill(entries_of(launch)[0], {}) == test


def waived(session):
    return {entry for entry, launch in by_entry(session).items() if launch.waiver("skip")}


def waived_on(sm, session):
    return {entry for entry, each in by_entry(session).items() if any(w.sm == sm for w in each.waivers_by_sm)}


def test_waives_hold_on_their_platform(source):
    sessions = sessions_of()
    assert waived(sessions["l0_demo"]) == {KNOWN_BUG, "unittest/widgets/test_widgets.py::TestWaived"}
    assert not waived(sessions["l0_blackwell"])
    assert waived_on("100", sessions["l0_blackwell"]) == {"unittest/widgets/test_widgets.py"}
    assert waived_on("90", sessions["l0_demo"]) == {"unittest/widgets"}
    assert not any("test_sizes" in glob for glob in sessions["l0_cpu"].launches[0].skipped_tests)
    assert by_entry(sessions["l0_any_gpu"])[KNOWN_BUG].expects_to_fail(KNOWN_BUG).reason.startswith("bug 100")
    lists = [session for name, session in sessions_of(no_waives=True).items() if name.startswith("l0_")]
    assert not any(launch.waivers for session in lists for launch in session.launches)

    groovy = source / "jenkins/L0_Test.groovy"
    groovy.write_text(groovy.read_text().replace("DGX_H100-2_GPUs-PyTorch-Others-2", "H100_PCIe-2_GPUs-PyTorch-2"))
    assert KNOWN_BUG not in waived(sessions_of(source)["l0_demo"])  # another platform runs it


def test_the_stage_table():
    rows = {
        name: (each.list_name, each.shard, each.shards, each.gpus, each.hosts)
        for name, each in read_stages(MINIATURE).items()
    }
    assert len(rows) == 11 and not {"H100_PCIe-PyTorch-2", "A10-TensorRT-1"} & rows.keys()
    assert rows["CPU-Generic-x86-1"] == ("l0_cpu", 1, 1, 0, 1)
    assert rows["H100_PCIe-PyTorch-1"] == ("l0_faults", 1, 1, 1, 1)
    assert rows["DGX_H100-2_GPUs-PyTorch-Ray-1"] == ("l0_demo", 1, 1, 2, 1)
    assert rows["GB200-12_GPUs-3_Nodes-PyTorch-Post-Merge-2"] == ("l0_two_hosts", 2, 2, 12, 3)


@pytest.mark.parametrize(
    ("stage", "entries"),
    [
        (STAGE, {SCORE}),
        (
            "DGX_H100-2_GPUs-PyTorch-Others-2",
            {OTHER_SCORE, KNOWN_BUG, "unittest/widgets", f"{HANDOFF}[TinyLlama-1.1B]"},
        ),
        ("dgx_h100-2_gpus-pytorch-ray-1", {"accuracy/test_scores.py::test_under_ray"}),
        (
            "DGX_H100-4_GPUs-CPP-[Post-Merge]-1",
            {f"cpp/test_programs.py::test_program[{each}-90]" for each in ("first", "second", "third")}
            | {"perf/test_perf.py::test_perf[tiny-bs:8]"},
        ),
        (
            "DGX_B200-8_GPUs-PyTorch-GptOss-Post-Merge-1",
            {f"{HANDOFF}[Qwen3-8B]", KNOWN_BUG, "unittest/widgets/test_widgets.py"},
        ),
        ("CPU-Generic-x86-1", {"unittest/widgets"}),
    ],
)
def test_a_stage_runs_its_shard_of_its_blocks(stage, entries):
    (session,) = sessions_of(stage=stage).values()
    assert set(by_entry(session)) == entries
    assert {each.name for each in session.launches} <= {each.name for each in sessions_of()[session.name].launches}


ACROSS = "disaggregated/test_handoff.py::test_across_hosts"
TWO_NODES = "GB200-8_GPUs-2_Nodes-PyTorch-1"
THREE_NODES = "GB200-12_GPUs-3_Nodes-PyTorch-Post-Merge"


def add_block(source, gpus, entry):
    with (source / LISTS / "test-db/l0_two_hosts.yml").open("a") as tests:
        tests.write(f"- condition: {{ranges: {{system_gpu_count: {{eq: {gpus}}}}}}}\n  tests:\n  - {entry}\n")


def rename_stage(source, old, new):
    groovy = source / "jenkins/L0_Test.groovy"
    groovy.write_text(groovy.read_text().replace(old, new))


@pytest.mark.parametrize("options", [{}, {"stage": TWO_NODES}, {"test": ACROSS}, {"test": f"{TWO_NODES}/{ACROSS}"}])
def test_an_entry_for_several_nodes_gets_a_rank_for_each_gpu(options):
    (launch,) = sessions_of(**options)["l0_two_hosts"].launches
    assert (launch.kind, launch.nodes, launch.ranks, launch.gpus) == ("command", 2, 8, 8)
    assert (entries_of(launch), launch.must_pass, launch.timeout) == ([ACROSS], (ACROSS,), 180 * 60 + 300)


def test_each_block_gets_the_nodes_of_its_stage_or_else_nodes_of_that_size(source):
    add_block(source, 12, SCORE)
    add_block(source, 16, OTHER_SCORE)
    add_block(source, 4, KNOWN_BUG)
    sizes = {entry: (each.nodes, each.gpus) for entry, each in by_entry(sessions_of(source)["l0_two_hosts"]).items()}
    assert sizes == {ACROSS: (2, 8), SCORE: (3, 12), OTHER_SCORE: (4, 16), KNOWN_BUG: (1, 4)}
    assert list(sessions_of(source, test=SCORE)) == ["l0_demo", "l0_two_hosts"]  # one node is preferred


def test_only_a_project_with_launches_on_several_nodes_says_that_they_have_never_run():
    notices = [load_project(source=MINIATURE, options=CheckoutOptions(stage=each)) for each in (TWO_NODES, STAGE)]
    assert ["never run" in each.manifest.project.notice for each in notices] == [True, False]


def test_a_stage_of_several_mpi_jobs_is_refused(source):
    add_block(source, 12, "perf/test_perf_sanity.py::test_e2e[disagg]")
    rename_stage(source, THREE_NODES, "GB200-12_GPUs-3_Nodes-Disagg-PerfSanity")
    for options in (
        {"stage": "GB200-12_GPUs-3_Nodes-Disagg-PerfSanity-1"},
        {"test": "perf/test_perf_sanity.py::test_e2e[disagg]"},
    ):
        with pytest.raises(UsageError, match="separate MPI jobs"):
            sessions_of(source, **options)
    plain, refused = sessions_of(source, no_waives=True)["l0_two_hosts"].launches
    assert not plain.waivers and "separate MPI jobs" in refused.waiver("skip").reason

    rename_stage(source, TWO_NODES, "GB200-8_GPUs-2_Nodes-Disagg-PerfSanity-1")
    assert "separate MPI jobs" in sessions_of(source)["l0_two_hosts"].unavailable


def test_a_list_for_several_nodes_needs_a_stage_and_the_launcher(source):
    write_list(source, "l0_multi_nodes", f"l0_multi_nodes:\n- tests:\n  - {ACROSS}")
    (source / "tensorrt_llm/llmapi/trtllm-llmapi-launch").unlink()
    sessions = sessions_of(source)
    assert "says on how many" in sessions["l0_multi_nodes"].unavailable
    assert "trtllm-llmapi-launch, which this checkout lacks" in sessions["l0_two_hosts"].unavailable


def test_shards_are_those_of_pytest_split(tmp_path):
    defs = tmp_path / "tests/integration/defs"
    defs.mkdir(parents=True)
    body = "import pytest\n@pytest.mark.parametrize('n', range(12))\ndef test_n(n): pass\n"
    (defs / "test_b.py").write_text(body + "class TestZ:\n    def test_a(self): pass\n    def test_n(self): pass\n")
    (defs / "test_a.py").write_text(body)
    ids = ["test_b.py::TestZ::test_a", "test_b.py::TestZ::test_n"]
    ids = [f"test_{file}.py::test_n[{n}]" for file in "ab" for n in range(12)] + ids
    (defs / ".test_durations").write_text(json.dumps({test: len(test) % 3 + n % 4 for n, test in enumerate(ids[::3])}))
    durations, _ = read_durations(tmp_path)
    for shard in (1, 3):
        options = ["--splits=3", f"--group={shard}", "--splitting-algorithm=least_duration", "--rootdir=."]
        listing = subprocess.check_output([sys.executable, "-m", "pytest", "--co", "-q", *options], cwd=defs, text=True)
        expected = set(re.findall(r"^test_\S+::\S+", listing, re.MULTILINE))
        assert expected and shard_of([read_entry(test, "") for test in ids], shard, 3, durations) == expected


INNER = "unittest/widgets/test_widgets.py::TestWaived::test_inside"


@pytest.mark.parametrize(
    ("pasted", "entry", "gpus"),
    [
        (SCORE, SCORE, 2),
        (f"{STAGE}/{OTHER_SCORE}", OTHER_SCORE, 2),
        (f"Renamed-Since-1/{SCORE}", SCORE, 2),
        (f"FAILED {STAGE}/{SCORE} - assert [1] == [2]", SCORE, 2),
        (f"{STAGE}/{SCORE} FAILED [ 50%]", SCORE, 2),
        (f"  - {SCORE} TIMEOUT (90)", SCORE, 2),
        (f"full:DGX_H100/{KNOWN_BUG} SKIP (https://bugs.example/123)", KNOWN_BUG, 1),
        (f"/code/tests/integration/defs/{SCORE}", SCORE, 2),
        (f"{STAGE}.accuracy.test_scores.TestLlama.test_score[org/model-pp:1-len:60,20]", OTHER_SCORE, 2),
        (f"DGX_B200-8_GPUs-PyTorch-GptOss-Post-Merge-1/{KNOWN_BUG}", KNOWN_BUG, 8),
        ("DGX_H100-4_GPUs-CPP-[Post-Merge]-1/cpp/test_programs.py::test_program[second-90]", None, 4),
        (f"{STAGE}/test_unittests.py::test_unittests_v2[{WIDGETS} TIMEOUT (30)]", "unittest/widgets", 2),
        (f"{STAGE}.test_unittests.test_unittests_v2[{WIDGETS}]", "unittest/widgets", 2),
        (f"{STAGE}/{INNER}", INNER, 2),
        (f"{STAGE}.unittest.widgets.test_widgets.TestWaived.test_inside", INNER, 2),
        (f"CPU-Generic-x86-1/{INNER}", INNER, 0),
    ],
)
def test_a_pasted_test_is_found_and_not_waived(pasted, entry, gpus):
    launch = next(iter(sessions_of(test=pasted).values())).launches[0]
    assert (entries_of(launch), launch.gpus, launch.waivers) == ([entry or pasted.partition("/")[2]], gpus, ())


@pytest.mark.parametrize(("model", "sm", "session"), [("NVIDIA B200", 100, "l0_blackwell"), ("A10", 86, "l0_any_gpu")])
def test_a_test_of_several_lists_runs_once_where_it_fits(new_miniature, model, sm, session):
    miniature = new_miniature()
    write_list(
        miniature.source,
        "l0_blackwell",
        (MINIATURE / LISTS / "test-db/l0_blackwell.yml").read_text().replace("150000", "1"),
    )
    result = miniature.run("--test", KNOWN_BUG, "--json", command="plan", gpus=8, model=model, sm=sm)
    (planned,) = json.loads(result.stdout)["sessions"]
    assert (planned["name"], [launch.get("left-out") for launch in planned["launches"]]) == (session, [None])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": "DGX_H100-2_GPUs-PyTorch-Other-1"}, f"did you mean '{STAGE}'"),
        ({"test": SCORE.replace("scores", "score")}, f"did you mean '{SCORE}'"),
        ({"precompiled": True, "wheel": ROOT / "docs"}, "has no binaries"),
        ({"wheel": ROOT / "docs"}, "Is a directory"),
        ({"release": "1.2.1", "build_wheel_args": "-D A"}, "is for a build"),
        ({"build_wheel_args": "--build_type=Debug"}, "out of cpp/build"),
        ({"build_wheel_args": "-D 'A"}, "not closed"),
        ({"test": "unittest/widgets/test_wigdets.py::test_a"}, "has no file for the test"),
        ({"test": SCORE, "stage": "H100_PCIe-PyTorch-1"}, "stage 'H100_PCIe-PyTorch-1' has no test"),
        ({"test": "unittest/a -k 'b"}, "quotes are not closed"),
        ({"release": "latest"}, "is no version"),
        ({"release": "1.2.1", "wheel": ROOT}, "keep one"),
        ({"wheel": ROOT / "none.whl"}, "No such file"),
        ({"wheel": ROOT / "README.md"}, "is no wheel"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        sessions_of(**options)


def test_these_options_need_a_checkout():
    with pytest.raises(UsageError, match="--stage is for a TensorRT-LLM checkout"):
        load_project(options=CheckoutOptions(stage=STAGE))


@pytest.mark.parametrize(
    ("text", "line", "problem"),
    [
        ("l0_x:\n- tests:\n\t- a.py::t", 3, "tab"),
        ("l0_x:\n- tests:\n  - a.py::t\n    - a.py::u", 4, "indentation"),
        ("l0_x:\n- tests:\n  - a.py::t\n<<<<<<< HEAD\n", 4, "neither"),
        ("l0_x:\n- tests:\n  - a.py::t SKIP (why: this)", 3, "one text"),
        ("l0_x:\n- tests:\n  - a.py::t\n  - a.py::u TIMEOUT (soon)", 4, "minutes"),
        ("l0_x:\n- condition:\n    wildcards: {gpu: ['*a*'\n  tests: [a]", 3, "bracket"),
        ("l0_x:\n- condition:\n    wildcards:\n      gpu: *h100*", 4, "quotes"),
        ("l0_x:\n- condition:\n    ranges: {system_gpu_count: {gte: many}}", 3, "number"),
        ("l0_x:\n- condition:\n    tests:\n    - a.py::t", 3, "indentation"),
        ("l0_x:\n- tests:\n  - a.py::t\n  tests:\n  - a.py::u", 4, "twice"),
        ("l0_x:\n- condition:\n    wildcards: {cpu: x86-64}", 3, "x86_64"),
        ("l0_x:\n- condition:\n    wildcards: {driver: '5*'}", 3, "driver"),
        ("l0_x:\n- condition:\n    wildcards: {linux_distribution_name: rocky*}", 3, "ubuntu"),
        ("l0_x:\n- condition:\n    ranges: {compute_capability: {gte: 9.0}}", 3, "compute_capability"),
        ("l0_x:\n- condition:\n    terms: {supports_fp8: true}\n    wildcards: {gpu: '*a100*'}", 3, "settles"),
        ("- a.py::t", 1, "key: value"),
    ],
)
def test_a_list_that_cannot_be_read_names_its_line_and_spares_the_others(source, text, line, problem):
    write_list(source, "l0_x", text)
    sessions = sessions_of(source)
    assert f"test-db/l0_x.yml:{line} " in sessions["l0_x"].unavailable and problem in sessions["l0_x"].unavailable
    assert sessions["l0_demo"].launches


def test_what_cannot_be_read_is_told_even_where_a_glob_passes_over_it(source, gpumatrix):
    write_list(source, "l0_x", "l0_x: [")
    (source / LISTS / "waives.txt").write_text("\na.py::t TIMEOUT (soon)\n")
    result = gpumatrix("list", "l0_*", "--source", source)
    assert result.code == 0 and "l0_demo" in result.stdout
    assert "l0_x.yml:1 cannot be read" in result.stderr and "waives.txt:2 cannot be read" in result.stderr
    assert [gpumatrix("matrix", glob, "--source", source).code for glob in ("l0_*", "l0_d*")] == [2, 0]
    runs = [gpumatrix("run", glob, "--source", source, "--allow-skips") for glob in ("l0_[dx]*", "l0_d*")]
    assert [each.code for each in runs] == [2, 3], runs


def test_no_run_that_draws_on_a_lost_list_starts(source, gpumatrix):
    (source / "cpp/tests/unit_tests/multi_gpu").mkdir(parents=True)
    write_list(source, "l0_a+b", "l0_a+b:\n- tests: [a.py::t]")
    write_list(source, "other", "other: [")
    for arguments, file in ((["l0_*", "--shard=99/99"], "l0_a+b.yml"), (["disagg-90-ucx"], "other.yml")):
        result = gpumatrix("run", *arguments, "--source", source)
        assert result.code == 2 and file in result.stderr.splitlines()[-1], result


def test_a_stage_keeps_the_blocks_that_only_the_real_gpu_can_rule_out(source, gpumatrix):
    blocks = "".join(
        f"- condition: {{wildcards: {{gpu: '*{gpu}*'}}}}\n  tests: [a.py::{gpu}]\n" for gpu in ("h100", "hbm3")
    )
    write_list(source, "l0_faults", f"l0_faults:\n{blocks}")
    launches = by_entry(sessions_of(source, stage="H100_PCIe-PyTorch-1")["l0_faults"])
    assert {entry: each.optional for entry, each in launches.items()} == {"a.py::h100": False, "a.py::hbm3": True}
    assert "hbm3" not in gpumatrix("plan", "--stage=H100_PCIe-PyTorch-1", "--any-gpu", "--source", source).stdout


def test_durations_give_the_expected_time_by_either_key(source):
    write_list(source, "l0_x", "l0_x:\n- tests: [unittest/a, unittest/b, c.py::t]")
    durations = {"unittest/a": 3, "test_unittests.py::test_unittests_v2[unittest/b]": 4}
    (source / "tests/integration/defs/.test_durations").write_text(json.dumps(durations))
    assert [launch.expected_time for launch in sessions_of(source)["l0_x"].launches] == [3, 4, None]
    (source / "tests/integration/defs/.test_durations").write_text("<<<<<<<")
    assert "is damaged" in load_project(source=source).warnings[0]
    with pytest.raises(UsageError, match="is damaged"):
        sessions_of(source, stage=STAGE)


def test_only_an_entry_that_installs_something_holds_the_host(source):
    with (source / "tests/integration/defs/conftest.py").open("a") as conftest:
        conftest.write(
            '@pytest.fixture\ndef example(venv):\n    venv.run_cmd(["-m", "pip",\n        "install", "x"])\n'
        )
    tests = "def test_a(example): pass\ndef test_b():\n    # pip install x\n    pass\n"
    (source / "tests/integration/defs/test_x.py").write_text(tests)
    write_list(source, "l0_x", "l0_x:\n- tests: [test_x.py::test_a, test_x.py::test_b]")
    launches = sessions_of(source)["l0_x"].launches
    assert [(launch.exclusive, launch.isolated) for launch in launches] == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a: &a [x, x]\n" + "".join(f"a{'a' * n}: &a{'a' * n} [*{'a' * n}, *{'a' * n}]\n" for n in range(1, 99)), "&"),
        ("[" * 1_000_000, "nest"),
        ("- " * 1_000_000, "too deeply"),
        ("a: !!python/name:os.system", "!"),
        ("a: |\n  b", "|"),
        ("a: b\0", "character"),
        ("[a]: b", "must be a text"),
    ],
    ids=["aliases", "brackets", "items", "tag", "block", "nul", "key"],
)
@pytest.mark.parametrize("loader", [yaml_reading._LOADER, yaml.BaseLoader])
def test_yaml_that_no_list_needs_is_refused_at_its_start(text, problem, loader, monkeypatch):
    monkeypatch.setattr(yaml_reading, "_LOADER", loader)
    with pytest.raises(yaml_reading.Malformed, match=re.escape(problem)) as caught:
        yaml_reading.parse(text)
    assert caught.value.line == 1


def test_nox_lists_them_and_passes_errors_on(gpumatrix):
    def listed(*arguments):
        nox = [sys.executable, "-m", "nox"]
        return gpumatrix("-l", "--", "--runtime", "host", "--source", MINIATURE, *arguments, program=nox, cwd=ROOT)

    everything, misspelt = listed(), listed("--stage", "none")
    assert "- l0_demo " in everything.stdout and "-> Not available: " in everything.stdout, everything
    assert misspelt.code == 2 and "has no stage 'none'" in misspelt.stderr, misspelt


def test_a_prebuilt_package_needs_no_build_and_has_no_gtests(new_miniature):
    miniature = new_miniature()
    miniature.become_layout_c()
    sessions = sessions_of(miniature.source, wheel=miniature.wheel())
    assert not any(session.table.build for session in sessions.values() if not session.unavailable)
    assert "holds no gtests" in sessions["simple-90-ucx"].unavailable
    assert {launch.kind for launch in sessions["disagg-90-ucx"].unwaived} == {"pytest"}
    release = load_project(source=miniature.source, options=CheckoutOptions(release="1.2.1"))
    assert release.manifest.image.build_args == {"BASE": "nvcr.io/nvidia/tensorrt-llm/release:1.2.1"}


def test_ray_is_installed_at_the_version_of_upstreams_jenkins(source):
    with (source / "jenkins/L0_Test.groovy").open("a") as groovy:
        groovy.write('sh "pip3 install ray[default]==2.0.1"')
    manifest = load_project(source=source).manifest
    assert manifest.prepare["ray"].run[0].endswith("'ray[default]==2.0.1'")
    needing = [launch for launch in sessions_of(source)["l0_demo"].launches if launch.needs]
    assert [(entries_of(each), each.needs) for each in needing] == [
        (["accuracy/test_scores.py::test_under_ray"], ("ray",))
    ]


def test_a_models_folder_that_is_missing_is_refused_before_anything_is_installed(gpumatrix, tmp_path):
    result = gpumatrix("run", "l0_cpu", "--source", MINIATURE, "--models", tmp_path / "none")
    assert result.code == 3 and "none is no folder" in result.stderr, result


def test_two_blocks_with_one_condition_lose_no_entry(source):
    write_list(source, "l0_x", "l0_x:\n- tests: [cpp/a.py::t, b.py::t]\n- tests: [cpp/a.py::u, b.py::t]")
    launches = sessions_of(source)["l0_x"].launches
    assert list(map(entries_of, launches)) == [["cpp/a.py::t", "cpp/a.py::u"], ["b.py::t"]]


@pytest.mark.parametrize("test", ["unittest/widgets/test_widgets.py", "unittest/widgets/test_widgets.py::test_slow"])
def test_a_test_that_gpus_run_does_not_move_to_the_cpu_list(gpumatrix, test):
    result = gpumatrix("plan", "--test", test, "--source", MINIATURE, "--json", gpus=[])
    ((launch,),) = (session["launches"] for session in json.loads(result.stdout)["sessions"])
    assert launch["gpus"] and launch["left-out"] and "-m" not in launch["args"]


def test_a_mistyped_unit_test_gets_the_nearest_names_of_its_file():
    session = next(iter(sessions_of(test="unittest/widgets/test_widgets.py::test_size[2]").values()))
    assert "did you mean 'test_sizes'" in session.launches[0].hint


def test_a_disagg_session_with_only_gtests_refuses_a_wheel(new_miniature):
    miniature = new_miniature()
    miniature.become_layout_c()
    result = miniature.run("disagg-80-ucx", "--wheel", miniature.wheel(), sm=80)
    assert result.code == 2 and "a wheel holds no gtests" in result.stderr, result
