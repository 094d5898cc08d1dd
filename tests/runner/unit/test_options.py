"""Every entry of the table of options comes back from a rerun line, and from a record."""

import shlex
from dataclasses import replace

import pytest

from gpumatrix.cli.arguments import build_parser
from gpumatrix.cli.commands.choosing import options_from
from gpumatrix.plan.options import OPTIONS, rerun_command
from gpumatrix.projects import load_project
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.runner.settings import recorded_options, recorded_settings

# In the order in which a rerun line has them.
LINES = [
    "--seed 7",
    "--seed 7 --test-timeout auto --retries 0 --one-host --wrapper=",
    "--seed 7 --runtime host --device cpu --toolchain path --timeout-scale 2.5 --test-timeout 9 --sanitize none"
    " --retries 2 --cluster slurm --no-resume --no-diagnose --fail-flaky --any-gpu --filter=-a '--wrapper=a b'"
    " '--slurm-args=-p x' --env=A=b '--env=C=d e'",
]


def options_of(line):
    return replace(options_from(build_parser().parse_args(["run", "s", *shlex.split(line)])), by_nox=False)


@pytest.mark.parametrize("line", LINES)
def test_a_rerun_line_repeats_the_options(line):
    assert shlex.join(rerun_command("s", "l", options_of(line))) == f"gpumatrix run s --only l {line}"


@pytest.mark.parametrize("line", LINES)
def test_a_record_gives_its_options_back(line):
    options = options_of(line)
    restored = recorded_options(recorded_settings(load_project(), options, Secrets({})))
    names = [name for name, spec in OPTIONS.items() if spec.record_key]
    assert [getattr(restored, name) for name in names] == [getattr(options, name) for name in names]
