"""With `shared-evidence`, some launch of the session must show the transport, however the session is run."""

import pytest

HOST = ("--runtime", "host")
MANIFEST = """
    transports.ucx.evidence = "over UCX"
    [suites.s]
    transport = "ucx"
    launches = [
      { name = "a", command = "echo $SAYS", shared-evidence = true },
      { name = "b", command = "test -z \\"$FAILS\\"", shared-evidence = true },
    ]
"""


@pytest.mark.parametrize(("says", "code"), [("over UCX", 0), ("nothing", 1)])
def test_one_launch_must_show_it_also_after_failed(gpumatrix, project, says, code):
    def run(*options):
        return gpumatrix("run", "s-ucx", *HOST, f"--env=SAYS={says}", "--out", "out", *options, cwd=folder)

    folder = project(MANIFEST)
    whole = run()
    assert {launch.get("cause") for launch in whole.launches("s-ucx").values()} == {"transport" if code else None}
    assert run("--env=FAILS=1").launches("s-ucx")["a"]["status"] == "passed"
    assert [whole.code, run("--failed").code, gpumatrix("report", "out", cwd=folder).code] == [code] * 3


@pytest.mark.parametrize(("says", "code"), [("over UCX", 0), ("nothing", 1)])
def test_report_judges_it_over_all_shards(gpumatrix, project, says, code):
    folder = project(MANIFEST)
    shards = [gpumatrix("run", "s-ucx", *HOST, f"--env=SAYS={says}", f"--shard={n}/2", cwd=folder) for n in (1, 2)]
    report = gpumatrix("report", *(each.out for each in shards), cwd=folder)
    assert [each.code for each in (*shards, report)] == [0, 0, code], report
    assert ("a: transport" in report.stdout) == bool(code)


def test_a_launch_that_is_chosen_alone_or_repeated_needs_no_evidence_of_its_own(gpumatrix, project):
    folder = project(MANIFEST.replace('test -z \\"$FAILS\\"', "test -e mended"))
    red = gpumatrix("run", "s-ucx", *HOST, "--env=SAYS=over UCX", cwd=folder)
    (folder / "mended").touch()
    again = gpumatrix("repro", red.out, "--here", "--yes", cwd=folder)
    assert (red.code, again.code, gpumatrix("run", "s-ucx", *HOST, "--only", "b", cwd=folder).code) == (1, 0, 0), again


def test_failed_cannot_pass_on_evidence_that_it_replaces_or_never_had(gpumatrix, project):
    silent = 'launches = [{ name = "c", command = "test -e mended", evidence = false },'
    for out, manifest in (
        ("replaced", MANIFEST.replace("$SAYS", "$SAYS; test -e mended")),
        ("none", MANIFEST.replace("launches = [", silent)),
    ):
        folder = project(manifest)
        (folder / "mended").unlink(missing_ok=True)
        gpumatrix("run", "s-ucx", *HOST, f"--env=SAYS={'over UCX' * (out == 'replaced')}", "--out", out, cwd=folder)
        (folder / "mended").touch()
        assert gpumatrix("run", "s-ucx", *HOST, "--failed", "--out", out, cwd=folder).code == 1
