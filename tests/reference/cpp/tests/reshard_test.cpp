// Transfers between pairs of layouts. A suite's prefix is the number of ranks that it needs.
#include <gtest/gtest.h>

#include "tests/checked_cache.h"
#include "tests/world.h"

using namespace kvcache;

namespace {

// Layers split unevenly. The token sizes (128, 20, 6 and 7 bytes) select each of the kernel's word widths.
constexpr Geometry kGeometries[] = {
    // layers, heads, headDim, elementBytes, blockTokens
    {5, 8, 64, 2, 16}, {7, 4, 5, 4, 8}, {4, 2, 3, 2, 32},  // fewer heads than TP 4 has ranks
    {6, 1, 7, 1, 16},                                      // and than TP 2
    {4, 3, 32, 1, 5},                                      // heads split unevenly
};

// All in flight together: partial and whole blocks, in messages short enough to go eagerly and too long to.
constexpr int kTokens[] = {1, 32, 45, 403};

// Several instances of one layout, side by side.
struct Side {
  int tp, pp, instances = 1;

  int ranks() const { return tp * pp * instances; }
  Layout instance(int index, int firstRank) const { return {tp, pp, firstRank + index % instances * tp * pp}; }

  std::string name() const {
    const std::string tensor = tp > 1 || pp == 1 ? "TP" + std::to_string(tp) : "";
    const std::string pipeline = pp > 1 ? "PP" + std::to_string(pp) : "";
    return (instances > 1 ? std::to_string(instances) + "x" : "") + tensor + pipeline;
  }
};

struct Case {
  Side context, generation;
};

void PrintTo(const Case& c, std::ostream* out) { *out << c.context.name() << "_to_" << c.generation.name(); }

// Context ranks come first, and requests go round the instances on each side.
void transferAndCheck(const Case& c, const Geometry& geometry) {
  const int rank = world().rank();
  const bool sending = rank < c.context.ranks();
  std::vector<Request> requests;
  std::vector<Layout> peers;
  Layout mine{};
  for (int index = 0; index < int(std::size(kTokens)); ++index) {
    const Layout context = c.context.instance(index, 0), generation = c.generation.instance(index, c.context.ranks());
    const int id = nextRequestId();
    if (!context.contains(rank) && !generation.contains(rank)) continue;
    requests.push_back({id, kTokens[index], {}});
    mine = sending ? context : generation;
    peers.push_back(sending ? generation : context);
  }

  CheckedCache checked(geometry, mine, rank, requests);
  if (sending) {
    checked.fill();
    for (size_t i = 0; i < peers.size(); ++i) transceiver().send(checked.cache(), checked.requests()[i], peers[i]);
  } else {
    // In the opposite order, so that only its id can match a message with its request.
    for (size_t i = peers.size(); i-- > 0;) transceiver().receive(checked.cache(), checked.requests()[i], peers[i]);
  }
  transceiver().finish();
  const std::string error = checked.firstError();
  EXPECT_TRUE(error.empty()) << error << ", with " << geometry.layers << " layers and " << geometry.heads << " heads";
}

class Reshard : public testing::TestWithParam<Case> {
 protected:
  void run() {
    REQUIRE_RANKS(GetParam().context.ranks() + GetParam().generation.ranks());
    for (const Geometry& geometry : kGeometries) transferAndCheck(GetParam(), geometry);
  }
};

using Transfer = Reshard;
using Symmetric = Reshard;
using Asymmetric = Reshard;

TEST_P(Transfer, MovesCache) { run(); }
TEST_P(Symmetric, MovesCache) { run(); }
TEST_P(Asymmetric, MovesCache) { run(); }

constexpr Side TP1{1, 1}, TP2{2, 1}, TP3{3, 1}, TP4{4, 1}, TP5{5, 1}, PP2{1, 2}, PP4{1, 4};
constexpr Side TP2PP2{2, 2}, TP2PP3{2, 3}, FourTP1{1, 1, 4};

#define CASES(prefix, suite, ...)                                                              \
  INSTANTIATE_TEST_SUITE_P(prefix, suite, testing::ValuesIn<std::vector<Case>>({__VA_ARGS__}), \
                           testing::PrintToStringParamName())

CASES(Ranks2, Transfer, {TP1, TP1});
CASES(Ranks8, Transfer, {TP4, TP4}, {TP4, PP4}, {PP4, TP4}, {TP4, TP2PP2}, {TP2PP2, TP4}, {TP2PP3, TP2}, {TP3, TP5},
      {TP5, TP3});

CASES(Ranks2, Symmetric, {TP1, TP1});
CASES(Ranks4, Symmetric, {TP2, TP2}, {PP2, PP2});
CASES(Ranks8, Symmetric, {TP2PP2, TP2PP2});

CASES(Ranks4, Asymmetric, {PP2, TP2}, {TP2, PP2});
CASES(Ranks6, Asymmetric, {TP2PP2, PP2}, {PP2, TP2PP2});
CASES(Ranks8, Asymmetric, {FourTP1, TP4}, {TP4, FourTP1});

}  // namespace
