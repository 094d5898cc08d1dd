"""When a build group asks a cluster for its nodes, and which agents it starts there. Nothing is started."""

import asyncio
from contextlib import AsyncExitStack, nullcontext
from types import SimpleNamespace

from gpumatrix.runner.agents import ClusterGroupAgents


class FakeCluster:
    """Stands in for the gate, the cluster and the workspace. Its nodes turn out to have RDMA."""

    step_network = "steps"
    host = SimpleNamespace(nodes=())

    def __init__(self):
        self.cluster, self.waits, self.started = self, 0, 0

    async def wait_for_nodes(self, sessions):
        self.waits += 1

    def network_for(self, nodes):
        return "host" if self.waits else "of its own"

    def start_agents(self, channels):
        self.started += 1
        return nullcontext(f"agents {self.started}")


def agents_on(cluster):
    return ClusterGroupAgents(cluster, [], [], AsyncExitStack(), cluster)


def test_a_group_with_no_ready_launch_asks_for_no_node():
    cluster = FakeCluster()
    asyncio.run(agents_on(cluster).start_for([]))
    assert (cluster.waits, cluster.started) == (0, 0)


def test_launches_share_the_agents_of_the_network_mode_that_the_real_nodes_need():
    cluster, launches = FakeCluster(), [SimpleNamespace(nodes=1), SimpleNamespace(nodes=2)]
    agents = agents_on(cluster)
    asyncio.run(agents.start_for(launches))
    assert ([agents.for_launch(launch) for launch in launches], cluster.waits) == (["agents 1", "agents 1"], 1)


def test_a_step_with_gpus_waits_for_the_nodes_and_has_its_own_network_mode():
    cluster, launch = FakeCluster(), SimpleNamespace(nodes=1)
    agents = agents_on(cluster)
    assert agents.awaits_nodes and asyncio.run(agents.for_gpu_steps()) == "agents 1" and not agents.awaits_nodes
    asyncio.run(agents.start_for([launch]))
    assert (agents.for_launch(launch), cluster.waits) == ("agents 2", 1)
