"""Launches that share a made-up GPU."""

import os

import pytest
from harness import made_up_gpus

HOST = ("--runtime", "host", "--toolchain", "path")
ALONE = "env.ALONE = 1"  # it expects no neighbour, and so does not wait for one

# Takes memory from the made-up GPU. With COMPANY, it waits for a neighbour, and then does what that says.
TAKER = """
    import os, sys, time
    folder, size = os.environ["TAKERS"], sys.argv[1]
    def others():
        return [name for name in os.listdir(folder) if os.path.exists(f"/proc/{name.split('-')[1]}")][1:]
    open(f"{folder}/{size}-{os.getpid()}", "w").close()
    waits = os.environ.get("COMPANY") and not os.environ.get("ALONE") and not os.path.exists(f"{folder}.met")
    end = time.time() + (20 if waits else 1)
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
    run = takers(("a", 3000), ("b", 3000), ("large", 6000, ALONE), ("timed", 600, "own-gpus = true", ALONE))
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


@pytest.mark.parametrize(
    "words", ["CUDA error: out of memory", pytest.param("Address already in use", marks=pytest.mark.slow)]
)
def test_a_launch_that_runs_short_beside_another_runs_again_alone(takers, words):
    result = takers(("a", "1000 fails"), ("b", 1000))(f"--env=COMPANY={words}")
    launch = result.launches("s")["a"]
    assert result.code == 0 and not launch["failures"] and "beside" not in launch, result
    assert launch["notes"][0].startswith("it ran again with its GPUs to itself") and "beside s/b" in launch["notes"][0]


@pytest.mark.slow
def test_another_failure_counts_and_the_next_run_is_alone(takers):
    run = takers(("a", "1000 fails"), ("b", 1000))
    result = run("--env=COMPANY=wrong sum")
    assert result.code == 1 and "it shared its GPUs with s/b" in result.launches("s")["a"]["notes"], result
    assert neighbours(run()) == {"a": [], "b": []}


# Once it has a neighbour, each test does at each of its turns what its variable says.
TURNS = """
    import os, pathlib, time, pytest
    folder = pathlib.Path(os.environ["OUT"])

    @pytest.mark.parametrize("name", "AB")
    def test_it(name):
        if not os.environ.get("COMPANY") or (folder.parent / "a.done").exists():
            return
        while not (folder.parent / "b.there").exists():
            time.sleep(0.02)
        with open(folder / name, "a") as turns:
            turns.write("x")
        does = [*os.environ[name].split(","), *["pass"] * 9][len((folder / name).read_text()) - 1]
        if does == "crash":
            os.abort()
        if does == "handles":
            print("out of memory, so the batch is halved")
            assert 1 + 1 == 3, "wrong sum"
        if does != "pass":
            pytest.fail(does, pytrace=False)
"""
NEIGHBOUR = """
    import os, pathlib, time
    folder = pathlib.Path(os.environ["OUT"]).parent
    pathlib.Path(os.environ["TAKERS"], f"3000-{os.getpid()}").touch()
    (folder / "b.there").touch()
    time.sleep(8 if os.environ.get("COMPANY") else 0.5)
    (folder / "a.done").touch()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "options", "code", "says"),
    [
        ("crash", "out of memory", (), 1, "SIGABRT"),
        ("handles", "pass", (), 1, "wrong sum"),
        ("wrong sum,out of memory", "pass", ("--retries=1",), 1, "wrong sum"),
        ("wrong sum,wrong sum", "out of memory", ("--retries=1",), 1, "wrong sum"),
        ("out of memory,out of memory", "wrong sum", ("--retries=1",), 0, "GPUs to itself"),
    ],
)
def test_only_a_shortage_that_came_first_is_put_down_to_a_neighbour(
    gpumatrix, project, tmp_path, first, second, options, code, says
):
    (tmp_path / "takers").mkdir()
    manifest = f"""
        project = {{ name = "{tmp_path.name}-{os.getpid()}", env.TAKERS = "{tmp_path}/takers", share-gpus = true }}
        suites.s.env.OUT = "{{out}}"
        suites.s.launches = [
          {{ name = "a", pytest = "test_a.py", gpus = 1, diagnose = false }},
          {{ name = "b", command = "python3 -S neighbour.py", gpus = 1 }},
        ]
    """
    folder = project(manifest, test_a_py=TURNS, neighbour_py=NEIGHBOUR)
    gpus = made_up_gpus(1, memory=10000, takers=str(tmp_path / "takers"))
    assert gpumatrix("run", "s", *HOST, cwd=folder, gpus=gpus).code == 0
    turns = ("--env=COMPANY=1", f"--env=A={first}", f"--env=B={second}")
    result = gpumatrix("run", "s", *HOST, *turns, *options, cwd=folder, gpus=gpus)
    assert result.code == code and says in str(result.launches("s")["a"]), result
    assert "ran out of memory while" not in result.stdout + result.stderr, result
