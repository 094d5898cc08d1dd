"""The filter of a `rerun:` line selects one of CTest's tests, and no other."""

import pytest

from gpumatrix.ctest.selection import choose
from gpumatrix.ctest.tests import CtestTest
from gpumatrix.frameworks import FRAMEWORKS

NAMES = ["halo", "halo-2", "a.b", "a+b", "ns::sum", "ns::sums", "outer::ns::sum", "ns"]


@pytest.mark.parametrize("name", NAMES)
def test_a_rerun_selects_just_its_test(name):
    chosen = choose([CtestTest(each) for each in NAMES], FRAMEWORKS["ctest"].filter_for(name))
    assert {test.name: cases for test, cases in chosen.items()} == {name: ()}
