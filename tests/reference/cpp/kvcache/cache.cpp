#include "kvcache/cache.h"

#include "kvcache/error.h"

namespace kvcache {
namespace {

size_t bytesOf(const Geometry& geometry, const Share& share, size_t tokens) {
  return tokens * share.layers.size() * 2 * share.heads.size() * geometry.tokenBytes();
}

int positive(int blocks) {
  if (blocks < 1) fail("a cache needs at least one block, not ", blocks);
  return blocks;
}

}  // namespace

Cache::Cache(const Geometry& geometry, const Layout& layout, int rank, int blocks)
    : geometry_(geometry),
      layout_(layout),
      rank_(rank),
      blocks_(positive(blocks)),
      share_(shareOf(geometry, layout, rank)),
      pool_(bytesOf(geometry, share_, size_t(blocks) * geometry.blockTokens)),
      blockTable_(blocks * sizeof(int)) {}

void Cache::validate(const Request& request) const {
  if (request.tokens < 1) fail("request ", request.id, " needs at least one token, not ", request.tokens);
  const size_t needed = geometry_.blocksFor(request.tokens);
  if (request.blocks.size() != needed)
    fail("request ", request.id, " needs ", needed, " blocks for ", request.tokens, " tokens, but its table has ",
         request.blocks.size());
  std::vector<bool> used(blocks_);
  for (int block : request.blocks) {
    if (block < 0 || block >= blocks_) fail("request ", request.id, " names block ", block, " of a pool of ", blocks_);
    if (used[block]) fail("request ", request.id, " names block ", block, " twice");
    used[block] = true;
  }
}

size_t Cache::packedBytes(const Request& request, const Share& part) const {
  return bytesOf(geometry_, part, request.tokens);
}

void Cache::pack(const Request& request, const Share& part, std::byte* packed) {
  copy(Direction::Pack, request, part, packed);
}

void Cache::unpack(const Request& request, const Share& part, std::byte* packed) {
  copy(Direction::Unpack, request, part, packed);
}

void Cache::copy(Direction direction, const Request& request, const Share& part, std::byte* packed) {
  validate(request);
  copyBytes(blockTable_.data(), request.blocks.data(), request.blocks.size() * sizeof(int));
  PagedCopy copy{};
  copy.direction = direction;
  copy.pool = pool_.data();
  copy.packed = packed;
  copy.blockTable = reinterpret_cast<const int*>(blockTable_.data());
  copy.poolPlanes = 2 * share_.layers.size();
  copy.poolHeads = share_.heads.size();
  copy.firstPlane = 2 * (part.layers.begin - share_.layers.begin);
  copy.planes = 2 * part.layers.size();
  copy.firstHead = part.heads.begin - share_.heads.begin;
  copy.heads = part.heads.size();
  copy.tokens = request.tokens;
  copy.blockTokens = geometry_.blockTokens;
  copy.tokenBytes = geometry_.tokenBytes();
  run(copy);
}

}  // namespace kvcache
