"""`split` and --shard, with real ranks."""

import json
import shutil
import signal
from collections import Counter, defaultdict
from itertools import combinations
from xml.etree import ElementTree

import pytest
from harness import FIXTURES, Gpumatrix, git, made_up_gpus, wait_until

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


SHARDED = """
    [suites.one]
    launches = [
      { name = "long", command = "sleep 2" },
      { name = "b", command = "test -z $BROKEN" },
      { name = "c", command = "test -z $BROKEN" },
      { name = "d", command = "test -z $BROKEN" },
    ]
    [suites.two]
    launches = { name = "a", command = "true" }
"""


class Shards:
    """Each runner has a cache of its own."""

    def __init__(self, gpumatrix, folder):
        self.gpumatrix, self.folder = gpumatrix, folder

    def run(self, out, shard, *options):
        env = {"GPUMATRIX_CACHE": self.gpumatrix.scratch / f"cache-{shard[0]}"}
        arguments = ("run", "*", "--runtime", "host", "--shard", shard, "--out", self.gpumatrix.scratch / out, *options)
        result = self.gpumatrix(*arguments, cwd=self.folder, env=env)
        records = [json.loads(path.read_text()) for path in sorted(result.out.glob("*/run.json"))]
        return [f"{record['session']}/{launch['name']}" for record in records for launch in record["launches"]]

    def report(self, *arguments):
        return self.gpumatrix("report", *arguments, "--out", "merged")


@pytest.fixture
def shards(gpumatrix, project):
    return Shards(gpumatrix, project(SHARDED))


def test_report_merges_shards_is_red_without_one_and_writes_the_timings(shards):
    dealt = [shards.run(f"first/{number}", f"{number}/2") for number in (1, 2)]
    assert sorted(dealt[0] + dealt[1]) == ["one/b", "one/c", "one/d", "one/long", "two/a"]
    whole = shards.report("first")
    assert whole.code == 0 and "earlier run" not in (whole.out / "report.html").read_text(), whole
    timings = shutil.copy(whole.out / "timings.json", shards.gpumatrix.scratch)

    for present, missing in ((1, 2), (2, 1)):
        result = shards.report(f"first/{present}", "--timings", timings)
        assert result.code == 1 and f"shard {missing}/2 is missing" in result.stdout, result
        assert "<error" in (result.out / "junit.xml").read_text()
        assert len(json.loads((result.out / "timings.json").read_text())["launches"]) == 5

    assert shards.run("second/1", "1/2", "--timings", timings) == ["one/long"]
    disagreeing = shards.report("second/1", "first/2")
    assert disagreeing.code == 1 and "divided differently" in disagreeing.stdout, disagreeing
    assert shards.report("second/1").stderr.count("two: shard 2/2 is missing") == 1
    shards.run("second/2", "2/2", "--timings", timings)
    assert shards.report("second").code == shards.report("first", "second").code == 0


def test_shards_may_share_a_folder_and_outnumber_the_launches(shards):
    for number in range(1, 7):
        shards.run("out", f"{number}/6")
        assert shards.report("out").code == (number < 5)


def test_a_later_run_fills_only_the_gaps_of_its_own_launches(gpumatrix, project):
    shards = Shards(
        gpumatrix, project(SHARDED.replace('"true" }', '"true", timeout = 9000 }').replace("sleep 2", "true"))
    )
    assert shards.run("out/1", "1/2") == ["two/a"]
    for only, code in (("b", 1), ("*", 0)):
        gpumatrix(
            "run",
            "one",
            "--runtime",
            "host",
            "--only",
            only,
            "--out",
            gpumatrix.scratch / "out/later",
            cwd=shards.folder,
        )
        assert shards.report("out").code == code


def test_what_cannot_stand_in_for_a_shard(shards):
    shards.run("one", "1/2")
    shards.run("built", "2/2", "--build-only")
    (shards.folder / "gpumatrix.toml").write_text(SHARDED.replace("sleep 2", "true"))
    shards.run("edited", "2/2")
    assert shards.report("one", "built").code == shards.report("one", "edited").code == 1

    shards.run("failing", "1/2", "--env", "BROKEN=1")
    for broken in ("1", "1", ""):
        shards.run("failing", "1/2", "--failed", "--env", f"BROKEN={broken}")
    result = shards.report("failing")
    assert result.code == 1 and "one: incomplete: shard 2/2 is missing" in result.stdout, result


def test_repro_repeats_the_failures_of_all_shards(shards):
    git(shards.folder, "init", "-q")
    git(shards.folder, "add", "-A")
    git(shards.folder, "commit", "-qm", "start")
    for number in (1, 2):
        shards.run(f"out/{number}", f"{number}/2", "--env", "BROKEN=1")
    result = shards.gpumatrix("repro", shards.gpumatrix.scratch / "out", "--yes", cwd=shards.folder)
    assert result.code == 1 and result.stdout.count(": reproduced: ") == 3, result


def test_a_filter_may_leave_one_shard_without_a_case_but_not_all(gpumatrix, project):
    manifest = 'suites.s.launches = [{ name = "a", pytest = "test_a.py" }, { name = "b", pytest = "test_b.py" }]'
    folder = project(manifest, test_a_py="def test_this(): pass", test_b_py="def test_that(): pass")
    for word, code in (("this", 0), ("neither", 1)):
        for shard in ("1/2", "2/2"):
            assert gpumatrix("run", "s", *HOST, "--filter", word, "--shard", shard, "--out", word, cwd=folder).code == 0
        assert gpumatrix("report", word, cwd=folder).code == code


@pytest.mark.parametrize(
    ("arguments", "content", "says"),
    [
        (["--shard", "0/2"], None, "count K from 1"),
        (["--shard", "3/2"], None, "count K from 1"),
        (["--shard", "2"], None, "K/N"),
        (["--timings", "t.json"], None, "cannot be read"),
        (["--timings", "t.json"], '{"format": 1, "launches": {"one/b": {"sec', "cut off"),
        (["--timings", "t.json"], '{"format": 1, "launches": {"one/b": {"seconds": NaN}}}', "impossible time"),
        (["--timings", "t.json"], '{"format": 2}', "upgrade"),
        (["--retries", "-1"], None, "whole number"),
        (["--repeat", "0"], None, "whole number"),
        (["--test-timeout", "soon"], None, '"auto"'),
    ],
)
def test_a_wrong_option_is_named(gpumatrix, shards, arguments, content, says):
    if content:
        (shards.folder / "t.json").write_text(content)
    result = gpumatrix("run", "*", *arguments, cwd=shards.folder)
    assert result.code == 2 and arguments[0] in result.stderr and says in result.stderr, result
