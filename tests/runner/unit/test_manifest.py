"""The manifest as people type it, and what a wrong one gets."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.errors import UsageError
from gpumatrix.manifest import json_schema, parse_manifest, read_manifest
from gpumatrix.matrix import expand

LAUNCH = '[[suites.s.launches]]\nname = "a"\ncommand = "true"\n'
GTEST = '[[suites.s.launches]]\nname = "a"\ngtest = "t"\n'


def plan(gpumatrix, folder, *arguments):
    result = gpumatrix("-C", folder, "plan", *arguments, "--json")
    assert result.code == 0, result
    return json.loads(result.stdout)["sessions"]


def test_every_spelling_of_an_sm(gpumatrix, project):
    spellings = ["90", '"90"', "9.0", '"9.0"', '"sm_90"', '"SM90"', '"90a"', '"sm_9.0a"', "[10.0]", "120"]
    suites = (
        f'suites.s{n} = {{ sm = {sm}, launches = {{ name = "a", command = "true" }} }}'
        for n, sm in enumerate(spellings)
    )
    folder = project("\n".join(suites))
    assert [each["sm"] for each in plan(gpumatrix, folder)] == ["90"] * 6 + ["90a", "90a", "100", "120"]
    assert [each["name"] for each in plan(gpumatrix, folder, "--sm", "SM_90A")] == ["s6-90a", "s7-90a"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n")])
def test_files_as_editors_save_them(gpumatrix, project, encoding, newline):
    folder = project("")
    text = """# é
        [transports.UCX]
        env = { ON = 1, RATE = 0.5, FLAG = true }
        [suites.s]
        transport = "Ucx"
        [[suites.s.launches]]
        name = "a"
        gtest = "t"
        ranks = [2, "4"]
        gpus = "{ranks}"
        args = "--n={ranks} 'two words'"
        must-pass = "A.*"
    """
    (folder / "gpumatrix.toml").write_text(text, encoding, newline=newline)
    (session,) = plan(gpumatrix, folder, "S-UCX")
    assert [(each["name"], each["ranks"], each["gpus"]) for each in session["launches"]] == [
        ("a-2", 2, 2),
        ("a-4", 4, 4),
    ]
    launch = session["launches"][1]
    assert launch["env"] == {"ON": "1", "RATE": "0.5", "FLAG": "true"}
    assert (launch["args"], launch["must-pass"], launch["timeout"]) == (["--n=4", "two words"], ["A.*"], 300)


HUGE = f"[suites.s]\nsm = {list(range(50, 150))}\nfamily = {[f'f{n}' for n in range(200)]}\n"
WRONG = {
    "unknown key": (LAUNCH + "timout = 3", r"launches\[0\]: unknown key 'timout'; did you mean 'timeout'"),
    "underscore": (LAUNCH + 'must_pass = "x"', "did you mean 'must-pass'"),
    "unknown table": (LAUNCH + "[projekt]", "did you mean 'project'"),
    "no ranks": (LAUNCH + "ranks = 0", r"\.ranks: 0 is not valid; write a whole number from 1 to 1024"),
    "too many ranks": (LAUNCH + "ranks = 1000000000", "from 1 to 1024"),
    "true ranks": (LAUNCH + "ranks = true", "true is not valid"),
    "negative timeout": (LAUNCH + "timeout = -5", r"\.timeout: -5 is not valid"),
    "nan timeout": (LAUNCH + "timeout = nan", r"\.timeout: nan is not valid"),
    "two launches": (LAUNCH + LAUNCH, "two launches are named 'a'"),
    "two sessions": (
        "[suites.s]\nsm = 90\n" + LAUNCH + LAUNCH.replace("s.s.", "s.s-90."),
        "session 's-90' is also made by suites.s",
    ),
    "one sm twice": ('[suites.s]\nsm = [90, "9.0"]\n' + LAUNCH, "'90' is listed twice"),
    "bad sm": ('[suites.s]\nsm = "hopper"\n' + LAUNCH, r"s\.sm: 'hopper' is not valid"),
    "transport": ('transports.ucx = {}\n[suites.s]\ntransport = "uxc"\n' + LAUNCH, "'uxc' is no declared .*'ucx'"),
    "slash": (LAUNCH.replace('"a"', '"a/b"'), r"\.name: 'a/b' is not valid"),
    "dots": (LAUNCH.replace("s.s.", 's."..".'), r"suites: '\.\.' is not valid"),
    "placeholder": (LAUNCH + 'args = "{biuld}"', r"\.args: unknown placeholder \{biuld\}; did you mean 'build'"),
    "missing axis": (LAUNCH + 'args = "{sm}"', "list 'sm' on the suite"),
    "axis in build": ('build.run = "make {sm}"\n' + LAUNCH, r"build uses \{sm\}"),
    "regex": (LAUNCH + 'expect = "(open"', r"\.expect: '\(open' is not valid; write a regular expression"),
    "two programs": (LAUNCH + 'gtest = "t"', "exactly one of"),
    "workers": (GTEST.replace("gtest", "pytest") + "workers = 2\nranks = 2", "would deadlock"),
    "step": (LAUNCH + 'needs = "engine"\n[prepare.engines]\nrun = "true"', "did you mean 'engines'"),
    "cycle": (
        'prepare.a = { run = "x", needs = "b" }\nprepare.b = { run = "x", needs = "a" }\n' + LAUNCH,
        "each other",
    ),
    "when": ("[suites.s]\nsm = 90\n" + LAUNCH + "when.sm = 80", r"when\.sm: '80' is no declared"),
    "waiver": (LAUNCH + '[[waivers]]\naction = "skip"', "'reason' is missing"),
    "empty": ("", "suites: there is none"),
    "not toml": ("[suites", "not valid TOML"),
    "nested": ("a = " + "[" * 5000, "not valid TOML"),
    "sessions": (HUGE + LAUNCH, "20000 sessions, past the limit of 10000"),
    "size": ("#" * (3 << 20), "larger than the limit"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_manifest_names_the_file_the_key_and_a_way_out(gpumatrix, project, name):
    text, message = WRONG[name]
    result = gpumatrix("-C", folder := project(text), "list")
    assert (result.code, result.stdout) == (2, ""), result
    assert str(folder / "gpumatrix.toml") in result.stderr and re.search(message, result.stderr), result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "disag-90-ucx"], "no session is named 'disag-90-ucx'; did you mean 'disagg-90-ucx'"),
        (["run", "disagg-90-ucx", "--only", "spwan"], "did you mean 'spawn'"),
        (["run", "disagg-90-ucx", "--sm", "80"], "--sm '80' matches no session"),
        (["run", "disagg-90-ucx", "--env", "NOVALUE"], "'NOVALUE' is not NAME=VALUE"),
        (["run", "disagg-90-ucx", "--timeout-scale", "0"], "'0' is not valid"),
        (["list", "disagg-90-ucx", "simple-80-mpi", "--sm", "90", "--transport", "mpi"], "select nothing"),
        (["-C", "nowhere", "list"], "'nowhere' is not a folder"),
    ],
)
def test_a_wrong_command_line(gpumatrix, arguments, message):
    result = gpumatrix(*arguments)
    assert result.code == 2 and message in result.stderr, result


def test_narrowing_options_intersect(gpumatrix):
    result = gpumatrix("list", "--json", "--sm", "80,90", "--transport", "UCX", "--tag", "disagg")
    sessions = json.loads(result.stdout)["sessions"]
    assert [(each["name"], each["family"], each["gpus"]) for each in sessions] == [
        ("disagg-80-ucx", None, 4),
        ("disagg-90-ucx", None, 4),
    ]


def keys_of(schema):
    for name, value in schema.items() if isinstance(schema, dict) else enumerate(schema):
        yield from value if name == "properties" else ()
        yield from keys_of(value) if isinstance(value, dict | list) else ()


KEYS = st.sampled_from(sorted(set(keys_of(json_schema()))))
WORDS = st.sampled_from(["a", "ucx", "90", "{sm}", "{ranks}", "{x}", "(", "direct", "skip", "'", ""]) | st.text(
    max_size=6
)
VALUES = st.recursive(
    WORDS | st.integers() | st.floats() | st.booleans() | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(st.integers(0, 5), KEYS, VALUES)
def test_any_value_of_any_key_is_read_or_refused(table, key, value):
    launch, step, transport, project = {"name": "a", "pytest": "t"}, {"run": "x"}, {}, {}
    suite = {"sm": 90, "transport": "ucx", "needs": "p", "launches": [launch]}
    data = {"project": project, "prepare": {"p": step}, "transports": {"ucx": transport}, "suites": {"s": suite}}
    [data, project, step, transport, suite, launch][table][key] = value
    try:
        sessions = expand(parse_manifest(data, "FILE"))
    except UsageError as error:
        assert str(error).startswith("FILE: ")
    else:
        for launch in (launch for session in sessions for launch in session.launches):
            assert launch.ranks >= 1 and launch.timeout > 0 and "/" not in launch.name


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(position=st.integers(0, len(LAUNCH)), junk=st.binary(min_size=1, max_size=4))
def test_any_damage_to_the_file_is_read_or_refused(tmp_path_factory, position, junk):
    path = tmp_path_factory.getbasetemp() / "damaged.toml"
    path.write_bytes(LAUNCH[:position].encode() + junk + LAUNCH[position:].encode())
    try:
        assert len(expand(read_manifest(path))) == 1
    except UsageError as error:
        assert str(error).startswith(str(path))
