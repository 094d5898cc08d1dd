// Moves requests' caches from context ranks to generation ranks, resharding them on the way.
#pragma once

#include "kvcache/cache.h"
#include "kvcache/transport.h"

namespace kvcache {

class Transceiver {
 public:
  // Collective. KVCACHE_TRANSPORT picks the back end, "mpi" or "ucx".
  explicit Transceiver(MPI_Comm comm);

  // These start a transfer; any number may be in flight. A receiving cache must outlive finish().
  void send(Cache& cache, const Request& request, const Layout& generation);
  void receive(Cache& cache, const Request& request, const Layout& context);

  // Both are collective.
  void finish();
  void close() { transport_->close(); }

  Transport& transport() { return *transport_; }

 private:
  struct Arrival {
    Cache* cache;
    Request request;
    Share part;
    std::byte* packed;
  };

  void validate(const Cache& cache, const Request& request, const Layout& peers) const;

  int rank_ = 0, size_ = 0;
  BufferPool staging_{Place::Device};  // before the transport, which must let go of these buffers first
  std::unique_ptr<Transport> transport_;
  std::vector<Arrival> arrivals_;
};

}  // namespace kvcache
