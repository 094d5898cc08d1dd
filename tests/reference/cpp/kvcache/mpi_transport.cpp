// The MPI back end. It passes device buffers to an MPI that takes them, and stages them in host memory for any other.
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "kvcache/communicator.h"
#include "kvcache/error.h"
#include "kvcache/memory.h"
#include "kvcache/transport.h"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

namespace kvcache {
namespace {

bool isSet(const char* variable, std::string_view value) {
  const char* actual = std::getenv(variable);
  return actual && actual == value;
}

// Open MPI was told to use UCX, or to use it wherever UCX reaches GPU memory.
bool mpiPrefersUcx() {
  if (isSet("OMPI_MCA_pml", "ucx")) return true;
  return isSet("OMPI_MCA_pml_ucx_tls", "cuda_copy") && isSet("OMPI_MCA_pml_ucx_devices", "any");
}

bool mpiTakesDeviceBuffers() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT
  if (MPIX_Query_cuda_support()) return true;
#endif
  // An Open MPI that knows nothing of CUDA still hands a contiguous buffer to UCX untouched.
  return mpiPrefersUcx() && ucxReachesGpu();
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(MPI_Comm comm) : staged_(onGpu() && !mpiTakesDeviceBuffers()), comm_(comm) {
    std::printf("KV transport: %s\n", route(0).c_str());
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
    checkMpi(MPI_Irecv(receive.landing, receive.bytes, MPI_BYTE, from, tag, comm_.handle(), &receive.request),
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

  std::string route(int) const override {
    if (!onGpu()) return "MPI";
    return staged_ ? "MPI through pinned host memory" : "MPI with device buffers";
  }

 private:
  struct Receive {
    MPI_Request request;
    int bytes;
    std::byte* landing;  // where MPI writes
    std::byte* device;
  };

  void complete(Receive& receive) const {
    const MPI_Status status = waitFor(receive.request);
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    if (bytes != receive.bytes) fail("rank ", status.MPI_SOURCE, " sent ", bytes, " bytes, not ", receive.bytes);
    if (staged_) copyBytes(receive.device, receive.landing, bytes);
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
