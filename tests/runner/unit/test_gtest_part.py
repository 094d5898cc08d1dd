"""The filter with which a gtest binary is resumed."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.frameworks.globs import matches
from gpumatrix.supervisor.frameworks.gtest_listener import filter_for


def selects(gtest_filter, name):
    wanted, _, unwanted = gtest_filter.partition("-")
    return any(matches(each, name) for each in wanted.split(":")) and not any(
        matches(each, name) for each in unwanted.split(":")
    )


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.integers(1, 300), st.booleans(), st.randoms(use_true_random=False), st.sampled_from([None, "A*-*Slow*"]))
def test_it_selects_exactly_the_tests_that_are_left(done, shuffled, random, own):
    names = [f"All/{suite}.Runs/{number}" for suite in ("S", "S-2") for number in range(160)]
    if shuffled:
        random.shuffle(names)
    text = filter_for({"tests": names[done:], "others": names[:done], "broken": []}, own)
    assert [name for name in [*names, "All/S.Slow/1", "Other.Runs"] if selects(text, name)] == names[done:]


def test_a_long_run_of_tests_in_their_order_needs_a_short_filter():
    names = [f"All/S.Runs/{number}" for number in range(100_000)]
    assert len(filter_for({"tests": names[54_321:], "others": names[:54_321], "broken": []}, "*")) < 200_000
