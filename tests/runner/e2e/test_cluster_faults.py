"""What goes wrong with a real Slurm is never a failed test, and leaves nothing behind."""

import shutil
import signal
import tempfile
import time
import uuid
from xml.etree import ElementTree

import pytest
from harness import FIXTURES, wait_until

from gpumatrix.runtime.base import SILENCE_SECONDS
from gpumatrix.supervisor import processes

pytestmark = pytest.mark.slow
PROJECT = FIXTURES / "cluster"
ON_SLURM = ("--cluster", "slurm", "--toolchain", "pinned")


def start_long(gpumatrix, slurm, *options, inside=(), env=None):
    """Returns once every rank is in its test."""
    started = gpumatrix.start(
        "-C", PROJECT, "run", "long", *ON_SLURM, *options, program=slurm.gpumatrix(*inside), env=env
    )
    wait_until(
        lambda: len(list(started.out.glob("long/both/started-*"))) == 4 or started.process.poll() is not None, 600
    )
    assert started.process.poll() is None, started.finish()
    return started


def check_incomplete(result, words):
    record = result.record("long")
    assert (result.code, record["verdict"], record["exit_code"]) == (3, "incomplete", 3), result
    assert words in record["error"] and words in result.stderr
    (launch,) = record["launches"]
    assert (
        launch["status"] == "cancelled" and not launch.get("failures") and "rank" not in result.stdout.lower().split()
    )
    assert ElementTree.parse(result.out / "long/junit.xml").find(".//error").get("type") == "incomplete"
    assert "incomplete" in (result.out / "long/report.html").read_text()


def controller_of(started):
    below = processes.descendants(started.process.pid)
    return next(pid for pid in below if "\0-m\0gpumatrix\0" in processes.read(pid, "cmdline"))


@pytest.mark.parametrize(
    ("harm", "node", "other"), [("kill", "n2", "n1"), ("kill", "n1", "n2"), ("cut_off", "n2", "n1")]
)
def test_a_lost_node_is_named_and_the_other_ends_its_ranks(gpumatrix, slurm, harm, node, other):
    started = start_long(gpumatrix, slurm)
    getattr(slurm, harm)(node)
    check_incomplete(started.finish(timeout=60), f"node {node} ")  # "was lost", or "failed" once Slurm knows
    assert not slurm.jobs() and not slurm.leftovers(other)
    if harm == "cut_off":
        wait_until(lambda: not slurm.leftovers(node), 20)


@pytest.mark.parametrize("harm", ["kill", "cut_off"])
def test_a_node_that_was_lost_before_the_start_is_named(gpumatrix, slurm, harm):
    getattr(slurm, harm)("n2")
    started = gpumatrix.start("-C", PROJECT, "run", "long", *ON_SLURM, program=slurm.gpumatrix())
    check_incomplete(started.finish(timeout=60), "node n2")
    assert not slurm.jobs() and not slurm.leftovers("n1")


def test_a_node_that_slurm_gives_up_is_named(gpumatrix, slurm):
    started = start_long(gpumatrix, slurm)
    slurm.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    check_incomplete(started.finish(timeout=60), "node n2 failed")
    wait_until(lambda: not slurm.leftovers("n1"), 20)


@pytest.mark.parametrize("where", ["own", "inside", "apptainer"])
def test_scancel_leaves_whole_reports_and_nothing_else(request, gpumatrix, slurm, where):
    env = {"PATH": request.getfixturevalue("apptainer_path")} if where == "apptainer" else None
    options = ("--runtime", "apptainer") if env else ()
    started = start_long(gpumatrix, slurm, *options, inside=("salloc", "-N2") if where == "inside" else (), env=env)
    (job,) = slurm.jobs()
    slurm.run("scancel", job)
    result = started.finish(timeout=60)
    if where == "inside":  # salloc's own status may be another
        wait_until((result.out / "long/report.html").exists, 60)
        assert result.record("long")["verdict"] == "incomplete" and not result.launches("long")["both"].get("failures")
    else:
        check_incomplete(result, f"Slurm job {job} was cancelled")
    wait_until(lambda: not slurm.leftovers("n1") and not slurm.leftovers("n2"), 20)


def test_preemption_with_a_grace_time_is_named(gpumatrix, new_slurm):
    partitions = "PartitionName=low Nodes=ALL PriorityTier=0 GraceTime=100\nPartitionName=high Nodes=ALL PriorityTier=9"
    slurm = new_slurm(MORE_SETTINGS=f"PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n{partitions}")
    started = start_long(gpumatrix, slurm, "--slurm-args=--partition=low")
    slurm.run("sbatch", "--partition=high", "-N2", "--exclusive", "--output=/dev/null", "--wrap=true")
    check_incomplete(started.finish(timeout=90), "was preempted")


