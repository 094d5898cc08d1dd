"""Docker daemons and image registries of the tests' own, and an image that is small enough to give them."""

import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pytest
from harness import wait_until

import docker

LOGIN = ("tester", "right-password")
_HTPASSWD = "tester:$2b$04$K0DGqrUMyYsYiY2ORNm9D.KD/QMqSfQWHwPUQO/jAbwDWgCahKGX.\n"
# The hollow image borrows the host's programs, through these mounts.
HOLLOW_MOUNTS = "container.mounts = [{}]\n".format(
    ", ".join(f'{{ from = "{path}", to = "{path}" }}' for path in dict.fromkeys(["/usr", sys.base_prefix]))
)


def needs_program(name):
    if not shutil.which(name):
        if os.environ.get("CI"):
            pytest.fail(f"{name} is not installed")
        pytest.skip(f"{name} is not installed")


def hollow_system():
    """No two are alike. Docker would not pull a layer that another test's image has already."""
    with tarfile.open(fileobj=(content := BytesIO()), mode="w") as archive:
        for name in ("bin", "lib", "lib64"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(link)
        archive.addfile(tarfile.TarInfo(os.urandom(8).hex()))
    return content.getvalue()


def import_hollow_image(api, repository):
    path = f"ENV PATH={sys.base_prefix}/bin:/usr/bin"
    api.import_image_from_data(hollow_system(), repository, "latest", [path])


@contextmanager
def own_daemon(*options, programs=None):
    """Yields its DOCKER_HOST. It has the image `hollow`, and namespaces of its own, so it disturbs no other."""
    if os.getuid() != 0 or not shutil.which("dockerd"):
        pytest.skip("a daemon of the test's own needs root and dockerd")
    with tempfile.TemporaryDirectory(prefix="dockerd-") as folder:
        os.chmod(folder, 0o711)  # a remapped root must pass through
        Path(folder, "daemon.json").write_text("{}")
        Path(folder, "ids").write_text("nobody:200000:65536\nnogroup:200000:65536\n")
        host = f"unix://{folder}/socket"
        script = (
            f'mount -t tmpfs none /run; for f in subuid subgid; do mount --bind {folder}/ids /etc/$f; done; exec "$@"'
        )
        argv = ["unshare", "--net", "--mount", "sh", "-ec", script, "sh", "dockerd", f"--host={host}", *options]
        argv += [f"--config-file={folder}/daemon.json", f"--data-root={folder}/data", "--storage-driver=vfs"]
        argv += ["--bridge=none", "--iptables=false"]
        env = os.environ | ({"PATH": f"{programs}:{os.environ['PATH']}"} if programs else {})
        log = Path(folder, "log")
        with log.open("w") as output, _running(argv, env=env, stdout=output, stderr=output) as daemon:
            wait_until(lambda: "API listen" in log.read_text() or daemon.poll() is not None)
            assert daemon.poll() is None, log.read_text()
            import_hollow_image(docker.APIClient(host), "hollow")
            yield host


@contextmanager
def own_registry(folder):
    """Yields its address on loopback. It wants LOGIN."""
    needs_program("docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    (folder / "htpasswd").write_text(_HTPASSWD)
    (folder / "config.yml").write_text(
        f"version: 0.1\nstorage: {{inmemory: {{}}}}\nhttp: {{addr: '{address}'}}\n"
        f"auth: {{htpasswd: {{realm: test, path: '{folder}/htpasswd'}}}}\n"
    )
    log = folder / "log"
    with log.open("w") as output, _running(["docker-registry", "serve", folder / "config.yml"], stderr=output):
        wait_until(lambda: "listening on" in log.read_text())
        yield address


@contextmanager
def _running(argv, **settings):
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, **{"stdout": subprocess.DEVNULL} | settings) as process:
        try:
            yield process
        finally:
            process.terminate()
