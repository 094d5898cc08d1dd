"""Launches on the nodes of a real Slurm. test_cluster_faults.py has what goes wrong with the cluster itself."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from harness import FIXTURES, ROOT, made_up_gpus, wait_until
from test_debug import Terminal
from test_faults import EXPECTED, check, under_mpich

from gpumatrix.reports.html.timeline import timeline
from gpumatrix.results import load_record
from gpumatrix.runtime.base import SILENCE_SECONDS

PROJECT = FIXTURES / "cluster"
ON_SLURM = ("--cluster", "slurm", "--toolchain", "pinned")
MPIS = ["openmpi", "mpich"]
slow = pytest.mark.slow
in_turn = pytest.mark.xdist_group("spinning nodes")  # side by side, their ranks would starve gdb


def fetch_environment(gpumatrix, folder, session):
    """The cluster has no network."""
    result = gpumatrix("-C", folder, "run", session, "--runtime", "host", "--toolchain", "pinned", "--build-only")
    assert result.code == 0, result


def explanation(result, label):
    return result.stdout.partition(f"FAILED {label}: ")[2].partition("\n\n")[0]


@slow
def test_ranks_start_on_two_nodes_without_mpirun(gpumatrix, slurm):
    fetch_environment(gpumatrix, PROJECT, "without-mpirun")
    result = gpumatrix("-C", PROJECT, "run", "without-mpirun", *ON_SLURM, program=slurm.gpumatrix())
    launch = result.launches("without-mpirun")["a"]
    assert (launch["nodes"], launch["rank"], launch["cause"]) == (["n1", "n1", "n2", "n2"], 3, "exit"), result
    assert (result.out / "without-mpirun/a/rank-3.log").read_text() == "3/4 1 1\n"


@slow
def test_ranks_start_warm_on_two_nodes(gpumatrix, slurm, tmp_path):
    folder = shutil.copytree(FIXTURES / "warm", tmp_path / "warm")
    with (folder / "gpumatrix.toml").open("a") as manifest:
        manifest.write('[[suites.s.launches]]\nname = "a"\npytest = "test_ranks.py"\nfilter = "not one_job"\n')
        manifest.write("ranks = 2\nnodes = 2\n")
    for expectation in ("fresh", "warm"):
        options = (*ON_SLURM, f"--env=EXPECT={expectation}")
        result = gpumatrix("-C", folder, "run", "s", *options, program=slurm.gpumatrix())
        assert (result.code, result.launches("s")["a"]["nodes"]) == (0, ["n1", "n2"]), result
    assert (slurm.leftovers("n1"), slurm.leftovers("n2")) == ([], [])


def test_two_nodes_pass_a_crash_on_the_second_is_named_and_nothing_stays(gpumatrix, slurm):
    chosen = ("spread-openmpi", "faults-openmpi", "--only", "a-*", "--only", "crash")
    result = gpumatrix("-C", PROJECT, "run", *chosen, *ON_SLURM, program=slurm.gpumatrix())
    assert result.code == 1, result
    spread = result.launches("spread-openmpi")
    assert [(each["status"], each["nodes"]) for each in spread.values()] == [
        ("passed", ["n1", "n1", "n2"]),
        ("passed", ["n1", "n1", "n2", "n2"]),
    ]
    assert "--cluster slurm" in spread["a-4"]["rerun"]
    text = explanation(result, "faults-openmpi/crash")
    assert text.startswith("crash on rank 3 (n2) in test_nodes.py::test_crashes") and "test_nodes.py:" in text
    outcomes = [case["outcome"] for case in result.launches("faults-openmpi")["crash"]["cases"]]
    assert outcomes == ["failed", "passed"]
    assert "rank 3 (n2)" in (result.out / "faults-openmpi/report.html").read_text()
    assert "rank 3 (n2)" in ElementTree.parse(result.out / "faults-openmpi/junit.xml").find(".//error").get("message")
    assert (slurm.jobs(), slurm.leftovers("n1"), slurm.leftovers("n2")) == ([], [], [])


@slow
@in_turn
@pytest.mark.parametrize("mpi", MPIS)
def test_faults_on_the_second_node_are_named_as_on_one_host(gpumatrix, slurm, mpi):
    sessions = [f"{suite}-{mpi}" for suite in ("spread", "faults", "rarer")]
    fetch_environment(gpumatrix, PROJECT, sessions[0])
    result = gpumatrix("-C", PROJECT, "run", *sessions, *ON_SLURM, "--slots", 1, "-j", 2, program=slurm.gpumatrix())
    assert result.record(f"spread-{mpi}")["verdict"] == "passed", result
    launches = result.launches(f"faults-{mpi}") | result.launches(f"rarer-{mpi}")
    assert {name: (each.get("cause"), each.get("rank")) for name, each in launches.items()} == {
        "crash": ("crash", 3),
        "stranded": ("assertion", 3),
        "deadlock": ("hang", None),
        "timeout": ("hang", None),
        "lopsided": ("hang", None),
        "patient": (None, None),
    }, result
    for name in ("crash", "stranded", "deadlock"):
        assert launches[name]["cases"][-1]["outcome"] == "passed"
    for name in ("deadlock", "lopsided"):
        assert "deadlock" in launches[name]["failures"][0]["message"]
    assert "ranks 0, 1, 2 (n1, n2) in MPI_Recv" in explanation(result, f"faults-{mpi}/stranded")
    deadlock = explanation(result, f"faults-{mpi}/deadlock")
    assert "ranks 0, 1, 2 (n1, n2) in MPI_Barrier" in deadlock and "rank 3 (n2) in MPI_Recv" in deadlock
    assert "workers" not in deadlock
    assert "rank 3 (n2) in " in explanation(result, f"rarer-{mpi}/timeout")
    assert (slurm.leftovers("n1"), slurm.leftovers("n2")) == ([], [])


@slow
def test_under_mpich_a_node_whose_ranks_never_join_is_named(gpumatrix, slurm):
    fetch_environment(gpumatrix, PROJECT, "absent-mpich")
    result = gpumatrix("-C", PROJECT, "run", "absent-mpich", *ON_SLURM, program=slurm.gpumatrix())
    assert explanation(result, "absent-mpich/a").startswith("exit on rank 1 (n2)"), result


@slow
def test_under_open_mpi_such_a_node_ends_the_launch_at_once(gpumatrix, slurm):
    result = gpumatrix("-C", PROJECT, "run", "absent-openmpi", *ON_SLURM, program=slurm.gpumatrix())
    text = explanation(result, "absent-openmpi/a")
    assert "rank 0 (n1) in MPI_Init" in text and "rank 1 (n2) had exited" in text, result
    assert result.launches("absent-openmpi")["a"]["seconds"] < 60


@slow
@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("project", ["faults", "harder_faults"])
def test_the_fault_projects_get_the_same_verdicts_over_two_nodes(gpumatrix, slurm, tmp_path, project, mpi):
    folder = (
        under_mpich(tmp_path, project, "5.") if mpi == "mpich" else shutil.copytree(FIXTURES / project, tmp_path / "p")
    )
    manifest = folder / "gpumatrix.toml"
    manifest.write_text(re.sub(r'\b(ranks = [2-9])\b(?!.*"direct")', r"\1, nodes = 2", manifest.read_text()))
    fetch_environment(gpumatrix, folder, "deadlock")
    callers = {name: value for want in EXPECTED[project].values() for name, value in want.get("caller", {}).items()}
    options = ("--slots", 1, "--jobs", 3, "--timeout-scale", 2, *ON_SLURM)
    result = gpumatrix("-C", folder, "run", "*", *options, program=slurm.gpumatrix(), env=callers)
    spread = [name for name in EXPECTED[project] if "n2" in result.launches(name)["a"].get("nodes", ())]
    assert len(spread) >= 10, result
    result.stdout = re.sub(r" \(n[12](, n2)?\)", "", result.stdout)  # the answers are those of one host
    for session, want in EXPECTED[project].items():
        check(result, session, want)
    assert (slurm.leftovers("n1"), slurm.leftovers("n2")) == ([], [])


@slow
@pytest.mark.parametrize("runtime_name", ["host", "apptainer"])
def test_the_reference_project_qualifies_the_fabric(request, gpumatrix, slurm, runtime_name):
    env = {"PATH": request.getfixturevalue("apptainer_path")} if runtime_name == "apptainer" else {}
    arguments = ("run", "disagg-90-ucx", "multinode-90-ucx", "--cluster", "slurm", "--runtime", runtime_name)
    result = gpumatrix("-C", ROOT, *arguments, program=slurm.gpumatrix(), env=env)
    assert result.code == 0, result
    cases = {case["name"]: case for case in result.launches("multinode-90-ucx")["bandwidth"]["cases"]}
    figures = cases["Bandwidth.OneLargeRequest"]["properties"]
    assert (figures["context_host"], figures["generation_host"], figures["route"]) == ("n1", "n2", "UCX tcp/eth0")
    assert {each["nodes"][0] for each in result.launches("disagg-90-ucx").values()} == {"n1", "n2"}
    assert (slurm.jobs(), slurm.leftovers("n1"), slurm.leftovers("n2")) == ([], [], [])


@slow
def test_only_the_granted_gpus_are_used_and_each_has_a_lane(gpumatrix, new_slurm, project):
    slurm = new_slurm(gpus=4)
    folder = project("""
        prepare.engine = { run = "echo $(hostname) $CUDA_VISIBLE_DEVICES > {prepared}/engine", gpus = 1 }
        prepare.download = { run = "hostname > {prepared}/download" }
        [suites.s]
        needs = ["engine", "download"]
        launches = [
          { name = "wide", command = "echo $CUDA_VISIBLE_DEVICES", ranks = 4, gpus = 4, nodes = 2 },
          { name = "one", command = "sleep 2; cat {prepared}/*", ranks = [1, 2], gpus = 2 },
        ]""")
    slurm.run("salloc", "--no-shell", "-N2", "--mem=100", "--gres=gpu:1")  # so ours are not the first
    inside = slurm.gpumatrix("salloc", "-N2", "--mem=1000", "--gres=gpu:2")
    result = gpumatrix("-C", folder, "run", "s", *ON_SLURM, program=inside, gpus=made_up_gpus(4))
    assert result.code == 0, result
    launches, granted = result.launches("s"), [f"{node}:GPU-000{n}" for node in ("n1", "n2") for n in (1, 2)]
    assert launches["wide"]["gpus"] == granted
    assert {(result.out / f"s/wide/rank-{n}.log").read_text().strip() for n in range(4)} == {"GPU-0001,GPU-0002"}
    assert {launches[name]["nodes"][0] for name in ("one-1", "one-2")} == {"n1", "n2"}
    assert (result.out / "s/one-1/rank-0.log").read_text().split() == ["head", "n1", "GPU-0001"]
    assert [name for name, _ in timeline([load_record((result.out / "s/run.json").read_text(), "")]).lanes] == granted
    assert len(slurm.jobs()) == 1


@slow
def test_a_sick_gpu_is_passed_over_and_gpus_that_were_not_granted_are_not_used(gpumatrix, new_slurm, project):
    slurm = new_slurm(gpus=2)
    folder = project('suites.s.launches = [{ name = "a", command = "true", gpus = 1 }]')
    gpus = [*made_up_gpus(1, ecc=3), *made_up_gpus(1, first=1)]
    arguments = ("-C", folder, "run", "s", *ON_SLURM)
    result = gpumatrix(*arguments, "--slurm-args", "--gres=gpu:2", program=slurm.gpumatrix(), gpus=gpus)
    launch = result.launches("s")["a"]
    assert (result.code, launch["gpus"]) == (0, ["n1:GPU-0001"]) and "n1:GPU-0000 has 3 uncorrected" in launch["notes"][
        0
    ]
    result = gpumatrix(*arguments, program=slurm.gpumatrix("salloc", "-N1"), gpus=gpus)
    assert result.code == 3 and "Slurm has no GPU in job" in result.stdout + result.stderr, result


@slow
def test_the_build_comes_before_the_queue_and_the_wait_is_shown(gpumatrix, slurm, project):
    folder = project("""
        build.run = "hostname > {build}/made"
        suites.s.launches = [{ name = "a", command = "cat {build}/made", expect = "head", ranks = 2, nodes = 2 }]""")
    slurm.run("salloc", "--no-shell", "-N2", "--exclusive")
    (blocker,) = slurm.jobs()
    started = gpumatrix.start("-C", folder, "run", "s", *ON_SLURM, program=slurm.gpumatrix())
    wait_until(lambda: "waits in the queue" in started.stdout)
    assert started.stdout.index("build: ") < started.stdout.index("asking Slurm: salloc --nodes=2")
    slurm.run("scancel", blocker)
    assert started.finish().code == 0 and not slurm.jobs()


@slow
def test_a_failed_build_asks_for_no_node(gpumatrix, slurm, project):
    folder = project('build.run = "false"\nsuites.s.launches = [{ name = "a", command = "true" }]')
    result = gpumatrix("-C", folder, "run", "s", *ON_SLURM, program=slurm.gpumatrix())
    assert result.code == 4 and not slurm.run("squeue", "-h", "--states=all"), result


@slow
def test_a_batch_job_uses_its_own_nodes(gpumatrix, slurm, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/sh\nexec "$@"\n')
    batch = slurm.gpumatrix("sbatch", "--wait", "-N2", "--ntasks-per-node=4", f"--output={tmp_path}/said", script)
    result = gpumatrix("-C", PROJECT, "run", "spread-openmpi", *ON_SLURM, program=batch)
    assert result.code == 0, (tmp_path / "said").read_text()
    assert result.record("spread-openmpi")["machine"]["nodes"] == "n1, n2"
    assert len(slurm.run("squeue", "-h", "--states=all").splitlines()) == 1


@slow
def test_each_task_of_an_array_keeps_to_its_own_node(gpumatrix, slurm, project, tmp_path):
    meet = f"touch {tmp_path}/$(hostname); until [ -e {tmp_path}/n1 -a -e {tmp_path}/n2 ]; do sleep 0.1; done"
    folder = project(f'suites.s.launches = [{{ name = "a", command = "{meet}", timeout = 60 }}]')
    script = tmp_path / "job.sh"
    script.write_text(f'#!/bin/sh\nexec "$@" --out {tmp_path}/task-$SLURM_ARRAY_TASK_ID\n')
    batch = slurm.gpumatrix("sbatch", "--wait", "--array=0-1", "--exclusive", f"--output={tmp_path}/said-%a", script)
    result = gpumatrix("-C", folder, "run", "s", *ON_SLURM, program=batch)
    assert result.code == 0, [path.read_text() for path in tmp_path.glob("said-*")]
    records = [json.loads(path.read_text()) for path in tmp_path.glob("task-*/s/run.json")]
    assert sorted(each["machine"]["nodes"] for each in records) == ["n1", "n2"]


@slow
@pytest.mark.parametrize("threads", [1, 2])
def test_cores_with_two_threads(gpumatrix, new_slurm, threads):
    slurm = new_slurm(PROCESSORS="Sockets=1 CoresPerSocket=4 ThreadsPerCore=2")
    options = ("--only", "a-4", f"--slurm-args=--threads-per-core={threads}")
    result = gpumatrix("-C", PROJECT, "run", "spread-openmpi", *ON_SLURM, *options, program=slurm.gpumatrix())
    assert result.code == 0, result
    assert set(result.launches("spread-openmpi")["a-4"]["nodes"]) == {"n1", "n2"}


@slow
def test_a_long_prolog_is_waited_for(gpumatrix, new_slurm, tmp_path):
    prolog = tmp_path / "prolog"
    prolog.write_text(f"#!/bin/sh\n/bin/sleep {SILENCE_SECONDS + 10}\n")
    prolog.chmod(0o755)
    slurm = new_slurm(MORE_SETTINGS=f"Prolog={prolog}\nMessageTimeout=90")
    result = gpumatrix("-C", PROJECT, "run", "spread-openmpi", "--only", "a-4", *ON_SLURM, program=slurm.gpumatrix())
    assert result.code == 0, result


@slow
def test_no_agent_listens_on_the_network(gpumatrix, slurm, project):
    folder = project(
        'suites.s.launches = [{ name = "a", command = "touch {out}/up; sleep 100", ranks = 2, nodes = 2 }]'
    )
    started = gpumatrix.start("-C", folder, "run", "s", *ON_SLURM, program=slurm.gpumatrix())
    wait_until((started.out / "s/a/up").exists)
    for node in ("n1", "n2"):
        listeners = slurm.run("ss", "-Hltunp", host=node)
        assert "slurmd" in listeners and "python" not in listeners


@slow
def test_repro_repeats_a_failure_on_one_host_and_says_so(gpumatrix, slurm):
    failed = gpumatrix("-C", PROJECT, "run", "faults-openmpi", "--only", "crash", *ON_SLURM, program=slurm.gpumatrix())
    again = gpumatrix("-C", PROJECT, "repro", failed.out, "--here", "--yes")
    assert again.code == 1 and "crash ran on n1 and n2 of a cluster, and is repeated on one host" in again.stdout, again
    launch = again.launches("faults-openmpi")["crash"]
    assert (launch["cause"], launch["rank"], "nodes" in launch) == ("crash", 3, False) and "--one-host" in launch[
        "rerun"
    ]
    there = gpumatrix(
        "-C", PROJECT, "repro", failed.out, "--here", "--yes", "--cluster", "slurm", program=slurm.gpumatrix()
    )
    assert there.code == 1 and there.launches("faults-openmpi")["crash"]["nodes"][-1] == "n2", there


@slow
def test_a_rank_on_the_second_node_is_debugged(slurm):
    chosen = ("faults-openmpi", "--only", "crash", "--rank", 3)
    screen = Terminal("-C", PROJECT, "debug", *chosen, *ON_SLURM, program=slurm.gpumatrix())
    screen.type("shell hostname")
    screen.expect(r"\nn2\b")
    screen.type("continue")
    screen.expect("SIGSEGV")
    screen.type("kill")
    screen.type("quit")
    assert screen.status() == 0 and not slurm.jobs() and not slurm.leftovers("n1")


@slow
def test_doctor_checks_the_nodes(gpumatrix, new_slurm):
    slurm = new_slurm(gpus=1)
    result = gpumatrix("-C", PROJECT, "doctor", "--cluster", "slurm", program=slurm.gpumatrix(), gpus=made_up_gpus(1))
    assert result.code == 0, result
    assert re.search(r"ok +node n2 .*10\.77\.0\.12 on eth0", result.stdout) and "n2:GPU-0000" in result.stdout
    result = gpumatrix(
        *("-C", PROJECT, "doctor", "--cluster", "slurm"), program=slurm.gpumatrix(), gpus=made_up_gpus(1, ecc=2)
    )
    assert result.code == 3 and "n1:GPU-0000 has 2 uncorrected" in result.stdout and not slurm.jobs(), result


def test_without_a_cluster_a_launch_for_two_nodes_is_left_out_or_folded(gpumatrix, project):
    command = "test $LOCAL_WORLD_SIZE = 2"
    folder = project(f'suites.s.launches = [{{ name = "a", command = "{command}", ranks = 2, nodes = 2 }}]')
    result = gpumatrix("-C", folder, "run", "s", "--runtime", "host")
    assert result.code == 3 and "needs 2 nodes, and this is one host; use --cluster slurm" in str(result), result
    result = gpumatrix("-C", folder, "run", "s", "--runtime", "host", "--one-host")
    assert result.code == 0 and "all their ranks on one host" in result.record("s")["notes"][0], result
    plan = json.loads(gpumatrix("-C", folder, "plan", "--json").stdout)
    assert plan["sessions"][0]["launches"][0]["nodes"] == 2
