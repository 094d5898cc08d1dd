// Moves bytes between the device memory of ranks.
#pragma once

#include <mpi.h>

#include <cstddef>
#include <memory>
#include <string>

namespace kvcache {

class Transport {
 public:
  virtual ~Transport() = default;

  // These start a message, whose memory belongs to the transport until finish() returns.
  virtual void send(int to, int tag, const std::byte* data, size_t bytes) = 0;
  virtual void receive(int from, int tag, std::byte* data, size_t bytes) = 0;

  // Collective. No rank leaves before all have their messages, so none can strand a peer by blocking afterwards.
  virtual void finish() = 0;

  // Collective. The destructor is not, so that a rank which fails alone does not wait in it.
  virtual void close() = 0;

  // What carries the bytes to that rank, for the report.
  virtual std::string route(int to) const = 0;
};

// Collective. Each prints "KV transport: NAME" once it is ready.
std::unique_ptr<Transport> makeMpiTransport(MPI_Comm comm);
std::unique_ptr<Transport> makeUcxTransport(MPI_Comm comm);

// Whether UCX, as it is built and set up here, can read and write GPU memory.
bool ucxReachesGpu();

}  // namespace kvcache
