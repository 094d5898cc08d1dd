"""The scrubber hides secrets, and nothing else."""

import bz2
import functools
import gzip
import importlib
import io
import lzma
import os
import pickle
import shutil
import sys
import tarfile
import zipfile
import zlib

import pytest

from gpumatrix.results import Case, Failure, LaunchResult, Record
from gpumatrix.results.scrubbing import folders, limits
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
    content = (filler * limits.CHUNK)[: limits.CHUNK - 10] + SECRET.encode() + filler * 100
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
    "lzma": (functools.partial(lzma.compress, format=lzma.FORMAT_ALONE), lzma.decompress),
    "zlib": (zlib.compress, zlib.decompress),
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
        (zlib.compress(b"text") + zlib.compress(b"more"), "damaged"),
        (zipped("text")[:-6] + b"\xff\xff\0\0\0\0", "damaged"),
        (functools.reduce(lambda content, _: gzip.compress(content), range(9), b"text"), "more than 8 archives"),
        (gzip.compress(bytes(2 << 20)), "unpacks to more than"),
    ],
    ids=["unknown", "cut-short", "damaged", "two-streams", "wrong-offset", "deep", "large"],
)
def test_an_archive_that_cannot_be_searched_is_kept_out_of_the_results(tmp_path, monkeypatch, content, reason):
    monkeypatch.setenv("GPUMATRIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(limits, "MOST_UNPACKED", 1 << 20)
    (out := tmp_path / "out").mkdir()
    (out / "file").write_bytes(content)
    folders.scrub_folder(out, Secrets())
    assert (out / "file").read_bytes() == content
    folders.scrub_folder(out, SECRETS)
    (note,), (kept,) = out.iterdir(), tmp_path.glob("cache/withheld/*/file")
    assert reason in note.read_text() and str(kept) in note.read_text() and kept.read_bytes() == content


def scrubbed(folder, content, name="file"):
    (folder / name).write_bytes(content)
    folders.scrub_folder(folder, SECRETS)
    return (folder / name).read_bytes()


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_is_mostly_text_still_loads(tmp_path, protocol):
    settings = {"token": SECRET, "url": "ftp://me@host/a", "cut": f"*{SECRET[:25]}", "prompt": "a *** prompt " * 50}
    checkpoint = scrubbed(tmp_path, zipped(pickle.dumps(settings, protocol)))
    hidden = {"token": "*" * len(SECRET), "url": "ftp://**@host/a", "cut": "*" * 26}
    assert pickle.loads(FORMATS["zip"][1](checkpoint)) == settings | hidden


@pytest.mark.parametrize("encoding", ["ascii", "utf-32-le", "utf-32-be"])
def test_a_numpy_array_of_strings_loses_its_secret_and_keeps_its_size(tmp_path, encoding):
    def array(text):
        return b"\x93NUMPY\x01\0v\0".ljust(128) + f"a {text} b".encode(encoding)

    assert FORMATS["zip"][1](scrubbed(tmp_path, zipped(array(SECRET)))) == array("*" * len(SECRET))


def test_a_zip_application_keeps_its_first_line_and_its_comment(tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(zipped(SECRET * 2)), "a") as archive:
        archive.comment = b"kept"
    content = scrubbed(tmp_path, b"#!/bin/python\n" + buffer.getvalue())
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert (content[:16], archive.comment, archive.read("member")) == (b"#!/bin/python\nPK", b"kept", b"******")


def test_gzip_stores_no_temporary_name(tmp_path):
    assert scrubbed(tmp_path, gzip.compress(SECRET.encode()), "a.txt.gz")[10:16] == b"a.txt\0"


def test_a_tar_file_without_magic_is_searched(tmp_path):
    content = bytearray(tarred(gzip.compress(SECRET.encode() * 2)))
    content[257:265], content[148:156] = bytes(8), b" " * 8
    content[148:155] = b"%06o\0" % sum(content[:512])
    assert gzip.decompress(untarred(scrubbed(tmp_path, content))) == b"******"


def test_a_tar_file_whose_owner_is_named_like_a_password_still_opens(tmp_path):
    member = tarfile.TarInfo("empty")
    member.uname = "postgres"
    (tmp_path / "file").write_bytes(member.tobuf() + bytes(1024))
    folders.scrub_folder(tmp_path, Secrets({"DB_PASSWORD": "postgres"}))
    with tarfile.open(tmp_path / "file") as archive:
        assert archive.getmember("empty").uname == "***"


@pytest.mark.parametrize("start", [b"x" * 256 + b"mustard", b"x^2 + y^2"])
def test_text_is_not_taken_for_an_archive(tmp_path, start):
    assert scrubbed(tmp_path, start + b" ghp_" + b"a" * 36) == start + b" ***"


def test_a_link_follows_a_file_whose_name_held_a_secret(tmp_path):
    (tmp_path / "latest").symlink_to(tmp_path / f"{SECRET}.txt")
    (tmp_path / f"{SECRET}.txt").write_text("kept")
    folders.scrub_folder(tmp_path, SECRETS)
    assert (os.readlink(tmp_path / "latest"), (tmp_path / "latest").read_text()) == ("***.txt", "kept")


def test_a_file_that_goes_during_the_search_does_not_end_it(tmp_path, monkeypatch):
    listed = type(tmp_path).iterdir
    monkeypatch.setattr(type(tmp_path), "iterdir", lambda folder: [folder / "gone", *listed(folder)])
    assert scrubbed(tmp_path, SECRET.encode()) == b"***"


def test_a_file_with_the_longest_name_can_be_withheld(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUMATRIX_CACHE", str(tmp_path / "cache"))
    (out := tmp_path / "out").mkdir()
    (out / ("n" * 255)).write_bytes(zipped("text")[:-10])
    folders.scrub_folder(out, SECRETS)
    assert [path.name.lstrip("n") for path in out.iterdir()] == [".withheld.txt"]
