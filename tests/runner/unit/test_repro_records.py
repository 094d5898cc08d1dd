"""What `repro` reads, and what it refuses."""

import io
import json
import os
import stat
import sys
import zipfile

import pytest

from gpumatrix.cli import execute
from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.repro import reading
from gpumatrix.repro.reading import read_records
from gpumatrix.repro.targets import choose_targets

URL = "https://github.com/some/project/actions/runs/123"


def record(session="s", status="failed", **keys):
    launches = [{"name": "a", "ranks": 1, "status": status}, {"name": "b", "ranks": 1, "status": "passed"}]
    return json.dumps({"format": 1, "session": session, "verdict": status, "launches": launches} | keys)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


def nested(depth):
    return zipped({"inner.zip": nested(depth - 1)} if depth > 1 else {"s/run.json": record()})


def sessions(given):
    return [each.record.session for each in read_records(str(given))]


REFUSED = {
    "cut-off": (record()[:40], "cut off"),
    "newer": (record(format=2), "upgrade gpumatrix"),
    "wrong-type": (record(launches=[{"name": 1}]), "no run.json"),
    "passed": (record(status="passed"), "no launch or build of this record failed"),
    "session": (record("../../x"), "no valid session"),
    "launch": (record(launches=[{"name": "*", "ranks": 1, "status": "failed"}]), "no valid launch"),
    "commit": (record(source={"commit": "--upload-pack=x"}), "no valid commit"),
    "subfolder": (record(source={"commit": "a" * 40, "subfolder": "../x"}), "outside the repository"),
    "absolute": (record(source={"commit": "a" * 40, "subfolder": "/x"}), "outside the repository"),
    "image": (record(settings={"image": "--privileged"}), "no valid image"),
    "image-unasked": (record(settings={"image": "some/image:1"}), "consent"),
    "image-file-unasked": (record(settings={"image": "/my images/a.sif"}), "consent"),
    "models-unasked": (record(settings={"models": "/"}), "consent"),
    "variable": (record(settings={"env": {"A": "\0"}}), "no text"),
    "surrogate": (record(source={"diff": "\ud800"}), "no text"),
    "scale": (record(settings={"timeout_scale": float("nan")}), "timeout_scale"),
    "waiver": (record(settings={"waivers": [{"action": "other"}]}), "waivers"),
    "no-repository": (record(source={"commit": "a" * 40}, runtime="docker"), "not in a git repository"),
    "zip-cut-off": (nested(1)[:-30], "cut off"),
    "zip-empty": (zipped({"readme": ""}), "holds no run.json"),
    "zip-escape": (zipped({"run.json": record(), "../x": ""}), "outside its folder"),
    "zip-absolute": (zipped({"/s/run.json": record()}), "outside its folder"),
    "zip-link": (zipped({link("s/run.json"): "elsewhere"}), "symbolic link"),
    "zip-bzip2": (zipped({"run.json": record()}, zipfile.ZIP_BZIP2), "not stored or deflated"),
    "zip-deep": (nested(4), "nested"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_record_gets_a_message(name, tmp_path, monkeypatch, capsys):
    content, message = REFUSED[name]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "record").write_bytes(os.fsencode(content))
    assert execute(["repro", "record"]) == 2
    assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["record"]


@pytest.mark.parametrize("limit", ["LARGEST_RESULTS", "MOST_BYTES", "MOST_MEMBERS", "MOST_FILES_READ"])
def test_a_zip_is_bounded(limit, tmp_path, monkeypatch):
    (file := tmp_path / "a.zip").write_bytes(zipped({f"{name}/run.json": record(name) for name in "abc"}))
    assert sessions(file) == ["a", "b", "c"]
    monkeypatch.setattr(reading, limit, 2)
    with pytest.raises(UsageError, match=r"limit|more than"):
        sessions(file)


def test_only_the_sessions_own_records_are_read(tmp_path):
    files = {"job/s/run.json": record(), "job/s/launch/run.json": "a test's own file", "job/s/data.zip": "the same"}
    files["repro/t/run.json"] = record("t")
    for name, content in files.items():
        (tmp_path / "results" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "results" / name).write_text(content)
    (tmp_path / "zips").mkdir()
    (tmp_path / "zips/a.zip").write_bytes(zipped({"inner.zip": zipped(files)}))
    assert sessions(tmp_path / "results") == sessions(tmp_path / "zips") == ["s"]


def test_choosing_among_records(tmp_path):
    texts = [
        record(started=2),
        record(started=1),
        record(started=3, status="passed"),
        record("t"),
        record("u", "passed"),
    ]
    (file := tmp_path / "a.zip").write_bytes(zipped({f"{number}/run.json": text for number, text in enumerate(texts)}))
    records = [each.record for each in read_records(str(file))]

    def chosen(sessions=(), only=()):
        targets = choose_targets(records, sessions, only)
        return [(each.record.session, each.record.started, each.launches[0].name) for each in targets]

    assert chosen() == [("s", 2, "a"), ("t", 0, "a")]
    assert chosen(["u"], ["b"]) == [("u", 0, "b")]
    with pytest.raises(UsageError, match="--session 'x' matches nothing"):
        chosen(["x"])


@pytest.fixture
def gh(tmp_path, monkeypatch):
    """Puts a `gh` with this Python body on PATH. `folder` is where it is asked to download to."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("GH_HOST", raising=False)

    def install(body):
        start = f"#!{sys.executable}\nimport pathlib, sys, time\nfolder = pathlib.Path(sys.argv[-1])\n"
        (tmp_path / "gh").write_text(start + body)
        (tmp_path / "gh").chmod(0o755)

    return install


def test_a_runs_url_goes_through_gh(gh):
    gh(
        "assert sys.argv[1:-1] == ['run', 'download', '123', '--repo', 'github.com/some/project',"
        " '--pattern=*-results-*-attempt-*', '--pattern=gpumatrix-results*', '--dir']\n"
        f"(folder / 'job/s').mkdir(parents=True); (folder / 'job/s/run.json').write_text({record()!r})"
    )
    assert sessions(URL) == sessions(f"{URL}/job/456?pr=7") == ["s"]
    with pytest.raises(UsageError, match="no run's URL"):
        sessions("https://github.com/some/project/pull/1")
    with pytest.raises(UsageError, match="GH_HOST"):
        sessions(URL.replace("github.com", "other.invalid"))


@pytest.mark.parametrize(
    "artifacts",
    [
        ["octo~gpumatrix~A1B2.dockerbuild", "coverage", "nightly-results-0-disagg-90-attempt-2"],
        ["named-by-another-workflow"],
    ],
)
def test_only_our_artifacts_are_downloaded(gh, artifacts):
    gh(f"""
import fnmatch
patterns = [each.removeprefix("--pattern=") for each in sys.argv if each.startswith("--pattern=")] or ["*"]
names = [name for name in {artifacts} if any(fnmatch.fnmatch(name, each) for each in patterns)]
if not names:
    sys.exit("no artifact matches any of the names or patterns provided")
if names != {artifacts[-1:]}:
    sys.exit("error extracting zip archive: zip: not a valid zip file")
(folder / names[0] / "s").mkdir(parents=True)
(folder / names[0] / "s/run.json").write_text({record()!r})
""")
    assert sessions(URL) == ["s"]


def test_trouble_with_gh(gh, monkeypatch):
    with pytest.raises(Unavailable, match="install it"):
        sessions(URL)
    gh("sys.exit('no valid artifacts')")
    with pytest.raises(Unavailable, match="no valid artifacts; check `gh auth status`"):
        sessions(URL)
    gh("(folder / 'large').write_bytes(bytes(20000)); time.sleep(100)")
    monkeypatch.setattr(reading, "LARGEST_DOWNLOAD", 10000)
    with pytest.raises(UsageError, match="larger than"):
        sessions(URL)
