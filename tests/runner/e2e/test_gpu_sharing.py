"""Launches that share a made-up GPU."""

import os

import pytest
from harness import made_up_gpus

HOST = ("--runtime", "host", "--toolchain", "path")

# Takes memory from the made-up GPU. With COMPANY, it waits for a neighbour, and then does what that says.
TAKER = """
    import os, sys, time
    folder, size = os.environ["TAKERS"], sys.argv[1]
    def others():
        return [name for name in os.listdir(folder) if os.path.exists(f"/proc/{name.split('-')[1]}")][1:]
    open(f"{folder}/{size}-{os.getpid()}", "w").close()
    end = time.time() + (20 if os.environ.get("COMPANY") and not os.path.exists(f"{folder}.met") else 1)
    while time.time() < end and not others():
        time.sleep(0.02)
    if others():
        open(f"{folder}.met", "w").close()
        time.sleep(0.5)
        if len(sys.argv) > 2:
            sys.exit(os.environ["COMPANY"])
"""


@pytest.fixture
def takers(gpumatrix, project, tmp_path):
    """Writes launches of (name, arguments, further keys), and runs them once. Returns the function for further runs."""
    (tmp_path / "takers").mkdir()

    def write(*launches, shares=True, **state):
        keys = f'name = "{tmp_path.name}-{os.getpid()}", env.TAKERS = "{tmp_path}/takers"'
        lines = [f"project = {{ {keys}, share-gpus = {str(shares).lower()} }}"]
        for name, arguments, *more in launches:
            command = f'command = "python3 -S taker.py {arguments}"'
            lines += ["[[suites.s.launches]]", f'name = "{name}"', command, "gpus = 1", *more]
        folder = project("\n".join(lines), taker_py=TAKER)
        gpus = made_up_gpus(1, memory=10000, takers=str(tmp_path / "takers"), **state)

        def run(*options):
            return gpumatrix("run", "s", *HOST, *options, cwd=folder, gpus=gpus)

        first = run()
        assert first.code == 0 and not any(neighbours(first).values()), first
        return run

    return write


def neighbours(result):
    return {name: launch.get("beside", []) for name, launch in result.launches("s").items()}


def test_launches_share_a_gpu_once_their_memory_is_known(takers):
    run = takers(("a", 3000), ("b", 3000), ("large", 6000), ("timed", 600, "own-gpus = true"))
    result = run("--env=COMPANY=1")
    assert result.code == 0, result
    assert neighbours(result) == {"a": ["s/b"], "b": ["s/a"], "large": [], "timed": []}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ((), {"shares": False}),
        ((), {"mode": "exclusive"}),
        ((), {"held": 8500}),
        (("gpu-memory = 9500",), {}),
        (("timeout = 9",), {}),
    ],
)
def test_when_launches_do_not_share(takers, keys, settings):
    result = takers(("a", 700, *keys), ("b", 700), **settings)()
    assert result.code == 0 and neighbours(result) == {"a": [], "b": []}, result


@pytest.mark.parametrize("words", ["CUDA error: out of memory", "bind: Address already in use"])
def test_a_launch_that_runs_short_beside_another_runs_again_alone(takers, words):
    result = takers(("a", "1000 fails"), ("b", 1000))(f"--env=COMPANY={words}")
    launch = result.launches("s")["a"]
    assert result.code == 0 and not launch["failures"] and "beside" not in launch, result
    assert launch["notes"][0].startswith("it ran again with its GPUs to itself") and "beside s/b" in launch["notes"][0]


def test_another_failure_counts_and_the_next_run_is_alone(takers):
    run = takers(("a", "1000 fails"), ("b", 1000))
    result = run("--env=COMPANY=wrong sum")
    assert result.code == 1 and "it shared its GPUs with s/b" in result.launches("s")["a"]["notes"], result
    assert neighbours(run()) == {"a": [], "b": []}