def waiting_for(file):
    return f"touch {{out}}/up; until [ -e {file} ]; do sleep 0.1; done"


def test_a_suspension_is_waited_out_and_its_timeouts_do_not_count(gpumatrix, slurm, project, tmp_path):
    waits = waiting_for(tmp_path / "go")
    folder = project(
        f"""suites.s.launches = [
          {{ name = "patient", command = "{waits}" }},
          {{ name = "hasty", command = "{waits}; sleep 2", timeout = 30 }},
          {{ name = "fails-once", command = "{waits}; ! mkdir {tmp_path}/once" }},
          {{ name = "failed", pytest = "test_a.py", env.OUT = "{{out}}", test-timeout = 20 }},
        ]""",
        test_a_py=f"""
            import os
            def test_fails_once(): assert os.path.exists("{tmp_path}/go")
            def test_waits(): os.system("{waits.replace("{out}", "$OUT")}")""",
    )
    started = gpumatrix.start("-C", folder, "run", "s", *ON_SLURM, "--slots", 4, program=slurm.gpumatrix())
    wait_until(lambda: len(list(started.out.glob("s/*/up"))) == 4 and "test_fails_once" in started.stdout)
    (job,) = slurm.jobs()
    slurm.run("scontrol", "suspend", job)
    time.sleep(SILENCE_SECONDS + 15)
    (tmp_path / "go").touch()
    slurm.run("scontrol", "resume", job)
    result = started.finish(timeout=60)
    launches = result.launches("s")
    assert [each["status"] for each in launches.values()] == [
        "passed",
        "passed",
        "failed",
        "failed",
    ] and result.code == 1, result
    assert [failure["test"] for failure in launches["failed"]["failures"]] == ["test_a.py::test_fails_once"], result
    assert all(len(each["attempts"]) == 1 for each in launches.values())


@pytest.mark.parametrize("harm", ["kill", "down"])
def test_the_launches_on_other_nodes_finish_when_one_is_lost(gpumatrix, slurm, project, tmp_path, harm):
    waits = waiting_for(tmp_path / "go")
    folder = project(f"""suites.s.launches = [
      {{ name = "first", command = "{waits}", gpus = 1, timeout = 900 }},
      {{ name = "second", command = "{waits}", gpus = 1, timeout = 800 }},
      {{ name = "later", command = "true", gpus = 1, timeout = 100 }},
      {{ name = "wide", command = "true", ranks = 2, nodes = 2, gpus = 2, timeout = 10 }},
    ]
    project.name = "lost-{uuid.uuid4().hex}"  # or the history would decide which launch gets which node
    project.cpu = true""")
    options = ("--slots", 1, "--device", "cpu")
    started = gpumatrix.start("-C", folder, "run", "s", *ON_SLURM, *options, program=slurm.gpumatrix())
    wait_until(lambda: len(list(started.out.glob("s/*/up"))) == 2)
    if harm == "kill":
        slurm.kill("n2")
    else:
        slurm.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    wait_until(lambda: "the launches that can go on" in started.stdout, 60)
    (tmp_path / "go").touch()
    result = started.finish(timeout=60)
    statuses = [each["status"] for each in result.launches("s").values()]
    assert (result.code, statuses) == (3, ["passed", "cancelled", "passed", "cancelled"]), result
    assert "node n2" in result.launches("s")["second"]["reason"] and not slurm.jobs()


def test_a_kill_for_memory_is_named(gpumatrix, new_slurm, project):
    accounting = "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherFrequency=1\nJobAcctGatherParams=OverMemoryKill"
    slurm = new_slurm(MORE_SETTINGS=f"SelectTypeParameters=CR_Core_Memory\n{accounting}")
    hoard = "python3 -c 'import time; kept = bytes(range(256)) * (4 << 20); time.sleep(100)'"
    folder = project(f'suites.s.launches = [{{ name = "a", command = "{hoard}" }}]')
    result = gpumatrix("-C", folder, "run", "s", *ON_SLURM, "--slurm-args=--mem=400", program=slurm.gpumatrix())
    assert result.code == 3 and "for using too much memory" in result.stderr, result


def test_the_time_limit_is_named(gpumatrix, slurm):
    started = start_long(gpumatrix, slurm, "--slurm-args", "--time=1")
    check_incomplete(started.finish(timeout=180), "reached its time limit")
    wait_until(lambda: not slurm.leftovers("n1") and not slurm.leftovers("n2"), 20)


