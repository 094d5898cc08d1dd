"""Every session of the fault projects, against the answers in their expected.toml."""

import re
import shutil
import signal
import tomllib
from functools import cache
from xml.etree import ElementTree

import pytest
import xmlschema
from harness import FIXTURES, SHORT_WAITS, Gpumatrix, containers_of, processes_with

from gpumatrix.environment.conda.toolchain import install_conda
from gpumatrix.store.paths import cache as gpumatrix_cache

PROJECTS = ("faults", "more_faults", "harder_faults")
EXPECTED = {project: tomllib.loads((FIXTURES / project / "expected.toml").read_text()) for project in PROJECTS}
SESSIONS = [
    pytest.param(project, session, marks=pytest.mark.slow_in_docker if project == "faults" else pytest.mark.slow)
    for project in PROJECTS
    for session in EXPECTED[project]
]
JUNIT = xmlschema.XMLSchema(FIXTURES / "data/junit-10.xsd")


def run_all(scratch, project, *options):
    """In one run, several at a time: most of them spend their time waiting."""
    callers = {name: value for want in EXPECTED[project].values() for name, value in want.get("caller", {}).items()}
    arguments = ("-C", FIXTURES / project, "run", "*", "--slots", 1, "--jobs", 3, "--timeout-scale", 2, *options)
    started = Gpumatrix(scratch).start(*arguments, env=callers | SHORT_WAITS)
    return started, started.finish()


@pytest.fixture(scope="module")
def faults(runtime, tmp_path_factory):
    return cache(lambda project: run_all(tmp_path_factory.mktemp(project), project, "--runtime", runtime))


def listed(value):
    return value if isinstance(value, list) else [value]


