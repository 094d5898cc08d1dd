#include <gtest/gtest.h>

#include <numeric>

#include "tests/world.h"

namespace {

std::vector<int> countFrom(int first, int count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST(MpiUtils, Broadcast) {
  REQUIRE_RANKS(4);
  for (int root = 0; root < 4; ++root) {
    const std::vector<int> sent = countFrom(root, root * 50'000);  // from empty to well past the eager limit
    std::vector<int> values = world().rank() == root ? sent : std::vector{-1};
    world().broadcast(values, root);
    EXPECT_EQ(values, sent) << "from rank " << root;
  }
}

TEST(MpiUtils, SendAndReceive) {
  REQUIRE_RANKS(4);
  const int rank = world().rank(), next = (rank + 1) % 4, previous = (rank + 3) % 4;
  if (rank % 2 == 0) world().send(countFrom(rank, 100'000 + rank), next);
  EXPECT_EQ(world().receive<int>(previous), countFrom(previous, 100'000 + previous));
  if (rank % 2 == 1) world().send(countFrom(rank, 100'000 + rank), next);
}

TEST(MpiUtils, Split) {
  REQUIRE_RANKS(4);
  const int rank = world().rank();
  const kvcache::Communicator pair = world().split(rank % 2, -rank);
  EXPECT_EQ(pair.size(), 2);
  EXPECT_EQ(pair.rank(), rank < 2 ? 1 : 0);
  std::vector<int> leader{rank};
  pair.broadcast(leader, 0);
  EXPECT_EQ(leader, std::vector{2 + rank % 2});
}

TEST(MpiUtils, ErrorsThrow) { EXPECT_THROW(world().send(std::vector{1}, world().size()), std::runtime_error); }

}  // namespace
