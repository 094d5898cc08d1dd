"""A secret in compressed data within another format keeps its file out of the results."""

import bz2
import gzip
import io
import lzma
import random
import struct
import zipfile
import zlib

import pytest
from harness import FIXTURES

from gpumatrix.results.scrubbing import embedded, folders, limits
from gpumatrix.results.scrubbing.secrets import Secrets

SECRET = "MADEUP-0123456789-abcdefghijklmnop"
SECRETS, OTHER_SECRETS = Secrets({"MY_TOKEN": SECRET}), Secrets({"MY_TOKEN": "in-none-of-these-files"})
TEXT = f"MADEUP-01234 abcdefghij token={SECRET} ".encode() * 20
FILES = FIXTURES / "data/compressed"


@pytest.fixture
def why_withheld(tmp_path, monkeypatch):
    """Scrubs a file. Returns the note that has taken its place, or nothing if it is as it was."""
    monkeypatch.setenv("GPUMATRIX_CACHE", str(tmp_path / "cache"))
    (out := tmp_path / "out").mkdir()

    def scrub(content, secrets):
        (out / "file").write_bytes(content)
        folders.scrub_folder(out, secrets)
        if not (out / "file").exists():
            return (out / "file.withheld.txt").read_text()
        assert (out / "file").read_bytes() == content
        return ""

    return scrub


@pytest.mark.parametrize("name", ["text.png", "plot.pdf", "gzip.h5", "zstd.feather"])
def test_a_file_that_can_be_searched_is_withheld_only_if_it_holds_the_secret(why_withheld, name):
    assert not why_withheld((FILES / name).read_bytes(), OTHER_SECRETS)
    assert "it holds one" in why_withheld((FILES / name).read_bytes(), SECRETS)


UNSEARCHABLE = {"shuffled.h5": "shuffled HDF5", "shuffled.nc": "shuffled HDF5", "lzf.h5": "HDF5's filter 32000"}
UNSEARCHABLE |= {"snappy.parquet": "Parquet", "zlib.orc": "ORC", "lz4.feather": "LZ4", "chunk.blosc": "Blosc"}
UNSEARCHABLE |= {"deflate.avro": "compressed Avro"}


@pytest.mark.parametrize(("name", "reason"), UNSEARCHABLE.items())
def test_a_file_that_cannot_be_searched_is_withheld_only_if_the_run_has_a_secret(why_withheld, name, reason):
    content = (FILES / name).read_bytes()
    assert not why_withheld(content, Secrets())
    for each in (content, gzip.compress(content)):
        assert f"cannot unpack {reason}" in why_withheld(each, OTHER_SECRETS)


def test_a_compression_without_a_header_is_known_by_its_suffix(why_withheld, tmp_path):
    (tmp_path / "out/log.deflate").write_bytes(zlib.compress(TEXT, wbits=-15))
    assert not why_withheld(b"harmless", SECRETS)
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["file", "log.deflate.withheld.txt"]


def test_a_log_that_starts_like_encrypted_parquet_stays(why_withheld):
    assert not why_withheld(b"PARENT pid 12\n", SECRETS)
    assert "Parquet" in why_withheld(b"PARE\x2c\0\0\0" + bytes(44), SECRETS)


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", content)
    return buffer.getvalue()


PACKERS = {
    "zlib": zlib.compress,
    "gzip": gzip.compress,
    "zip": zipped,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": embedded.zstd_module().compress,
    "nested": lambda text: zlib.compress(b"before" + gzip.compress(text)),
    "cut short": lambda text: zlib.compress(text)[:-4],
    "after another": lambda text: zlib.compress(b"other") + zlib.compress(text),
    "long": lambda text: zlib.compress(bytes(limits.CHUNK - 40) + text[:70], 1),
}


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_a_stream_is_found_where_two_chunks_of_a_file_meet(why_withheld, pack):
    content = bytes(limits.CHUNK - 1) + pack(TEXT)
    assert not why_withheld(content, OTHER_SECRETS)
    assert why_withheld(content, SECRETS)


TENSORS = {"random": random.Random(0).randbytes(1 << 20), "false starts": struct.pack("<i", 0x0178) * (1 << 18)}


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_a_tensor_stays_and_hides_no_stream_behind_it(why_withheld, tensor):
    assert not why_withheld(tensor, SECRETS)
    assert why_withheld(tensor + zlib.compress(TEXT), SECRETS)
