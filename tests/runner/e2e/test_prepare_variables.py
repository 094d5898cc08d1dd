"""A prepare step runs once for each value of the variables that it reads."""

import pytest

from gpumatrix.execution.step_reads import Search
from gpumatrix.store.paths import cache

SUITE = """
    [suites.s]
    family = ["x", "y"]
    launches = { name = "a", command = "COMMAND", needs = ["own", "shared"] }
"""


def test_a_script_that_reads_an_axis_runs_for_each_value_and_a_shared_step_is_not_told(gpumatrix, project):
    steps = """
        prepare.own.run = "sh {source}/outer.sh {prepared}"
        prepare.shared.run = "sh unseen.sh {prepared}"
    """
    folder = project(
        steps + SUITE.replace("COMMAND", "ls {prepared}/{family} {prepared}/told-nothing"),
        outer_sh='sh "$(dirname "$0")/inner.sh" "$1"',
        inner_sh='touch "$1/$GPUMATRIX_FAMILY"',
        unseen_sh='start=GPU; touch "$1/told-$(printenv ${start}MATRIX_FAMILY || echo nothing)"',
    )
    result = gpumatrix("run", "s-*", "--runtime", "host", cwd=folder)
    ran = [line.partition(":")[0] for line in result.stdout.splitlines() if ": ready" in line]
    assert result.code == 0 and sorted(ran) == ["prepare own/x", "prepare own/y", "prepare shared"], result


def test_a_changed_passed_variable_runs_the_step_again_and_is_not_stored(gpumatrix, project):
    steps = """
        project = { name = "passed", pass-env = "MY_*" }
        prepare.own.run = "sh hash.sh > {prepared}/sum"
        prepare.shared.run = "mkdir {prepared}/weights"
    """
    folder = project(
        steps + SUITE.replace("COMMAND", "sh hash.sh | cmp - {prepared}/sum"), hash_sh="echo $MY_TOKEN | cksum"
    )
    tokens = ["secret-one", "secret-one", "secret-two"]
    results = [gpumatrix("run", "s-x", "--runtime", "host", cwd=folder, env={"MY_TOKEN": each}) for each in tokens]
    ran = [(each.code, "prepare own" in each.stdout, "prepare shared" in each.stdout) for each in results]
    assert ran == [(0, True, True), (0, False, False), (0, True, False)]
    stored = [path.read_text() for path in cache().glob("trees/passed-*/*.json")]
    assert stored and not any("secret-" in text for text in stored)


FILES = {
    "top.py": "import os, pkg.other\nfrom pkg import deep",
    "pkg/__init__.py": "",
    "pkg/other.py": "",
    "pkg/deep.py": "from .deeper import (\n    name,\n)",
    "pkg/deeper.py": "name = os.environ['GPUMATRIX_FAMILY']",
    "built.py": "os.environ[f'GPUMATRIX_{axis}']",
    "a b/tool": "\x7fELF\0GPUMATRIX_FAMILY\0",
    "models/Makefile": "all:\n\ttouch $(GPUMATRIX_FAMILY)",
}


@pytest.mark.parametrize(
    ("command", "reads"),
    [
        ("echo $GPUMATRIX_FAMILY", True),
        ("python3 top.py", True),
        ("python3 -m pkg.deep", True),
        ("python3 -c 'import top'", True),
        ("python3 built.py", True),
        ("'a b/tool' --go", True),
        ("make -C models", True),
        ("env | sort > all", True),
        ("python3 pkg/other.py $GPUMATRIX_SM", False),
        ("cp top.py elsewhere", False),
    ],
)
def test_the_search_follows_what_a_command_runs(tmp_path, command, reads):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert Search([tmp_path], tmp_path / "prepared").reads([command], [], []).names("GPUMATRIX_FAMILY") == reads
