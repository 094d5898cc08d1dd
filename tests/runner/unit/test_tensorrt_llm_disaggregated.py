"""Each disaggregated entry goes to the one session whose transport it uses. The tests here have upstream's forms."""

import pytest
from miniature import LISTS

from gpumatrix.matrix import expand
from gpumatrix.projects import load_project

TESTS = """
def get_test_config(description):
    config_map = {
        "plain":
        f"{root}/config_plain.yaml",
        "pinned": f"{root}/config_pinned.yaml",
    }

def run_test(description, transceiver_backend: str = "MOONCAKE"):
    # An old TRTLLM_USE_MPI_KVCACHE="1" is of no use here.
    get_test_config(description)

def test_described():
    run_test("pinned")

def test_described_by_parameter(description):
    get_test_config(description)

def test_default():
    get_test_config("plain")

def test_by_path():
    start(os.path.join(root, "test_configs/config_pinned.yaml"))

def test_nixl_in_name_only():
    start({"cache_transceiver_config": {"backend": "UCX"}, "backend": "pytorch"})

def test_by_variable():
    env["TRTLLM_USE_MPI_KVCACHE"] = "1"
    env.update({"TRTLLM_NIXL_KVCACHE_BACKEND": "UCX"})
    start(CacheTransceiverConfig(backend="DEFAULT"))

def test_helpers_default():
    run_test("other")

def test_overrides_helper():
    run_test("other", transceiver_backend="DEFAULT")

class TestModel:
    def _helper(self):
        start({"backend": "MPI"})

    def test_method(self):
        self._helper()

    @pytest.mark.parametrize("backend", ["UCX", "NIXL"])
    def test_parameter(self, backend):
        start({"backend": backend})
"""
EXPECTED = {
    "test_described": "ucx",
    "test_described_by_parameter[pinned-model]": "ucx",
    "test_default": "nixl",
    "test_by_path": "ucx",
    "test_nixl_in_name_only": "ucx",
    "test_by_variable": "mpi",
    "test_helpers_default": "mooncake",
    "test_overrides_helper": "nixl",
    "TestModel::test_method": "mpi",
    "TestModel::test_parameter[UCX]": "ucx",
    "test_that_is_gone": "nixl",
}


@pytest.fixture
def miniature(new_miniature):
    miniature = new_miniature()
    miniature.become_layout_c()
    return miniature


def test_each_entry_runs_once_under_its_own_transport(miniature):
    folder = miniature.source / "tests/integration/defs/disaggregated"
    (folder / "test_forms.py").write_text(TESTS)
    (folder / "test_configs").mkdir()
    for name, backend in (("plain", "DEFAULT  # backend: MPI"), ("pinned", "UCX")):
        text = f"backend: pytorch\ncache_transceiver_config:\n  backend: {backend}\n"
        (folder / f"test_configs/config_{name}.yaml").write_text(text)
    entries = "".join(f"  - disaggregated/test_forms.py::{name}\n" for name in EXPECTED)
    block = "- condition: {wildcards: {gpu: ['*a100*', '*l40*']}}\n  tests:\n"
    (miniature.source / LISTS / "test-db/l0_x.yml").write_text(f"l0_x:\n{block}{entries}")

    sessions = [each for each in expand(load_project(source=miniature.source).manifest) if "disagg-80" in each.name]

    places = [(word, each.transport) for each in sessions for launch in each.launches for word in launch.args]
    found = [(word.partition("::")[2], transport) for word, transport in places if word.startswith("--entry=")]
    assert sorted(found) == sorted(EXPECTED.items())


def test_a_session_without_entries_says_where_they_are(miniature):
    remark = "no entry of the lists uses ucx on SM 100; they run in disagg-100-nixl"
    assert remark in miniature.run("disagg-100-ucx", command="plan").stderr
    on_a_wheel = miniature.run("disagg-100-ucx", "--wheel", miniature.wheel(), sm=100)
    assert on_a_wheel.code == 2 and remark in on_a_wheel.stderr, on_a_wheel
    assert "no entry" not in miniature.run("disagg-90-ucx", command="plan").stderr


def test_mooncake_is_refused_before_the_build_where_the_image_lacks_it(miniature):
    (miniature.source / "docker").mkdir()
    stages = "FROM base AS devel\n# no mooncake\nFROM devel AS tritondevel\nRUN bash install_mooncake.sh\n"
    (miniature.source / "docker/Dockerfile.multi").write_text(stages)
    refused = miniature.run("disagg-90-mooncake", command="plan")
    assert refused.code == 2 and "tritondevel_build" in refused.stderr, refused
    assert miniature.run("disagg-90-mooncake", "--image", "own", command="plan").code == 0
