"""The scrubber hides secrets, and nothing else."""

import pytest

from gpumatrix.results import Case, Failure, LaunchResult, Record, outgoing
from gpumatrix.results.secrets import Secrets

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
    content = (filler * outgoing.CHUNK)[: outgoing.CHUNK - 10] + SECRET.encode() + filler * 100
    (tmp_path / "original").write_bytes(content)
    (tmp_path / "out/file").hardlink_to(tmp_path / "original")
    outgoing.scrub_folder(tmp_path / "out", SECRETS)
    stars = b"*" * (len(SECRET) if filler == b"\0" else 3)
    assert (tmp_path / "out/file").read_bytes() == content.replace(SECRET.encode(), stars)
    assert (tmp_path / "original").read_bytes() == content
