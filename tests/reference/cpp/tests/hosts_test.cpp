// Checks where the ranks are, so that a transfer which is said to cross between hosts cannot pass within one.
#include <gtest/gtest.h>

#include <cstdlib>
#include <set>

#include "tests/world.h"

namespace {

// What the launch was meant to be. MPI knows only what it has become.
bool launchHasSeveralNodes() {
  const char* here = std::getenv("LOCAL_WORLD_SIZE");
  return here && std::atoi(here) < world().size();
}

// For tests whose context side is the first half of the ranks, and whose generation side is the second.
TEST(Hosts, EachSideHasItsOwn) {
  if (world().size() % 2) GTEST_SKIP() << "needs an even number of ranks, not " << world().size();
  const std::vector<std::string> hosts = hostNames();
  const auto middle = hosts.begin() + hosts.size() / 2;
  const std::set<std::string> context(hosts.begin(), middle), generation(middle, hosts.end());
  const std::string placement = "the ranks are on " + testing::PrintToString(hosts);

  EXPECT_EQ(context.size(), 1u) << "the context side is on several hosts: " << placement;
  EXPECT_EQ(generation.size(), 1u) << "the generation side is on several hosts: " << placement;
  if (launchHasSeveralNodes()) {
    EXPECT_NE(context, generation) << "no byte would leave the host: " << placement;
  }
}

}  // namespace
