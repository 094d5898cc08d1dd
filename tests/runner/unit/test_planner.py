"""Where a session's launches run, and which cannot, on hosts that are only described."""

import json
import tomllib

import pytest
from harness import made_up_gpus

from gpumatrix.machine.gpus import Gpu, Inventory
from gpumatrix.machine.host import Host
from gpumatrix.manifest import parse_manifest
from gpumatrix.matrix import expand
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import plan_session
from gpumatrix.plan.work import build_key

MANIFEST = """
    build.run = ["make"]
    prepare.engines = { run = ["convert"], gpus = 4 }
    waivers = [{ launch = "waived", action = "skip", reason = "known" }]
    [suites.s]
    sm = [90]
    launches = [
      { name = "cpu", command = "true", timeout = 10 },
      { name = "two", command = "true", ranks = 2, gpus = 2, mpirun-args = "--map-by ppr:{ranks}:node" },
      { name = "large", command = "true", gpus = 1, gpu-memory = 50000 },
      { name = "prepared", command = "true", needs = ["engines"] },
      { name = "waived", command = "true", gpus = 8 },
    ]
"""


def host(count=0, sm="90", memory=80_000, **inventory):
    gpus = tuple(Gpu(f"GPU-{number}", "Made-up", sm, memory) for number in range(count))
    return Host(8, 4000, 4000, Inventory(gpus, **inventory))


def plan(on, project="", text=MANIFEST, **options):
    manifest = parse_manifest(tomllib.loads(f"{project}\n{text}"), "test")
    return plan_session(manifest, expand(manifest)[0], on, Options(**options))


def names(planned):
    return " ".join(launch.name for launch in planned.launches)


@pytest.mark.parametrize(
    ("on", "project", "device", "runs"),
    [
        (host(4), "", "gpu", "cpu two large prepared"),
        (host(2), "", "gpu", "cpu two large"),
        (host(1), "", "gpu", "cpu large"),
        (host(1), "project.share-gpus = true", "gpu", "cpu two large prepared"),
        (host(4, memory=40_000), "project.share-gpus = true", "gpu", "cpu two prepared"),
        (host(4, memory=0), "", "gpu", "cpu two large prepared"),
        (host(), "", "cpu", "cpu"),
        (host(4, sm="80"), "", "cpu", "cpu"),
        (host(), "project.cpu = true", "cpu", "cpu two large prepared"),
        (host(lost=True, problems=("GPU 0 is lost",)), "project.cpu = true", "cpu", "cpu"),
    ],
)
def test_what_runs_where(on, project, device, runs):
    planned = plan(on, project)
    assert (planned.device, names(planned)) == (device, runs)
    assert planned.left_out.keys() == {"cpu", "two", "large", "prepared"} - set(runs.split())


def test_the_device_option_overrules_the_host():
    on_cpu = plan(host(4), "project.cpu = true", device="cpu")
    assert (on_cpu.device, on_cpu.gpus) == ("cpu", ())
    assert on_cpu.notes == ("sm_90 compiled, not executed: running on the CPU (--device cpu was given)",)
    assert names(plan(host(), "project.cpu = true", device="gpu")) == "cpu"


def test_an_obstacle_is_the_reason_without_its_remedy():
    planned = plan(host(4, sm="80"))
    obstacle = "needs 2 GPUs: sm_90 code does not run on this host's 4 x Made-up (sm_80, 80000 MiB)"
    assert planned.obstacles["two"] == obstacle
    assert planned.left_out["two"] == f"{obstacle}; choose a session for SM 80, or use --build-only"


def test_host_memory_counts_without_any_gpu():
    planned = plan(host(), text='suites.s.launches = { name = "a", command = "true", host-memory = 4001 }')
    assert planned.left_out == {"a": "needs 4001 MiB of host memory, and this host has 4000"}


def test_a_build_needs_no_gpu_and_runs_no_launch():
    planned = plan(host(), build_only=True)
    reasons = [planned.why_not_run(launch) for launch in planned.session.launches]
    assert (planned.left_out, reasons) == ({}, ["--build-only was given"] * 4 + ["waived: known"])


def test_sessions_share_a_build_unless_it_mentions_an_axis_in_which_they_differ():
    def builds(command):
        suite = {"sm": [80, 90], "family": ["gpt", "llama"], "launches": {"name": "a", "command": "true"}}
        manifest = parse_manifest({"build": {"run": [command]}, "suites": {"s": suite}}, "test")
        return len({build_key(manifest, session) for session in expand(manifest)})

    assert (builds("make"), builds("make {family}")) == (2, 4)


def test_the_command_shows_what_the_planner_decided(gpumatrix, project):
    arguments = ("plan", "--timeout-scale", 3, "--env", "A=1")
    settings = {"cwd": project(MANIFEST), "gpus": made_up_gpus(1)}
    (shown,) = json.loads(gpumatrix(*arguments, "--json", **settings).stdout)["sessions"]
    cpu, two, large, *_ = shown["launches"]
    assert (shown["device"], cpu["timeout"], cpu["env"]) == ("gpu", 30, {"A": "1"})
    assert two["mpirun-args"] == ["--map-by", "ppr:2:node"]
    assert two["left-out"].startswith("needs 2 GPUs, and this host has 1") and "left-out" not in large
    text = gpumatrix(*arguments, **settings).stdout
    assert "  device: gpu\n" in text and "    mpirun-args: --map-by ppr:2:node\n" in text
    assert f"    left-out: {two['left-out']}\n" in text


@pytest.mark.parametrize("option", ["--out", "--models", "--waivers", "--source", "-C"])
def test_the_home_of_an_unknown_user_is_a_usage_error(gpumatrix, option):
    result = gpumatrix("plan", option, "~no-such-user/x")
    assert result.code == 2 and "no known user's home" in result.stderr, result


PICKY = """
    [suites.s]
    sm = [90]
    plain-name = true
    launches = [
      { name = "named", command = "true", gpus = 1, gpu-model = ["*h100*", "MADE-*"] },
      { name = "other", command = "true", gpus = 1, gpu-model = "*b200*" },
      { name = "large", command = "true", gpus = 8, optional = true },
    ]
"""


def test_a_launch_runs_only_on_its_gpu_model_unless_any_will_do():
    planned = plan(host(2), text=PICKY)
    assert (planned.session.name, names(planned)) == ("s", "named")
    assert "named *b200*" in planned.left_out["other"] and "--any-gpu" in planned.left_out["other"]
    assert names(plan(host(2), text=PICKY, any_gpu=True)) == "named other"


def test_any_gpu_takes_another_sm_only_where_nothing_is_compiled_for_one():
    assert names(plan(host(2, sm="80"), text=PICKY, any_gpu=True)) == "named other"
    assert names(plan(host(2, sm="80"), 'build.run = ["make"]', text=PICKY, any_gpu=True)) == ""


@pytest.mark.parametrize(("gpus", "missed"), [(2, ["other"]), (0, ["named", "other", "large"])])
def test_an_optional_launch_is_missed_only_where_nothing_else_runs(gpus, missed):
    planned = plan(host(gpus), text=PICKY)
    assert [launch.name for launch in planned.session.launches if planned.misses(launch)] == missed
