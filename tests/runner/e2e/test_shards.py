"""--shard, with real ranks. unit/test_spread_launches.py has more on launches whose tests are spread over shards."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from harness import FIXTURES, git, made_up_gpus

HOST = ("--runtime", "host", "--toolchain", "pinned")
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_repro_repeats_the_failures_of_all_shards(shards):
    git(shards.folder, "init", "-q")
    git(shards.folder, "add", "-A")
    git(shards.folder, "commit", "-qm", "start")
    for number in (1, 2):
        shards.run(f"out/{number}", f"{number}/2", "--env", "BROKEN=1")
    result = shards.gpumatrix("repro", shards.gpumatrix.scratch / "out", "--yes", cwd=shards.folder)
    assert result.code == 1 and result.stdout.count(": reproduced: ") == 3, result


@pytest.mark.slow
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


SPREAD = 'suites.s.launches = { name = "a", pytest = "test_a.py", split = 2 }'


def run_both(gpumatrix, folder, session, *options):
    """Returns the exit codes of two shards and their report, and the merged cases."""
    out = gpumatrix.scratch / "out"
    codes = [
        gpumatrix("run", session, *HOST, "--shard", f"{shard}/2", "--out", out / shard, *options, cwd=folder).code
        for shard in "12"
    ]
    report = gpumatrix("report", out, "--out", gpumatrix.scratch / "merged")
    cases = ElementTree.parse(gpumatrix.scratch / "merged/junit.xml").iter("testcase")
    return [*codes, report.code], [case.get("name").rpartition("::")[2] for case in cases]


def test_a_launch_is_spread_and_a_test_that_no_listing_had_is_not_lost(gpumatrix, project):
    tests = """
        import os, pathlib

        def test_a(): pass
        def test_b(): pass

        listed = pathlib.Path(os.environ["OUT"], "listed")
        if listed.exists():
            def test_unlisted(): assert False
        listed.touch()
    """
    folder = project(SPREAD.replace("split", "env.OUT = '{out}', split"), test_a_py=tests)
    codes, cases = run_both(gpumatrix, folder, "s")
    assert (codes, cases) == ([1, 1, 1], ["test_a", "test_b", "test_unlisted"])


@pytest.mark.slow
def test_the_ranks_of_a_gtest_run_each_test_in_one_shard(gpumatrix):
    codes, cases = run_both(gpumatrix, FIXTURES / "flaky", "split", "--only", "uneven", "--slots", 4)
    ran = [name for path in gpumatrix.scratch.glob("out/*/split/uneven/ran-1") for name in path.read_text().split()]
    assert codes == [0, 0, 0] and sorted(ran) == sorted(cases) and len(set(cases)) == 14


@pytest.mark.slow
@pytest.mark.parametrize(("count", "code"), [(4, 0), (1, 1)])
def test_ids_that_are_new_at_each_start_lose_no_test(gpumatrix, project, count, code):
    """Several make a runner run the whole launch. One alone keeps its listed name, which the other runner lacks."""
    tests = f"""
        import pytest, uuid

        @pytest.mark.parametrize("name", [uuid.uuid4().hex for _ in range({count})])
        def test_a(name): pass
        def test_b(): pass
    """
    codes, cases = run_both(gpumatrix, project(SPREAD, test_a_py=tests), "s")
    assert codes == [0, 0, code] and (code or len(cases) == count + 1)
    assert ("the shards list different tests" in (gpumatrix.scratch / "merged/junit.xml").read_text()) == bool(code)


@pytest.mark.slow
@pytest.mark.parametrize(("word", "code", "count"), [("test_x", 0, 1), ("not test_x", 0, 2), ("neither", 1, 2)])
def test_a_filter_may_leave_a_spread_launch_few_tests_but_not_none(gpumatrix, project, word, code, count):
    """With no test left, the two cases are the skipped launch and the session's error."""
    folder = project(SPREAD, test_a_py="def test_x(): pass\ndef test_y(): pass\ndef test_z(): pass")
    codes, cases = run_both(gpumatrix, folder, "s", "--filter", word)
    assert (codes, len(cases)) == ([0, 0, code], count)


@pytest.mark.slow
@pytest.mark.parametrize(("body", "keys"), [("assert False", ""), ("pass", "must-pass = '*gone', ")])
def test_repro_repeats_a_spread_launch_once(gpumatrix, project, body, keys):
    folder = project(SPREAD.replace("split", f"{keys}split"), test_a_py=f"def test_a(): {body}\ndef test_b(): {body}")
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "start")
    assert run_both(gpumatrix, folder, "s")[0][-1] == 1
    result = gpumatrix("repro", gpumatrix.scratch / "out", "--yes", cwd=folder)
    assert result.code == 1 and "s/a: reproduced: " in result.stdout and "2 runs" not in result.stdout, result


@pytest.mark.slow
@pytest.mark.parametrize(("idle", "options", "code"), [("", (), 0), ("1", (), 1), ("1", ("--allow-skips",), 0)])
def test_a_sanitizer_must_have_checked_something_in_some_shard(gpumatrix, project, idle, options, code):
    folder = project(f"""
        project.path = ["{FIXTURES}/made_up_cuda/bin"]
        suites.s.launches = [
          {{ name = "a", command = "true", gpus = 1, sanitize = "memcheck", env.IDLE = "{idle}" }},
          {{ name = "b", command = "true", gpus = 1, sanitize = "memcheck", env.IDLE = "1" }},
        ]
        suites.t.launches = {{ name = "c", command = "true" }}
    """)
    for shard in ("1/2", "2/2"):
        arguments = ("run", "*", "--runtime", "host", "--shard", shard, "--out", "out", *options)
        assert gpumatrix(*arguments, cwd=folder, gpus=made_up_gpus(1)).code == 0
    result = gpumatrix("report", "out", cwd=folder)
    assert result.code == code and ("has checked nothing in any shard" in result.stdout) == bool(code), result


@pytest.mark.slow
@pytest.mark.parametrize(("idle", "code"), [(("", "1"), 0), (("1", "1"), 1)])
def test_a_sanitizer_must_have_checked_some_share(gpumatrix, project, idle, code):
    manifest = f'project.path = ["{FIXTURES}/made_up_cuda/bin"]\n' + SPREAD.replace("split", "gpus = 1, split")
    folder = project(manifest, test_a_py="def test_a(): pass\ndef test_b(): pass")
    for shard, each in zip(("1/2", "2/2"), idle, strict=True):
        options = ("--sanitize", "memcheck", "--env", f"IDLE={each}", "--shard", shard, "--out", "out")
        assert gpumatrix("run", "s", *HOST, *options, cwd=folder, gpus=made_up_gpus(1)).code == 0
    result = gpumatrix("report", "out", cwd=folder)
    assert result.code == code and ("has checked nothing in any shard" in result.stdout) == bool(code), result
