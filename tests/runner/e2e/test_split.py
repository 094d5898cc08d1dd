"""`split`, with real ranks."""

import json
import signal
from collections import Counter, defaultdict
from itertools import combinations
from xml.etree import ElementTree

import pytest
from harness import FIXTURES, Gpumatrix, made_up_gpus, wait_until

PROJECT = FIXTURES / "flaky"
HOST = ("--runtime", "host", "--toolchain", "pinned")
together = pytest.mark.xdist_group("split")


def parts(launch):
    by_part = defaultdict(list)
    for attempt in launch["attempts"]:
        by_part[attempt.get("part")].append(attempt)
    return by_part


def overlap(first, second):
    return max(first["started"], second["started"]) < min(each["started"] + each["seconds"] for each in (first, second))


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Gpumatrix(tmp_path_factory.mktemp("split"))("-C", PROJECT, "run", "split", *HOST, gpus=made_up_gpus(8))


@together
def test_every_test_runs_once_and_must_pass_holds_over_the_whole(ran):
    launches = ran.launches("split")
    uneven = launches["uneven"]
    assert uneven["status"] == launches["pytest"]["status"] == "passed", ran
    names = [*(f"All/Uneven.Sleeps/{number}" for number in range(13)), "Skips.Always"]
    assert Counter((ran.out / "split/uneven/ran-1").read_text().split()) == dict.fromkeys(names, 1)
    assert sorted(case["name"] for case in uneven["cases"]) == sorted(names)
    assert len(ElementTree.parse(ran.out / "split/junit.xml").findall("testsuite")) == len(launches)
    assert (len(parts(launches["unmet"])), launches["unmet"]["cause"]) == (2, "nothing-ran")
    assert (list(parts(launches["empty"])), launches["empty"]["cause"]) == ([None], "nothing-ran")
    assert launches["no-shards"]["cause"] == "exit"


@together
def test_no_two_sets_hold_a_gpu_at_once(ran):
    attempts = [{"gpus": each["gpus"], **one} for each in ran.launches("split").values() for one in each["attempts"]]
    assert {len(attempt["gpus"]) for attempt in attempts} == {2}
    assert not [
        pair for pair in combinations(attempts, 2) if overlap(*pair) and {*pair[0]["gpus"]} & {*pair[1]["gpus"]}
    ]


@together
def test_each_set_resumes_and_retries_by_itself(ran):
    launch = ran.launches("split")["faults"]
    outcomes = ["flaky" if case.get("flaky") else case["outcome"] for case in launch["cases"]]
    assert outcomes == ["passed", "flaky", "flaky", "passed", "failed"] and len(parts(launch)) == 2
    (failure,) = launch["failures"]
    assert failure["log"] in launch["attempts"][failure["attempt"] - 1]["logs"]
    assert "Steady.Crashes" in (ran.out / "split" / failure["log"]).read_text()


@together
@pytest.mark.slow_in_docker
def test_with_recorded_times_the_long_test_gets_a_set_of_its_own(gpumatrix, runtime):
    arguments = ("-C", PROJECT, "run", "split", "--only", "uneven", "--runtime", runtime, "--slots", 8)
    gpumatrix(*arguments)
    result = gpumatrix(*arguments)
    launch = result.launches("split")["uneven"]
    assert result.code == 0 and len(parts(launch)) == 4 and len(launch["gpus"]) == 8, result
    logs = [path.read_text() for path in (result.out / "split/uneven").rglob("rank-0.log")]
    assert [log.count("[ RUN ") for log in logs if "Sleeps/5" in log] == [1]


WAITS = """
    import os, pathlib, time, pytest

    @pytest.mark.parametrize("number", range(6))
    def test_waits(number):
        pathlib.Path(os.environ["MARKS"], f"{number}-{os.environ['CUDA_VISIBLE_DEVICES']}").touch()
        time.sleep(float(os.environ["SECONDS"]))
"""


