#include "kvcache/transceiver.h"

#include <cstdlib>
#include <utility>

#include "kvcache/error.h"

namespace kvcache {
namespace {

// The id is the message's tag, and MPI promises no larger one.
constexpr int kLargestId = 32767;

std::unique_ptr<Transport> makeTransport(MPI_Comm comm) {
  const char* value = std::getenv("KVCACHE_TRANSPORT");
  const std::string name = value ? value : "";
  if (name == "mpi") return makeMpiTransport(comm);
  if (name == "ucx") return makeUcxTransport(comm);
  fail("KVCACHE_TRANSPORT is '", name, "'; set it to mpi or ucx");
}

}  // namespace

Transceiver::Transceiver(MPI_Comm comm) : transport_(makeTransport(comm)) {
  MPI_Comm_rank(comm, &rank_);
  MPI_Comm_size(comm, &size_);
}

void Transceiver::send(Cache& cache, const Request& request, const Layout& generation) {
  validate(cache, request, generation);
  for (const Piece& piece : reshard(cache.geometry(), cache.layout(), generation)) {
    if (piece.from != rank_) continue;
    const size_t bytes = cache.packedBytes(request, piece.share);
    std::byte* packed = staging_.take(bytes);
    cache.pack(request, piece.share, packed);
    transport_->send(piece.to, request.id, packed, bytes);
  }
}

void Transceiver::receive(Cache& cache, const Request& request, const Layout& context) {
  validate(cache, request, context);
  for (const Piece& piece : reshard(cache.geometry(), context, cache.layout())) {
    if (piece.to != rank_) continue;
    const size_t bytes = cache.packedBytes(request, piece.share);
    std::byte* packed = staging_.take(bytes);
    transport_->receive(piece.from, request.id, packed, bytes);
    arrivals_.push_back({&cache, request, piece.share, packed});
  }
}

void Transceiver::finish() {
  const std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
  transport_->finish();
  for (const Arrival& arrival : arrivals) arrival.cache->unpack(arrival.request, arrival.part, arrival.packed);
  staging_.releaseAll();
}

void Transceiver::validate(const Cache& cache, const Request& request, const Layout& peers) const {
  cache.validate(request);
  if (request.id < 0 || request.id > kLargestId) fail("a request's id is 0 to ", kLargestId, ", not ", request.id);
  if (cache.rank() != rank_) fail("rank ", rank_, " was given the cache of rank ", cache.rank());
  for (const Layout& layout : {cache.layout(), peers})
    if (layout.endRank() > size_) fail("a layout needs ", layout.endRank(), " ranks, but there are ", size_);
}

}  // namespace kvcache
