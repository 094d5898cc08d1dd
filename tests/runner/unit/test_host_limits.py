"""What gpumatrix makes of a host's cgroups, file systems, devices and drivers."""

import errno
import fcntl
import os

import pytest

from gpumatrix.errors import Unavailable
from gpumatrix.machine import host
from gpumatrix.machine.gpus import Gpu
from gpumatrix.manifest.tables import ContainerTable
from gpumatrix.runtime.base import OWN_NETWORK
from gpumatrix.runtime.containers import docker_container, nvidia, podman
from gpumatrix.runtime.containers.common import devices_for_network
from gpumatrix.store.locks import Lock
from gpumatrix.supervisor import cgroups, forward_compatibility


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/job/step\n", "job/memory.max": f"{300 << 20}\n", "job/step/memory.max": "max\n"},
        {"own": "0::/outside/the/container\n", "memory.max": f"{300 << 20}\n"},
        {
            "own": "5:cpu,cpuacct:/\n4:memory:/job/step\n0::/\n",
            "memory/memory.limit_in_bytes": "9223372036854771712\n",
            "memory/job/memory.limit_in_bytes": f"{300 << 20}\n",
        },
    ],
)
def test_the_memory_is_that_of_our_own_cgroup(monkeypatch, tmp_path, files):
    write(tmp_path, files)
    monkeypatch.setattr(cgroups, "ROOT", str(tmp_path))
    monkeypatch.setattr(cgroups, "MEMBERSHIP", str(tmp_path / "own"))
    assert host.inspect_host().memory == 300


def test_a_file_system_without_locks_is_named(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (
        Lock(tmp_path / "a") as lock,
        pytest.raises(Unavailable, match=f"{tmp_path} has no file locks.*GPUMATRIX_CACHE"),
    ):
        lock.take()


def test_a_container_on_the_hosts_network_gets_its_rdma_devices(monkeypatch, tmp_path):
    write(tmp_path, dict.fromkeys(["infiniband/uverbs0", "infiniband/rdma_cm", "infiniband/umad0", "cxi1"], ""))
    monkeypatch.setattr(host, "DEVICES", tmp_path)
    assert [each.name for each in devices_for_network(ContainerTable(network="host"))] == ["uverbs0", "cxi1", "rdma_cm"]
    assert not devices_for_network(ContainerTable(network=OWN_NETWORK))
    assert not devices_for_network(ContainerTable(network="host", devices=(f"{tmp_path}/infiniband",)))


def test_gpus_come_with_gdrcopy_and_the_imex_channels(monkeypatch, tmp_path):
    write(tmp_path, dict.fromkeys(["nvidiactl", "gdrdrv", "nvidia-caps-imex-channels/channel0"], ""))
    monkeypatch.setattr(nvidia, "DEVICES", tmp_path)
    assert [each.name for each in nvidia.device_nodes([])] == ["nvidiactl", "gdrdrv", "channel0"]


@pytest.mark.parametrize(("of_host", "is_used"), [("535.104.05", True), ("580.65.06", False), ("", False)])
def test_an_images_later_driver_comes_first(monkeypatch, tmp_path, of_host, is_used):
    write(tmp_path, dict.fromkeys(["libcuda.so.1", "libcuda.so.580.95.05"], ""))
    monkeypatch.setattr(forward_compatibility, "FOLDERS", [str(tmp_path)])
    monkeypatch.setenv(forward_compatibility.HOST_DRIVER, of_host)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    forward_compatibility.prefer_newer_driver()
    assert os.environ["LD_LIBRARY_PATH"] == (f"{tmp_path}:/own" if is_used else "/own")


def test_a_stale_cdi_specification_gets_its_remedy():
    daemon = {"DiscoveredDevices": [{"ID": "nvidia.com/gpu=0"}, {"ID": "nvidia.com/gpu=GPU-old"}]}
    assert "CDI" in docker_container.expected_gpu_access([Gpu("GPU-old", "H100", "90", 1)], daemon)
    with pytest.raises(Unavailable, match=r"lacks GPU-new; run `nvidia-ctk cdi generate"):
        docker_container.expected_gpu_access([Gpu("GPU-new", "H100", "90", 1)], daemon)


@pytest.mark.parametrize(
    ("mode", "runtime", "works"), [(0o666, "runc", True), (0o660, "crun", True), (0o660, "runc", False)]
)
def test_podman_says_when_it_would_lose_the_group_of_a_gpu(monkeypatch, tmp_path, mode, runtime, works):
    (device := tmp_path / "nvidia0").touch()
    device.chmod(mode)
    monkeypatch.setattr(os, "geteuid", lambda: 4711)
    monkeypatch.setattr(os, "getegid", lambda: 4711)
    monkeypatch.setattr(os, "getgroups", lambda: [device.stat().st_gid])
    monkeypatch.setattr(podman.podman, "info", lambda _: runtime)
    try:
        podman._require_access_without_groups([device])
    except Unavailable as error:
        assert not works and "install crun" in str(error)
    else:
        assert works
