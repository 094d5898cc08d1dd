"""The parts of a cluster's run that need no cluster: merging streams, packing, and MPI's settings."""

import asyncio
import json
import zlib

import pytest

from gpumatrix.cluster.joint import Merger
from gpumatrix.errors import UsageError
from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.scheduler import Limits, ResourceRequest, Scheduler
from gpumatrix.matrix import expand
from gpumatrix.plan.options import Options
from gpumatrix.plan.tailoring import check_launches
from gpumatrix.projects import load_project
from gpumatrix.supervisor.launchers import LAUNCHERS, openmpi_settings
from gpumatrix.verdict.attempt.stream import Stream


class Nodes:
    def __init__(self):
        self.stream, self.events, self._checksums = Stream(), [], [0, 0]
        self.merger = Merger(["n1", "n2"], self._take, lambda *_: None, lambda *_: None)

    def _take(self, line):
        if event := self.stream.read(line):
            self.events.append((event["event"], event.get("rank")))

    def say(self, node, event, arrives=True, **details):
        line = json.dumps({"event": event, "t": 0, **details}).encode()
        self._checksums[node] = zlib.crc32(line + b"\n", self._checksums[node])
        if arrives:
            self.merger.feed(node, line)

    def end(self, node):
        self.merger.feed(node, json.dumps({"event": "end", "checksum": self._checksums[node]}).encode())


@pytest.mark.parametrize("flaw", [None, "a line is lost", "its end is lost", "a line follows its end"])
def test_a_pass_needs_the_whole_stream_of_every_node(flaw):
    nodes = Nodes()
    nodes.say(0, "rank-started", rank=0)
    nodes.say(1, "rank-started", rank=1, arrives=flaw != "a line is lost")
    nodes.end(0)
    if flaw != "its end is lost":
        nodes.end(1)
    if flaw == "a line follows its end":
        nodes.say(1, "tests-ended", rank=1)
    nodes.merger.finish()
    assert nodes.stream.whole == (flaw is None)


def test_what_a_slow_node_said_earlier_comes_before_another_nodes_ending():
    nodes = Nodes()
    nodes.say(0, "rank-ended", rank=0, status=1)
    nodes.say(0, "launcher-ended", status=1)
    nodes.say(1, "problem", rank=1, cause="assertion", test="t", message="the cause")
    nodes.say(1, "rank-ended", rank=1, status=1)
    assert not nodes.events
    nodes.merger.release()
    assert nodes.events == [("problem", 1), ("rank-ended", 0), ("rank-ended", 1), ("launcher-ended", None)]


def test_a_stop_is_told_once_and_after_all_that_came_before_it():
    nodes = Nodes()
    nodes.say(0, "stopping", reason="timeout")
    nodes.say(1, "test-started", rank=1, test="t")
    nodes.say(1, "stopping", reason="timeout")
    nodes.merger.release()
    assert nodes.events == [("test-started", 1), ("stopping", None)]


def granted_at_once(requests, limits):
    async def reserve_all():
        scheduler, granted = Scheduler(limits, nodes=["n1", "n2"]), {}

        async def reserve(request):
            async with scheduler.reserve(request) as grants:
                granted[request.label] = dict(grants)
                await asyncio.Future()

        tasks = [asyncio.create_task(reserve(each)) for each in requests]
        await asyncio.sleep(0.05)
        assert not any(task.done() for task in tasks)
        return dict(granted)

    return asyncio.run(reserve_all())


def test_no_gpu_is_given_twice_and_no_launch_gets_those_of_two_nodes_unasked():
    gpus = tuple(Gpu(f"G{number}", "H100", "90", 1, node) for node in ("n1", "n2") for number in range(3))
    requests = [
        ResourceRequest("wide", 9, 1, gpus, nodes=2),
        ResourceRequest("three", 8, 3, gpus),
        ResourceRequest("two", 7, 2, gpus),
    ]
    requests += [ResourceRequest("one", 6, 1, gpus), ResourceRequest("late", 5, 2, gpus)]
    assert granted_at_once(requests, Limits(0)) == {
        "wide": {"n1": ["n1:G0"], "n2": ["n2:G0"]},
        "two": {"n1": ["n1:G1", "n1:G2"]},
        "one": {"n2": ["n2:G1"]},
    }


def test_cores_and_memory_count_for_each_node():
    requests = [ResourceRequest(name, 1, load=1) for name in "abc"]
    assert granted_at_once(requests, Limits(0)) == {"a": {"n1": []}, "b": {"n2": []}}
    requests = [ResourceRequest(name, 1, memory=60) for name in "abc"]
    assert list(granted_at_once(requests, Limits(100))) == ["a", "b"]
    assert list(granted_at_once(requests, Limits(100, jobs=1))) == ["a"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('command = "x", nodes = 2', "'nodes' needs mpirun"),
        ('command = "x", ranks = 2, start = "direct", nodes = 2', "'nodes' needs mpirun"),
        ('command = "x", ranks = [2, 4], nodes = 3', "each of its 3 nodes needs a rank"),
        ('ctest = ".", nodes = 2', "runs on one node"),
        ('command = "x", ranks = 2, nodes = 2, mpirun-args = "--map-by node"', "remove --map-by"),
    ],
)
def test_nodes_that_cannot_work_are_refused(project, keys, words):
    with pytest.raises(UsageError, match=words):
        (session,) = expand(load_project(project(f'suites.s.launches = [{{ name = "a", {keys} }}]')).manifest)
        check_launches(session.launches, Options())


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("has_fabric", [False, True])
def test_open_mpi_leaves_loopback_and_chooses_for_itself_on_a_fabric(has_fabric, on_gpu):
    seats = [{"node": f"n{n}", "address": "", "interface": f"eth{n}", "ranks": 1, "gpus": ""} for n in (1, 2)]
    mpi = {"file": {}, "variables": {}, "cuda": True, "components": ["pml/ucx", "pml/cm", "pml/ob1"]}
    job = {"mpi": mpi, "env": {}, "mpirun_args": [], "mpi_version": "5.0", "on_gpu": on_gpu, "ranks": 2}
    job["placement"] = {"shares": seats, "node_index": 1, "token": "", "has_fabric": has_fabric}
    settings = openmpi_settings.settings(job, "/dev/shm")
    assert (settings["OMPI_MCA_btl_tcp_if_include"], settings["PRTE_MCA_prte_if_include"]) == ("eth2", "eth1,eth2")
    assert ("OMPI_MCA_pml" in settings, "OMPI_MCA_btl" in settings) == (not has_fabric, not has_fabric)


def test_a_call_for_large_counts_is_the_same_call():
    assert [LAUNCHERS["mpich"].call_of(name) for name in ("PMPI_Recv_c", "MPI_Comm_c2f")] == [
        "MPI_Recv",
        "MPI_Comm_c2f",
    ]
