"""The scrubber hides secrets, and nothing else."""

import bz2
import functools
import gzip
import importlib
import io
import lzma
import shutil
import sys
import tarfile
import zipfile

import pytest

from gpumatrix.results import Case, Failure, LaunchResult, Record
from gpumatrix.results.scrubbing import file_scrubbing, folders
from gpumatrix.results.scrubbing.secrets import Secrets

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

SECRET = "MADEUP-0123456789-abcdefghijklmnop"
SECRETS = Secrets({"MY_TOKEN": SECRET, "PWD": "/made/up/folder", "USE_TOKEN": "false", "MAX_NUM_TOKENS": "131072"})


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        (f"a {SECRET} b", "a *** b"),
        (f"'{SECRET[:12]}...{SECRET[-13:]}'", "'***...***'"),
        (f"cut: {SECRET[:25]}", "cut: ***"),
        ("https://me:p@ss@host/x", "https://***@host/x"),
        ("Authorization: Bearer " + "x" * 30, "Authorization: Bearer ***"),
        ("\\nghp_" + "a" * 36, "\\n***"),
        ("-----BEGIN PRIVATE KEY-----\nQUJDRA==\n-----END", "-----BEGIN PRIVATE KEY-----***\n-----END"),
    ],
)
def test_a_secret_is_hidden(text, hidden):
    assert SECRETS.hide(text) == hidden == SECRETS.hide(hidden)


@pytest.mark.parametrize(
    "text",
    [
        "test_hf_hub_download_with_many_retries",
        "MADEUP and more",
        "test[hf_LlamaForSequenceClassification] task-" + "a1" * 20,
        "ssh://git@github.com docker://ubuntu@sha256:0123 131072",
        '"https://host", "me@host"',
        "false /made/up/folder",
        "caf\u00e9 \udcff",
    ],
)
def test_ordinary_text_stays(text):
    assert SECRETS.hide(text) == text


def test_every_text_of_a_record_is_covered_but_the_words_that_programs_go_by():
    secrets = Secrets({"A_PASSWORD": "failed", "B_PASSWORD": "postgres"})
    case = Case("test[postgres]", "failed", properties={"postgres": "postgres"})
    launch = LaunchResult("postgres", 1, "failed", cases=[case], failures=[Failure("exit", "", remedy="postgres")])
    record = secrets.scrubbed(Record("postgres", "failed", machine={"new key": "postgres"}, launches=[launch]))
    (launch,) = record.launches
    assert (record.session, record.verdict, launch.name, launch.cases[0].outcome) == ("postgres", "failed") * 2
    assert (record.machine, launch.failures[0].remedy) == ({"new key": "***"}, "***")
    assert (launch.cases[0].name, launch.cases[0].properties) == ("test[***]", {"***": "***"})


@pytest.mark.parametrize("filler", [b"x", b"x\n", b"\0"])
def test_a_secret_across_two_chunks_of_a_file_is_hidden_and_a_hard_link_keeps_its_content(tmp_path, filler):
    (tmp_path / "out").mkdir()
    content = (filler * file_scrubbing.CHUNK)[: file_scrubbing.CHUNK - 10] + SECRET.encode() + filler * 100
    (tmp_path / "original").write_bytes(content)
    (tmp_path / "out/file").hardlink_to(tmp_path / "original")
    folders.scrub_folder(tmp_path / "out", SECRETS)
    stars = b"*" * (len(SECRET) if filler == b"\0" else 3)
    assert (tmp_path / "out/file").read_bytes() == content.replace(SECRET.encode(), stars)
    assert (tmp_path / "original").read_bytes() == content


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_packed_again_only_if_it_holds_a_secret(tmp_path, suffix, module):
    harmless = module.compress(b"nothing\n")
    (tmp_path / f"a.{suffix}").write_bytes(module.compress(f"token {SECRET}\n".encode()))
    (tmp_path / f"b.{suffix}").write_bytes(harmless)
    (tmp_path / f"not-packed.{suffix}").write_text(SECRET)
    folders.scrub_folder(tmp_path, SECRETS)
    assert module.decompress((tmp_path / f"a.{suffix}").read_bytes()) == b"token ***\n"
    assert (tmp_path / f"b.{suffix}").read_bytes() == harmless
    assert (tmp_path / f"not-packed.{suffix}").read_text() == "***"


