// Which rank holds which part of a cache, and who sends what to whom when the layout changes.
#pragma once

#include <cstddef>
#include <vector>

namespace kvcache {

// The whole model's cache, before sharding.
struct Geometry {
  int layers, heads, headDim, elementBytes, blockTokens;

  size_t tokenBytes() const { return size_t(headDim) * elementBytes; }  // of one head's K or V
  int blocksFor(int tokens) const { return (tokens - 1) / blockTokens + 1; }
};

// One model instance. Rank firstRank + stage * tp + t is tensor-parallel rank t of that pipeline stage.
struct Layout {
  int tp, pp, firstRank;

  int endRank() const { return firstRank + tp * pp; }
  bool contains(int rank) const { return firstRank <= rank && rank < endRank(); }
};

struct Range {
  int begin, end;

  int size() const { return end - begin; }
};

// Some heads of some layers, numbered as in the whole model.
struct Share {
  Range layers, heads;
};

// One message of a transfer.
struct Piece {
  int from, to;
  Share share;
};

// Uneven splits favour the first ranks. With more tensor-parallel ranks than heads, neighbours hold the same head.
Share shareOf(const Geometry& geometry, const Layout& layout, int rank);

// The pieces that give every generation rank its share exactly once; at most one for each pair of ranks.
std::vector<Piece> reshard(const Geometry& geometry, const Layout& context, const Layout& generation);

}  // namespace kvcache
