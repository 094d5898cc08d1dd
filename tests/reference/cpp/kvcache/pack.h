// Copies between a pool, [blocks, planes, heads, blockTokens, tokenBytes], and packed bytes,
// [planes, heads, tokens, tokenBytes]. A plane is one layer's K or V.
#pragma once

#include <cstddef>

namespace kvcache {

enum class Direction { Pack, Unpack };

// Every pointer is memory on the session's device, and `pool` and `packed` are the starts of allocations.
struct PagedCopy {
  Direction direction;
  std::byte* pool;
  std::byte* packed;
  const int* blockTable;
  int poolPlanes, poolHeads;
  int firstPlane, planes;
  int firstHead, heads;
  int tokens, blockTokens;
  size_t tokenBytes;
};

void run(const PagedCopy& copy);

}  // namespace kvcache
