/* The library's C interface, which tests/reference/python/kvcache.py binds.
 * A function that returns int gives 0 on success; otherwise kv_last_error() says what went wrong. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The whole model's cache, before sharding. */
typedef struct {
  int layers, heads, head_dim, element_bytes, block_tokens;
} kv_geometry;

/* One model instance. Rank first_rank + stage * tp + t is tensor-parallel rank t of that pipeline stage. */
typedef struct {
  int tp, pp, first_rank;
} kv_layout;

/* The half-open ranges of layers and heads that one rank holds. */
typedef struct {
  int layer_begin, layer_end, head_begin, head_end;
} kv_share;

/* Both sides of a transfer give the same id (0 to 32767) and tokens, and each its own block table. */
typedef struct {
  int id, tokens, block_count;
  const int* blocks;
} kv_request;

typedef struct kv_cache kv_cache;
typedef struct kv_transceiver kv_transceiver;

const char* kv_last_error(void);

int kv_share_of(const kv_geometry* geometry, const kv_layout* layout, int rank, kv_share* share);

/* In device memory if GPUMATRIX_DEVICE is "gpu", in host memory if it is "cpu". */
int kv_cache_create(const kv_geometry* geometry, const kv_layout* layout, int rank, int blocks, kv_cache** cache);
void kv_cache_destroy(kv_cache* cache);

/* data is host memory: the rank's share as [layers, 2, heads, tokens, head_dim]. */
int kv_cache_write(kv_cache* cache, const kv_request* request, const void* data, size_t bytes);
int kv_cache_read(kv_cache* cache, const kv_request* request, void* data, size_t bytes);

/* Collective. comm is the Fortran handle of an MPI communicator; KVCACHE_TRANSPORT picks "mpi" or "ucx". */
int kv_transceiver_create(int comm, kv_transceiver** transceiver);

/* Start a transfer. A receiving cache must outlive kv_transceiver_finish. */
int kv_transceiver_send(kv_transceiver* transceiver, kv_cache* cache, const kv_request* request,
                        const kv_layout* generation);
int kv_transceiver_receive(kv_transceiver* transceiver, kv_cache* cache, const kv_request* request,
                           const kv_layout* context);

/* Collective. Completes every transfer that was started. */
int kv_transceiver_finish(kv_transceiver* transceiver);

/* Collective. Disconnects and frees the transceiver. */
int kv_transceiver_close(kv_transceiver* transceiver);

#ifdef __cplusplus
}
#endif
