#include "kvcache/layout.h"

#include <algorithm>

#include "kvcache/error.h"

namespace kvcache {
namespace {

void validate(const Geometry& geometry, const Layout& layout) {
  if (std::min({geometry.layers, geometry.heads, geometry.headDim, geometry.blockTokens}) < 1)
    fail("layers, heads, head size and tokens per block must be positive, not ", geometry.layers, ", ", geometry.heads,
         ", ", geometry.headDim, " and ", geometry.blockTokens);
  if (geometry.elementBytes != 1 && geometry.elementBytes != 2 && geometry.elementBytes != 4)
    fail("an element has 1, 2 or 4 bytes, not ", geometry.elementBytes);
  if (layout.tp < 1 || layout.pp < 1 || layout.firstRank < 0)
    fail("TP ", layout.tp, " x PP ", layout.pp, " from rank ", layout.firstRank, " is no layout");
  if (layout.pp > geometry.layers) fail("PP ", layout.pp, " is more stages than the ", geometry.layers, " layers");
}

Range split(int count, int parts, int part) {
  const auto start = [&](int index) { return index * (count / parts) + std::min(index, count % parts); };
  return {start(part), start(part + 1)};
}

Range headsOf(int heads, int tp, int tpRank) {
  if (tp <= heads) return split(heads, tp, tpRank);
  const int head = tpRank * heads / tp;
  return {head, head + 1};
}

Range overlap(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

// Context ranks that hold the same head take turns, so that each receiver gets it once and all of them send.
bool serves(int heads, const Layout& context, int from, int to) {
  const int tpRank = (from - context.firstRank) % context.tp;
  std::vector<int> holders;
  for (int other = 0; other < context.tp; ++other)
    if (headsOf(heads, context.tp, other).begin == headsOf(heads, context.tp, tpRank).begin) holders.push_back(other);
  return holders[to % holders.size()] == tpRank;
}

}  // namespace

Share shareOf(const Geometry& geometry, const Layout& layout, int rank) {
  validate(geometry, layout);
  if (!layout.contains(rank))
    fail("rank ", rank, " is not in the layout of ranks ", layout.firstRank, " to ", layout.endRank() - 1);
  const int index = rank - layout.firstRank;
  return {split(geometry.layers, layout.pp, index / layout.tp), headsOf(geometry.heads, layout.tp, index % layout.tp)};
}

std::vector<Piece> reshard(const Geometry& geometry, const Layout& context, const Layout& generation) {
  validate(geometry, context);
  validate(geometry, generation);
  std::vector<Piece> pieces;
  for (int from = context.firstRank; from < context.endRank(); ++from) {
    const Share held = shareOf(geometry, context, from);
    for (int to = generation.firstRank; to < generation.endRank(); ++to) {
      const Share wanted = shareOf(geometry, generation, to);
      const Share common{overlap(held.layers, wanted.layers), overlap(held.heads, wanted.heads)};
      if (common.layers.size() > 0 && common.heads.size() > 0 && serves(geometry.heads, context, from, to))
        pieces.push_back({from, to, common});
    }
  }
  return pieces;
}

}  // namespace kvcache
