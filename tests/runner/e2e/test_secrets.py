"""No secret gets into the results, the history or GitHub's output."""

import base64
import json
import os

from harness import git

HOST = ("--runtime", "host")
TOKEN = "MADEUP" + "".join(f"{number:03}" for number in range(100))
SECRETS = {
    "MY_API_TOKEN": TOKEN,
    "MY_PASSWORD": "MADEUP\\<é>\"'-word",
    "MY_SSH_KEY": "MADEUP-first-line\nMADEUP-second-line",
    "MY_DB_PWD": "MADEUP-pwd",
    "MY_LICENCE": "MADEUP0123456789abcdefghij",
}
TESTS = """
    import json, os, pathlib, urllib.parse, xml.sax.saxutils
    import pytest

    SECRETS = [value for name, value in os.environ.items() if name.startswith("MY_") and name != "MY_PLACE"]
    OUT = pathlib.Path(os.environ["OUT"])

    @pytest.mark.parametrize("secret", SECRETS)
    def test_leaks(secret, record_property):
        for spell in (str, repr, ascii, json.dumps, urllib.parse.quote_plus, xml.sax.saxutils.escape):
            print("an ordinary line", spell(secret))
        record_property("figure", secret)
        assert secret is None

    def test_files():
        print("https://user:" + "MADE" + "UP-login@files.invalid", "hf_" + "MADE" + "UP" + "a" * 24)
        (OUT / "server.log").write_text("kept " + " ".join(SECRETS))
        (OUT / "core").write_bytes(b"\\0" + os.environ["MY_DB_PWD"].encode() + b"\\0")
        (OUT / os.environ["MY_DB_PWD"]).touch()
        (OUT / "private").symlink_to(os.environ["MY_PLACE"])
        (OUT / "inner").symlink_to("server.log")
"""
MANIFEST = """
    project.pass-env = "MY_*"
    suites.s.launches = { name = "a", pytest = "test_a.py", env.OUT = "{out}", split = 2 }
"""


def holders(text, *folders):
    """It follows links, as an upload does."""
    paths = [
        os.path.join(parent, name)
        for top in folders
        for parent, _, names in os.walk(top, followlinks=True)
        for name in names
    ]
    return [path for path in paths if text in path or text.encode() in open(path, "rb").read()]


def test_no_spelling_of_a_secret_gets_out(gpumatrix, project, tmp_path):
    (private := tmp_path / "private").mkdir()
    (private / "file").write_text("MADEUP data")
    (github := tmp_path / "github").mkdir()
    env = SECRETS | {"MY_PLACE": private, "GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": github / "summary"}
    env["GPUMATRIX_CACHE"] = tmp_path / "cache"
    result = gpumatrix("run", "s", *HOST, "--follow", cwd=project(MANIFEST, test_a_py=TESTS), env=env)
    assert result.code == 1 and len(result.launches("s")["a"]["cases"]) >= 2, result
    assert gpumatrix("report", result.out, "--out", github / "report").code == 1

    for piece in ("MADEUP", TOKEN[-12:], "-word"):
        assert not holders(piece, result.out, github, tmp_path / "cache/state")
        assert piece not in result.stdout + result.stderr
    out = result.out / "s/a"
    assert holders("an ordinary line", out) and (out / "server.log").read_text().startswith("kept ***")
    assert (out / "core").read_bytes() == b"\0" + b"*" * 10 + b"\0"
    assert (out / "inner").is_symlink() and (private / "file").exists()


def test_the_record_has_only_the_values_that_are_known_to_be_harmless(gpumatrix, project):
    manifest = """
        project = { pass-env = ["MY_*", "NCCL_*"], record-env = "MY_MODE" }
        suites.s.launches = { name = "a", command = 'test "$MY_HOST" != db.internal' }
    """
    env = {"MY_HOST": "db.internal", "MY_MODE": "fast", "MY_SWITCH": "1", "NCCL_ALGO": "Ring", "NCCL_TOKEN": "abc"}
    folder = project(manifest)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "first")
    result = gpumatrix("run", "s", *HOST, cwd=folder, env=env)
    assert result.record("s")["settings"]["passed_env"] == env | {"MY_HOST": "***", "NCCL_TOKEN": "***"}
    assert not holders("db.internal", result.out / "s/a") and "db.internal" not in json.dumps(
        result.launches("s")["a"]["env"]
    )

    without = gpumatrix("repro", result.out, *HOST, "--yes", cwd=folder)
    assert without.code == 3 and "without the recorded 'MY_HOST'" in without.stdout, without
    assert gpumatrix("repro", result.out, *HOST, "--yes", cwd=folder, env={"MY_HOST": "db.internal"}).code == 1


def test_untracked_files_are_recorded_only_on_request_and_never_assumed(gpumatrix, project):
    folder = project('suites.s.launches = { name = "a", command = "test ! -e notes.txt" }')
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "first")
    (folder / "notes.txt").write_text("MADEUP notes")
    plain, asked = (gpumatrix("run", "s", *HOST, *more, cwd=folder) for more in ((), ("--record-untracked",)))
    assert not holders("MADEUP", plain.out) and plain.record("s")["source"]["omitted"] == ["notes.txt"]

    def answer(result):
        return gpumatrix("repro", result.out, *HOST, "--yes", cwd=folder).stdout.splitlines()[-1]

    assert answer(plain) == "reproduced"  # from the working tree
    (folder / "notes.txt").write_text("other notes")
    assert [answer(plain), answer(asked)] == ["could not be repeated", "reproduced"]


def test_what_a_prepare_step_leaves_among_the_results_is_scrubbed_and_replaced(gpumatrix, project):
    folder = project("""
        project.pass-env = "MY_TOKEN"
        prepare.p.run = "mkdir {out}/more && (env; printf user:$MY_TOKEN | base64) > {out}/more/env.txt"
        suites.s.launches = { name = "a", command = "env > {out}/../side.txt", needs = "p" }
    """)
    for token in ("MADEUP-first-token", "MADEUP-other-token"):
        result = gpumatrix("run", "s", *HOST, "--out", "out", cwd=folder, env={"MY_TOKEN": token})
        assert result.code == 0 and len(holders("MY_TOKEN=***", result.out)) == 2, result
        assert not holders("MADEUP", result.out) and not holders(
            base64.b64encode(f"user:{token}".encode())[8:24].decode(), result.out
        )
