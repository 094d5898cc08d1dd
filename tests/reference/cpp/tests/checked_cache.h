// A cache together with what every byte of its pool should be. That image is worked out here from the documented
// formats alone, without the library's sharding or packing, so that a mistake in those cannot cancel out.
#pragma once

#include <cstdint>
#include <string>

#include "kvcache/cache.h"

class CheckedCache {
 public:
  // Each request gets a scattered block table, and some blocks belong to none. The whole pool starts as poison.
  CheckedCache(const kvcache::Geometry& geometry, const kvcache::Layout& layout, int rank,
               std::vector<kvcache::Request> requests);

  kvcache::Cache& cache() { return cache_; }
  const std::vector<kvcache::Request>& requests() const { return requests_; }

  void poison();

  // Gives every request its values, as a context rank's prefill would.
  void fill();

  // Empty if every request has its values and all else is still poison; otherwise the first wrong element.
  std::string firstError() const;

 private:
  void writeExpected(const kvcache::Request& request);
  std::string describe(size_t offset) const;

  kvcache::Geometry geometry_;
  std::vector<int> layers_, heads_;
  std::vector<kvcache::Request> requests_;
  uint8_t poison_;
  kvcache::Cache cache_;
  std::vector<uint8_t> expected_;
};
