// As many trivial cases as the variable CASES asks for.
#include <gtest/gtest.h>

#include <cstdlib>

struct Many : testing::TestWithParam<int> {};

TEST_P(Many, Passes) { EXPECT_GE(GetParam(), 0); }

INSTANTIATE_TEST_SUITE_P(All, Many, testing::Range(0, std::atoi(std::getenv("CASES"))));
