#include "tests/checked_cache.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <sstream>
#include <utility>

#include "kvcache/error.h"

using namespace kvcache;

namespace {

constexpr int kSpareBlocks = 3;

uint32_t mix(uint32_t seed, uint32_t value) {
  const uint32_t product = (seed + value + 1) * 0x9E3779B1u;
  return product ^ product >> 15;
}

// Deals the items out like cards to learn how many each owner gets; owners then take theirs in order.
std::vector<int> dealt(int items, int owners, int owner) {
  std::vector<int> ownerOf(items), mine;
  for (int item = 0; item < items; ++item) ownerOf[item] = item % owners;
  std::sort(ownerOf.begin(), ownerOf.end());
  for (int item = 0; item < items; ++item)
    if (ownerOf[item] == owner) mine.push_back(item);
  return mine;
}

std::vector<int> headsOf(int heads, int tp, int tpRank) {
  if (tp <= heads) return dealt(heads, tp, tpRank);
  int head = 0;
  while ((head + 1) * tp <= tpRank * heads) ++head;
  return {head};
}

int poolBlocks(const Geometry& geometry, const std::vector<Request>& requests) {
  int blocks = kSpareBlocks;
  for (const Request& request : requests) blocks += geometry.blocksFor(request.tokens);
  return blocks;
}

void scatter(const Geometry& geometry, std::vector<Request>& requests, int seed) {
  std::vector<int> blocks(poolBlocks(geometry, requests));
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937(seed));
  auto next = blocks.begin();
  for (Request& request : requests) {
    request.blocks.assign(next, next + geometry.blocksFor(request.tokens));
    next += request.blocks.size();
  }
}

template <class Element>
void writeToken(uint8_t* token, uint32_t seed, int headDim) {
  for (int position = 0; position < headDim; ++position) {
    const Element value = Element(mix(seed, position));
    std::memcpy(token + position * sizeof value, &value, sizeof value);
  }
}

}  // namespace

CheckedCache::CheckedCache(const Geometry& geometry, const Layout& layout, int rank, std::vector<Request> requests)
    : geometry_(geometry),
      layers_(dealt(geometry.layers, layout.pp, (rank - layout.firstRank) / layout.tp)),
      heads_(headsOf(geometry.heads, layout.tp, (rank - layout.firstRank) % layout.tp)),
      requests_(std::move(requests)),
      poison_(0xA0 + rank),  // unlike the sender's, so that copying the unused end of a block shows
      cache_(geometry, layout, rank, poolBlocks(geometry, requests_)) {
  const size_t blockBytes = layers_.size() * 2 * heads_.size() * geometry.blockTokens * geometry.tokenBytes();
  const size_t bytes = poolBlocks(geometry, requests_) * blockBytes;
  if (cache_.pool().size() != bytes) fail("the pool has ", cache_.pool().size(), " bytes, not ", bytes);
  scatter(geometry, requests_, rank);
  expected_.assign(bytes, poison_);
  copyBytes(cache_.pool().data(), expected_.data(), bytes);
  for (const Request& request : requests_) writeExpected(request);
}

void CheckedCache::poison() {
  const std::vector<uint8_t> poison(expected_.size(), poison_);
  copyBytes(cache_.pool().data(), poison.data(), poison.size());
}

void CheckedCache::fill() { copyBytes(cache_.pool().data(), expected_.data(), expected_.size()); }

void CheckedCache::writeExpected(const Request& request) {
  const auto write = geometry_.elementBytes == 1   ? writeToken<uint8_t>
                     : geometry_.elementBytes == 2 ? writeToken<uint16_t>
                                                   : writeToken<uint32_t>;
  const size_t blockBytes = expected_.size() / poolBlocks(geometry_, requests_);
  for (int token = 0; token < request.tokens; ++token) {
    uint8_t* at = &expected_[request.blocks[token / geometry_.blockTokens] * blockBytes] +
                  token % geometry_.blockTokens * geometry_.tokenBytes();
    for (int layer : layers_)
      for (int kv : {0, 1})
        for (int head : heads_) {
          write(at, mix(mix(mix(mix(mix(0, request.id), layer), kv), head), token), geometry_.headDim);
          at += geometry_.blockTokens * geometry_.tokenBytes();
        }
  }
}

std::string CheckedCache::firstError() const {
  std::vector<uint8_t> actual(expected_.size());
  copyBytes(actual.data(), cache_.pool().data(), actual.size());
  if (actual == expected_) return "";
  const size_t offset = std::mismatch(actual.begin(), actual.end(), expected_.begin()).first - actual.begin();
  std::ostringstream message;
  message << describe(offset) << " has byte 0x" << std::hex << +actual[offset] << ", not 0x" << +expected_[offset];
  if (actual[offset] == poison_) message << " (never written)";
  return message.str();
}

std::string CheckedCache::describe(size_t offset) const {
  size_t index = offset / geometry_.elementBytes;
  const auto take = [&](size_t extent) { return int(std::exchange(index, index / extent) % extent); };
  const int position = take(geometry_.headDim), slot = take(geometry_.blockTokens);
  const int head = heads_[take(heads_.size())], kv = take(2), layer = layers_[take(layers_.size())];
  std::ostringstream where;
  where << "KV"[kv] << " of layer " << layer << ", head " << head << ", position " << position << " in ";
  for (const Request& request : requests_) {
    const auto found = std::find(request.blocks.begin(), request.blocks.end(), int(index));
    const int token = (found - request.blocks.begin()) * geometry_.blockTokens + slot;
    if (token >= request.tokens) continue;
    where << "token " << token << " of request " << request.id;
    return where.str();
  }
  where << "unused slot " << slot << " of block " << index;
  return where.str();
}
