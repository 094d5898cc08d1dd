// One rank's paged KV cache.
#pragma once

#include <vector>

#include "kvcache/layout.h"
#include "kvcache/memory.h"
#include "kvcache/pack.h"

namespace kvcache {

// Both sides of a transfer give the same id and tokens, and each its own block table.
struct Request {
  int id, tokens;
  std::vector<int> blocks;
};

class Cache {
 public:
  Cache(const Geometry& geometry, const Layout& layout, int rank, int blocks);

  const Geometry& geometry() const { return geometry_; }
  const Layout& layout() const { return layout_; }
  const Share& share() const { return share_; }
  int rank() const { return rank_; }

  // [blocks, layers, 2, heads, blockTokens, headDim], over this rank's layers and heads.
  const Buffer& pool() const { return pool_; }

  // Throws unless the block table fits both the tokens and this pool.
  void validate(const Request& request) const;

  // Packed bytes are [layers, 2, heads, tokens, headDim] on the device. `part` lies within share().
  size_t packedBytes(const Request& request, const Share& part) const;
  void pack(const Request& request, const Share& part, std::byte* packed);
  void unpack(const Request& request, const Share& part, std::byte* packed);

 private:
  void copy(Direction direction, const Request& request, const Share& part, std::byte* packed);

  Geometry geometry_;
  Layout layout_;
  int rank_, blocks_;
  Share share_;
  Buffer pool_, blockTable_;
};

}  // namespace kvcache