def check(result, session, want):
    record, launch = result.record(session), result.launches(session)["a"]
    fails = "cause" in want
    assert (record["verdict"], record["exit_code"]) == (("failed", 1) if fails else ("passed", 0)), launch
    assert launch.get("cause") in listed(want.get("cause")), launch
    assert "rank" not in want or launch.get("rank") == want["rank"], launch
    assert launch.get("test", "").endswith(want.get("test", "")), launch
    timeouts = re.findall(r"still running at the timeout of (\d+)", str(launch["failures"]))
    assert all(int(seconds) < 170 for seconds in timeouts)  # the long timeouts are there not to be waited out
    for failure in launch.get("failures", []):  # `repro` compares this field, and people read the message
        check_exit_status(failure)
    folder = result.out / session
    JUNIT.validate(folder / "junit.xml")
    cases = list(ElementTree.parse(folder / "junit.xml").iter("testcase"))
    assert fails == any(child.tag in ("failure", "error") for case in cases for child in case)
    for name in want.get("passed", []):
        assert any(name in case.get("name") and len(case) == 0 for case in cases), name
    outcomes = {case["name"]: case["outcome"] for case in launch["cases"]}
    for key, outcome in (("failed", "failed"), ("unjudged", "unfinished")):
        for name in want.get(key, []):
            assert any(name in case and each == outcome for case, each in outcomes.items()), (name, outcomes)
    explanation = result.stdout.partition(f"FAILED {session}/a: ")[2].partition("\n\n")[0]
    assert all(text in explanation for text in listed(want.get("says", []))), explanation
    if "shows" in want:
        assert any(want["shows"].encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def check_exit_status(failure):
    status = failure.get("exit_status")
    if failure["cause"] in ("crash", "exit") and (said := re.search(r"SIG[A-Z]+|status \d+", failure["message"])):
        assert said[0] == (signal.Signals(-status).name if status < 0 else f"status {status}"), failure
    else:
        assert status is None, failure


@pytest.mark.xdist_group("faults")
@pytest.mark.parametrize(("project", "session"), SESSIONS)
def test_verdict(faults, project, session):
    check(faults(project)[1], session, EXPECTED[project][session])


@pytest.mark.slow_in_docker
@pytest.mark.xdist_group("faults")
def test_nothing_is_left_behind(faults, runtime):
    started, _ = faults("faults")
    assert not processes_with("sleep 31415")
    assert runtime == "host" or not containers_of(started)


@pytest.mark.slow_in_docker
@pytest.mark.xdist_group("faults")
def test_the_explanation_names_rank_place_stacks_and_rerun(faults):
    _, result = faults("faults")
    text = result.stdout.partition("FAILED stranded/a: ")[2].partition("\n\n")[0]
    assert text.startswith("assertion on rank 1 in Stranded.LeavesBeforeBarrier\n  faults.cpp:48\n")
    for line in (
        "Expected: (rank()) != (1), actual: 1 vs 1",
        "rank-1.log ends:",
        "ranks 0, 2, 3 in MPI_Barrier, called from faults.cpp:21",
        "rank 1 had left the test",
        "--only a",
    ):
        assert line in text


@pytest.mark.slow_in_docker
@pytest.mark.xdist_group("faults")
def test_a_flood_keeps_its_head_and_tail_and_stays_text(faults):
    _, result = faults("faults")
    log = (result.out / "flood/a/rank-1.log").read_bytes()
    assert len(log) < 10 << 20 and b"bytes left out]" in log
    assert b"[ RUN      ] Flood.PrintsAndFails" in log[:1000] and b"1 FAILED TEST" in log[-100:]
    assert "\x1b" not in result.stdout and "\n::error::" not in result.stdout


def under_mpich(tmp_path, project, release):
    """A copy of the project, without the flag that only Open MPI's mpirun knows."""
    manifest = shutil.copytree(FIXTURES / project, tmp_path / "copy") / "gpumatrix.toml"
    conda = f'conda = ["mpich={release}"]' if release != "5." else ""
    manifest.write_text(f'{manifest.read_text()}\n[environment]\nmpi = "mpich"\n{conda}')
    for test in manifest.parent.glob("test_*.py"):
        test.write_text(test.read_text().replace('"--allow-run-as-root", ', ""))
    return manifest.parent


@pytest.mark.parametrize(
    ("project", "runtime_name", "release"),
    [
        *((project, "host", "5.") for project in PROJECTS),
        *((project, "docker", "5.") for project in ("faults", "harder_faults")),
        *((project, "host", "4.2") for project in ("faults", "harder_faults")),
    ],
)
@pytest.mark.slow
def test_mpich_gives_the_same_verdicts(request, tmp_path, project, runtime_name, release):
    if runtime_name == "docker":
        request.getfixturevalue("needs_docker")
    # libfabric could choose the bridge of another test's container, and lose it.
    on_loopback = ("--env=FI_TCP_IFACE=lo", "--env=FI_SOCKETS_IFACE=lo")
    copy = under_mpich(tmp_path, project, release)
    _, result = run_all(tmp_path, project, "--runtime", runtime_name, "-C", copy, *on_loopback)
    for session, want in EXPECTED[project].items():
        machine = result.record(session)["machine"]
        assert machine["launcher"] == "MPICH" and machine["mpi"].startswith(release), result
        if (session, release) == ("ctest-crash", "4.2") and result.launches(session)["a"].get("rank") is None:
            want = {"cause": want["cause"]}  # this build lacks UCX, and Hydra has named a rank that it killed
        check(result, session, want)
    assert not processes_with(f"{result.out}/")


@pytest.fixture(scope="module")
def old_tools(builtin_image, tmp_path_factory):
    """An image whose Python is 3.8 and whose Open MPI is 4.1."""
    import docker

    folder = gpumatrix_cache() / "projects/faults/old-tools"
    if not (folder / "bin/pytest").exists():
        packages = ["python=3.8.20", "openmpi=4.1.6", "mpi4py=3.1.6", "pytest=8.3.4", "pytest-xdist=3.6.1"]
        install_conda(packages, folder, folder)
    context = tmp_path_factory.mktemp("old-tools")
    (context / "Dockerfile").write_text(
        f"FROM {builtin_image}\nENV PATH={folder}/bin:$PATH OMPI_CC=gcc OMPI_CXX=g++ OMPI_MCA_plm_rsh_agent=false\n"
    )
    client = docker.from_env()
    image, _ = client.images.build(path=str(context), rm=True)
    yield image.id
    client.images.remove(image.id)


@pytest.mark.xdist_group("old tools")
def test_one_fault_on_python_3_8(old_tools, gpumatrix):
    result = gpumatrix("-C", FIXTURES / "faults", "run", "py-early-exit", "--runtime", "docker", "--image", old_tools)
    assert result.record("py-early-exit")["machine"]["python"].startswith("3.8."), result
    check(result, "py-early-exit", EXPECTED["faults"]["py-early-exit"])


@pytest.mark.slow
@pytest.mark.xdist_group("old tools")
@pytest.mark.parametrize("project", ["faults", "harder_faults"])
def test_python_3_8_and_open_mpi_4(old_tools, tmp_path, project):
    # The tools lie in the {cache} of the project named "faults", which a container gets only under that name.
    manifest = shutil.copytree(FIXTURES / project, tmp_path / "copy") / "gpumatrix.toml"
    manifest.write_text(manifest.read_text().replace('name = "harder-faults"', 'name = "faults"'))
    _, result = run_all(tmp_path, project, "--runtime", "docker", "--image", old_tools, "-C", manifest.parent)
    machine = result.record(next(iter(EXPECTED[project])))["machine"]
    assert (machine["python"][:4], machine["mpi"][:4]) == ("3.8.", "4.1."), result
    for session, want in EXPECTED[project].items():
        if session != "py-subtest":  # pytest 8 knows no subtests, and skips the whole test
            check(result, session, want)