def test_a_compressed_file_that_was_cut_short_keeps_what_can_be_read(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(f"token {SECRET}\n".encode())[:-8])
    folders.scrub_folder(tmp_path, SECRETS)
    assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == b"token ***\n"


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_an_archive_still_opens_without_its_secret(tmp_path, kind):
    (tmp_path / "files/more").mkdir(parents=True)
    (tmp_path / "files/env.txt").write_text(SECRET + " filler\n" * 20_000)
    (tmp_path / "files/more/other.txt").write_text("kept")
    archive = shutil.make_archive(tmp_path / "out/logs", kind, tmp_path / "files")
    folders.scrub_folder(tmp_path / "out", SECRETS)
    shutil.unpack_archive(archive, tmp_path / "again")
    assert (tmp_path / "again/env.txt").read_text().lstrip("*") == " filler\n" * 20_000
    assert (tmp_path / "again/more/other.txt").read_text() == "kept"
    assert zipfile.is_zipfile(archive) == (kind == "zip")


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", content)
    return buffer.getvalue()


def tarred(content):
    member = tarfile.TarInfo(f"of-{SECRET}")
    member.size = len(content)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def untarred(content):
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        return archive.extractfile("of-***").read()


FORMATS = {
    "gz": (gzip.compress, gzip.decompress),
    "bz2": (bz2.compress, bz2.decompress),
    "xz": (lzma.compress, lzma.decompress),
    "zst": (zstd.compress, zstd.decompress),
    "zip": (zipped, lambda content: zipfile.ZipFile(io.BytesIO(content)).read("member")),
    "tar": (tarred, untarred),
}


@pytest.mark.parametrize("outer", FORMATS)
@pytest.mark.parametrize("inner", FORMATS)
def test_an_archive_within_an_archive_loses_its_secrets_whatever_its_name(tmp_path, outer, inner):
    text = f"{SECRET} ghp_{'a' * 36} kept\n".encode()
    (tmp_path / "file").write_bytes(FORMATS[outer][0](FORMATS[inner][0](text)))
    folders.scrub_folder(tmp_path, SECRETS)
    assert FORMATS[inner][1](FORMATS[outer][1]((tmp_path / "file").read_bytes())) == b"*** *** kept\n"
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (gzip.compress(b"\x04\x22\x4d\x18 and so on"), "cannot unpack LZ4"),
        (zipped("text")[:-10], "cut short"),
        (gzip.compress(b"text") + b"junk", "damaged"),
        (functools.reduce(lambda content, _: gzip.compress(content), range(9), b"text"), "more than 8 archives"),
        (gzip.compress(bytes(2 << 20)), "unpacks to more than"),
    ],
    ids=["unknown", "cut-short", "damaged", "deep", "large"],
)
def test_an_archive_that_cannot_be_searched_is_kept_out_of_the_results(tmp_path, monkeypatch, content, reason):
    monkeypatch.setenv("GPUMATRIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(file_scrubbing, "MOST_UNPACKED", 1 << 20)
    (out := tmp_path / "out").mkdir()
    (out / "file").write_bytes(content)
    folders.scrub_folder(out, Secrets())
    assert (out / "file").read_bytes() == content
    folders.scrub_folder(out, SECRETS)
    (note,), (kept,) = out.iterdir(), tmp_path.glob("cache/withheld/*/file")
    assert reason in note.read_text() and str(kept) in note.read_text() and kept.read_bytes() == content