def waiting(project, tmp_path, seconds, other=""):
    (tmp_path / "marks").mkdir()
    manifest = f"""
        suites.s.env = {{ MARKS = "{tmp_path / "marks"}", SECONDS = {seconds} }}
        suites.s.launches = [{{ name = "a", pytest = "test_a.py", gpus = 1, split = "auto" }}, {other}]
    """
    return project(manifest, test_a_py=WAITS)


def test_a_sick_gpu_gets_no_set(gpumatrix, project, tmp_path):
    gpus = made_up_gpus(2) + made_up_gpus(1, first=2, ecc=3)
    result = gpumatrix("run", "s", *HOST, cwd=waiting(project, tmp_path, 0), gpus=gpus)
    marks = sorted(path.name.split("-", 1) for path in (tmp_path / "marks").iterdir())
    assert result.code == 0 and [number for number, _ in marks] == list("012345"), result
    assert {gpu for _, gpu in marks} == {"GPU-0000", "GPU-0001"}


def test_after_a_cancel_the_tests_that_no_set_has_taken_are_listed(gpumatrix, project, tmp_path):
    folder = waiting(project, tmp_path, 600, '{ name = "b", command = "sleep 600", gpus = 1 }')
    started = gpumatrix.start("run", "s", *HOST, cwd=folder, gpus=made_up_gpus(2))
    wait_until(lambda: list((tmp_path / "marks").iterdir()))
    started.process.send_signal(signal.SIGINT)
    result = started.finish(30)
    launch = result.launches("s")["a"]
    assert (result.code, launch["status"]) == (130, "cancelled")
    assert [case["outcome"] for case in launch["cases"]] == ["unfinished"] * 6


def test_a_launch_that_cannot_list_its_tests_says_why(gpumatrix, project):
    manifest = 'suites.s.launches = { name = "a", pytest = ".", split = 2 }'
    folder = project(manifest, test_a_py="def test_a(): pass\ndef test_b(): pass", test_b_py="import no_such_module")
    result = gpumatrix("run", "s", *HOST, cwd=folder)
    assert result.code == 1 and "no_such_module" in result.launches("s")["a"]["failures"][0]["message"], result


def test_a_gpu_that_is_lost_hides_no_failure_of_another_set(gpumatrix, project):
    tests = """
        import json, os, pathlib

        def test_fails():
            assert False

        def test_loses_its_gpu():
            file = pathlib.Path(os.environ["GPUS"])
            own = os.environ["CUDA_VISIBLE_DEVICES"]
            gpus = [{**each, "lost": each["uuid"] == own} for each in json.loads(file.read_text())]
            file.with_suffix(".new").write_text(json.dumps(gpus))
            file.with_suffix(".new").replace(file)
            assert False
    """
    folder = project('suites.s.launches = { name = "a", pytest = "test_a.py", gpus = 1, split = 2 }', test_a_py=tests)
    result = gpumatrix("run", "s", *HOST, f"--env=GPUS={gpumatrix.gpu_file}", cwd=folder, gpus=made_up_gpus(2))
    assert [case["outcome"] for case in result.launches("s")["a"]["cases"]] == ["failed", "unfinished"], result
    (lost,) = (gpu["uuid"] for gpu in json.loads(gpumatrix.gpu_file.read_text()) if gpu["lost"])  # either set's
    assert result.code == 1 and f"{lost} is lost" in result.stderr


def test_the_groups_of_xdist_are_not_split(gpumatrix, project):
    tests = "import pytest\npytestmark = pytest.mark.xdist_group('g')\ndef test_a(): pass\ndef test_b(): pass"
    manifest = 'suites.s.launches = { name = "a", pytest = ".", workers = 2, args = "--dist loadgroup", split = 2 }'
    result = gpumatrix("run", "s", *HOST, cwd=project(manifest, test_a_py=tests))
    assert result.code == 0 and list(parts(result.launches("s")["a"])) == [None], result
