// The MPI back end. GPU memory is staged through pinned host memory, because not every MPI is CUDA-aware.
#include <cstdio>
#include <utility>

#include "kvcache/communicator.h"
#include "kvcache/error.h"
#include "kvcache/memory.h"
#include "kvcache/transport.h"

namespace kvcache {
namespace {

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(MPI_Comm comm) : staged_(onGpu()), comm_(comm) {
    std::printf("KV transport: MPI (%s memory)\n", staged_ ? "device" : "host");
    std::fflush(stdout);
  }

  void send(int to, int tag, const std::byte* data, size_t bytes) override {
    const int count = mpiCount(bytes);
    if (staged_) {
      std::byte* host = staging_.take(bytes);
      copyBytes(host, data, bytes);
      data = host;
    }
    MPI_Request request;
    checkMpi(MPI_Isend(data, count, MPI_BYTE, to, tag, comm_.handle(), &request), "MPI_Isend");
    sends_.push_back(request);
  }

  void receive(int from, int tag, std::byte* data, size_t bytes) override {
    Receive receive{MPI_REQUEST_NULL, mpiCount(bytes), staged_ ? staging_.take(bytes) : data, data};
    checkMpi(MPI_Irecv(receive.host, receive.bytes, MPI_BYTE, from, tag, comm_.handle(), &receive.request),
             "MPI_Irecv");
    receives_.push_back(receive);
  }

  void finish() override {
    for (Receive& receive : std::exchange(receives_, {})) complete(receive);
    for (MPI_Request& send : std::exchange(sends_, {})) waitFor(send);
    staging_.releaseAll();
    comm_.barrier();
  }

  void close() override { finish(); }

  std::string route(int) const override { return staged_ ? "MPI through pinned host memory" : "MPI"; }

 private:
  struct Receive {
    MPI_Request request;
    int bytes;
    std::byte* host;
    std::byte* device;
  };

  void complete(Receive& receive) const {
    const MPI_Status status = waitFor(receive.request);
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    if (bytes != receive.bytes) fail("rank ", status.MPI_SOURCE, " sent ", bytes, " bytes, not ", receive.bytes);
    if (staged_) copyBytes(receive.device, receive.host, bytes);
  }

  bool staged_;
  Communicator comm_;
  BufferPool staging_{Place::Host};
  std::vector<MPI_Request> sends_;
  std::vector<Receive> receives_;
};

}  // namespace

std::unique_ptr<Transport> makeMpiTransport(MPI_Comm comm) { return std::make_unique<MpiTransport>(comm); }

}  // namespace kvcache