def test_scancel_of_a_batch_job_leaves_whole_reports(gpumatrix, slurm, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/sh\nexec "$@"\n')
    started = start_long(gpumatrix, slurm, inside=("sbatch", "--wait", "-N2", f"--output={tmp_path}/said", script))
    slurm.run("scancel", *slurm.jobs())
    result = started.finish(timeout=90)
    wait_until((result.out / "long/report.html").exists, 40)
    assert result.record("long")["verdict"] == "incomplete" and not result.launches("long")["both"].get("failures")
    wait_until(lambda: not slurm.leftovers("n1") and not slurm.leftovers("n2"), 20)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("is_queued", [False, True])
def test_the_allocation_is_given_back_however_the_run_ends(gpumatrix, slurm, number, is_queued):
    if is_queued:
        slurm.run("salloc", "--no-shell", "-N2", "--exclusive")
        others = slurm.jobs()
        started = gpumatrix.start("-C", PROJECT, "run", "long", *ON_SLURM, program=slurm.gpumatrix())
        wait_until(lambda: "waits in the queue" in started.stdout)
    else:
        others, started = [], start_long(gpumatrix, slurm)
    processes.send([controller_of(started)], number)
    result = started.finish(timeout=20)
    if number == signal.SIGINT:
        assert (result.code, result.record("long")["verdict"], slurm.jobs()) == (130, "incomplete", others), result
    wait_until(lambda: slurm.jobs() == others and not slurm.leftovers("n1") and not slurm.leftovers("n2"), 20)


def test_the_allocation_is_given_back_though_salloc_was_killed(gpumatrix, slurm):
    started = start_long(gpumatrix, slurm)
    (salloc,) = [pid for pid in processes.descendants(started.process.pid) if processes.program(pid) == "salloc"]
    processes.send([salloc], signal.SIGKILL)
    processes.send([controller_of(started)], signal.SIGINT)
    assert started.finish(timeout=20).code == 130 and not slurm.jobs()


def test_a_job_that_is_cancelled_in_the_queue_is_exit_3(gpumatrix, slurm):
    slurm.run("salloc", "--no-shell", "-N2", "--exclusive")
    started = gpumatrix.start("-C", PROJECT, "run", "long", *ON_SLURM, program=slurm.gpumatrix())
    wait_until(lambda: "waits in the queue" in started.stdout)
    slurm.run("scancel", max(slurm.jobs()))
    check_incomplete(started.finish(timeout=30), "cancelled while it waited")


@pytest.mark.parametrize("what", ["the source", "the cache", "the results folder"])
def test_a_folder_that_is_not_shared_is_refused_before_the_build_ends(gpumatrix, slurm, project, tmp_path, what):
    folder = project(f"""
        build.run = "sleep 100; touch {tmp_path}/built"
        suites.s.launches = [{{ name = "a", command = "true" }}]
    """)
    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        source = shutil.copytree(folder, f"{private}/p") if what == "the source" else folder
        out = ("--out", private) if what == "the results folder" else ()
        env = {"GPUMATRIX_CACHE": private} if what == "the cache" else {}
        inside = slurm.gpumatrix("salloc", "-N2")
        result = gpumatrix("-C", source, "run", "s", "--cluster", "slurm", *out, program=inside, env=env)
    assert result.code == 3 and not (tmp_path / "built").exists(), result
    assert f"{what}, {private}" in result.stderr and "is not shared with n1 and n2" in result.stderr


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (["--slurm-args", "--partition=mian"], 2, "no partition 'mian'; did you mean 'main'?"),
        (["--slurm-args=--no-such-option"], 2, "correct --slurm-args"),
        (["--slurm-args=--mem=900G"], 3, "Slurm granted no nodes"),
        (["--slurm-args=-N1"], 3, "needs 2 nodes, and can have 1"),
        (["--runtime", "docker"], 2, "choose --runtime enroot, apptainer or podman"),
        (["--slurm-args=--container-mounts=/a:/b"], 2, "cannot follow --container-mounts"),
        (["--slurm-args=--container-image=x", "--runtime", "host"], 2, "which --runtime host contradicts"),
    ],
)
def test_what_slurm_cannot_give_is_explained(gpumatrix, slurm, options, code, words):
    result = gpumatrix("-C", PROJECT, "run", "long", *ON_SLURM, *options, program=slurm.gpumatrix())
    assert result.code == code and words in str(result) and not slurm.jobs(), result
