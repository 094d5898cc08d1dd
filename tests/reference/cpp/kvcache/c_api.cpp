#include "kvcache/c_api.h"

#include "kvcache/error.h"
#include "kvcache/transceiver.h"

using namespace kvcache;

struct kv_cache : Cache {
  using Cache::Cache;
};

struct kv_transceiver : Transceiver {
  using Transceiver::Transceiver;
};

namespace {

thread_local std::string lastError;

template <class Action>
int guarded(Action action) {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    lastError = error.what();
    return 1;
  }
}

Geometry from(const kv_geometry* g) { return {g->layers, g->heads, g->head_dim, g->element_bytes, g->block_tokens}; }
Layout from(const kv_layout* l) { return {l->tp, l->pp, l->first_rank}; }
Request from(const kv_request* r) { return {r->id, r->tokens, {r->blocks, r->blocks + r->block_count}}; }

Transceiver& opened(kv_transceiver* transceiver) {
  if (!transceiver) fail("the transceiver is closed");
  return *transceiver;
}

Buffer bufferFor(const Cache& cache, const Request& request, size_t bytes) {
  cache.validate(request);
  const size_t needed = cache.packedBytes(request, cache.share());
  if (bytes != needed)
    fail("rank ", cache.rank(), " holds ", needed, " bytes of request ", request.id, ", not ", bytes);
  return Buffer(bytes);
}

}  // namespace

const char* kv_last_error(void) { return lastError.c_str(); }

int kv_share_of(const kv_geometry* geometry, const kv_layout* layout, int rank, kv_share* share) {
  return guarded([&] {
    const auto [layers, heads] = shareOf(from(geometry), from(layout), rank);
    *share = {layers.begin, layers.end, heads.begin, heads.end};
  });
}

int kv_cache_create(const kv_geometry* geometry, const kv_layout* layout, int rank, int blocks, kv_cache** cache) {
  return guarded([&] { *cache = new kv_cache(from(geometry), from(layout), rank, blocks); });
}

void kv_cache_destroy(kv_cache* cache) { delete cache; }

int kv_cache_write(kv_cache* cache, const kv_request* request, const void* data, size_t bytes) {
  return guarded([&] {
    const Buffer packed = bufferFor(*cache, from(request), bytes);
    copyBytes(packed.data(), data, bytes);
    cache->unpack(from(request), cache->share(), packed.data());
  });
}

int kv_cache_read(kv_cache* cache, const kv_request* request, void* data, size_t bytes) {
  return guarded([&] {
    const Buffer packed = bufferFor(*cache, from(request), bytes);
    cache->pack(from(request), cache->share(), packed.data());
    copyBytes(data, packed.data(), bytes);
  });
}

int kv_transceiver_create(int comm, kv_transceiver** transceiver) {
  return guarded([&] { *transceiver = new kv_transceiver(MPI_Comm_f2c(comm)); });
}

int kv_transceiver_send(kv_transceiver* transceiver, kv_cache* cache, const kv_request* request,
                        const kv_layout* generation) {
  return guarded([&] { opened(transceiver).send(*cache, from(request), from(generation)); });
}

int kv_transceiver_receive(kv_transceiver* transceiver, kv_cache* cache, const kv_request* request,
                           const kv_layout* context) {
  return guarded([&] { opened(transceiver).receive(*cache, from(request), from(context)); });
}

int kv_transceiver_finish(kv_transceiver* transceiver) {
  return guarded([&] { opened(transceiver).finish(); });
}

int kv_transceiver_close(kv_transceiver* transceiver) {
  const std::unique_ptr<kv_transceiver> owned(transceiver);
  return guarded([&] { opened(transceiver).close(); });
}
