"""Input past a stated limit is refused, and input within it is read."""

import os
from itertools import product
from pathlib import Path

import pytest

from gpumatrix.environment.lock_file import read_lock
from gpumatrix.errors import UsageError
from gpumatrix.frameworks import globs
from gpumatrix.frameworks.gtest import may_select, narrow_gtest_filter
from gpumatrix.manifest import parse_manifest, read_manifest
from gpumatrix.results.runs.collect import collect
from gpumatrix.results.runs.timings import read_timings
from gpumatrix.store.limits import parse_toml, read_limited


def huge(path):
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.truncate(path, 3 << 30)
    return path


@pytest.mark.parametrize("read", [read_manifest, read_timings, lambda path: read_lock(path.parent)])
def test_a_huge_file_is_refused(tmp_path, read):
    with pytest.raises(UsageError, match="larger than the limit"):
        read(huge(tmp_path / "gpumatrix.lock"))


def test_a_huge_record_is_a_problem_of_the_report(tmp_path):
    huge(tmp_path / "s/run.json")
    assert "larger than the limit" in collect([tmp_path]).problems[tmp_path / "s"]


def test_a_file_without_an_end_is_refused():
    with pytest.raises(UsageError, match="limit of 2 MiB"):
        read_limited(Path("/dev/zero"), 2 << 20)


@pytest.mark.parametrize("shape", ["KEY = 1", "[KEY]", "[[ KEY ]]", "x = { y = 1, KEY = 1 }"])
@pytest.mark.parametrize("part", ["a", '"a b"', " 'a' "])
def test_a_very_deep_key_is_refused(shape, part):
    assert parse_toml(shape.replace("KEY", ".".join([part] * 50)))
    with pytest.raises(ValueError, match="limit of 100 parts"):
        parse_toml(shape.replace("KEY", ".".join([part] * 20000)))


def test_filters_with_many_stars_are_refused_and_a_waiver_is_still_matched_against_one():
    first, second = "*a*b*c*d*e*f*g*h*i*j*k*l*", "*m*n*o*p*q*r*s*t*u*v*w*"
    with pytest.raises(UsageError, match="fewer stars"):
        narrow_gtest_filter(first, second)
    assert may_select(first, second) and not may_select(f"x{first}", f"y{second}")


def test_two_globs_overlap_exactly_if_they_have_an_intersection():
    short = ["".join(letters) for size in range(4) for letters in product("ab*?", repeat=size)]
    for a, b in product(short, short):
        assert globs.overlap(a, b) == bool(globs.intersection(a, b)), (a, b)


def test_a_name_with_decomposed_accents_is_the_composed_one():
    data = {"project": {"name": "cafe\u0301"}, "suites": {"s": {"launches": [{"name": "a", "command": "true"}]}}}
    assert parse_manifest(data, "").project.name == "caf\u00e9"
