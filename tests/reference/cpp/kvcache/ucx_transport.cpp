// The UCX back end: tagged UCP messages straight between device buffers. MPI carries only addresses and barriers.
#include <ucp/api/ucp.h>

#include <cstdio>
#include <set>
#include <utility>

#include "kvcache/communicator.h"
#include "kvcache/error.h"
#include "kvcache/memory.h"
#include "kvcache/transport.h"

namespace kvcache {
namespace {

using Context = std::unique_ptr<ucp_context, decltype(&ucp_cleanup)>;
using Worker = std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)>;

void check(ucs_status_t status, const char* what) {
  if (status != UCS_OK) fail(what, " failed: ", ucs_status_string(status));
}

// Null stands for an operation that completed at once.
void* started(ucs_status_ptr_t request, const char* what) {
  if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request), what);
  return request;
}

Context openContext() {
  onGpu();  // first, because UCX sets up its CUDA transports in the current context
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_TAG;
  ucp_context_h handle = nullptr;
  if (const ucs_status_t status = ucp_init(&params, nullptr, &handle); status != UCS_OK)
    fail("ucp_init failed: ", ucs_status_string(status), "; compare UCX_TLS and UCX_NET_DEVICES with `ucx_info -d`");
  return {handle, ucp_cleanup};
}

bool reachesGpu(const Context& context) {
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  check(ucp_context_query(context.get(), &attributes), "ucp_context_query");
  return attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA);
}

Context makeContext() {
  Context context = openContext();
  if (onGpu() && !reachesGpu(context))
    fail("UCX cannot reach GPU memory; use a UCX built with CUDA, and keep cuda_copy and cuda_ipc in UCX_TLS");
  return context;
}

Worker makeWorker(ucp_context_h context) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SINGLE;
  ucp_worker_h worker = nullptr;
  check(ucp_worker_create(context, &params, &worker), "ucp_worker_create");
  return {worker, ucp_worker_destroy};
}

std::vector<char> addressOf(ucp_worker_h worker) {
  ucp_address_t* address = nullptr;
  size_t length = 0;
  check(ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
  const char* bytes = reinterpret_cast<const char*>(address);
  std::vector<char> copy(bytes, bytes + length);
  ucp_worker_release_address(worker, address);
  return copy;
}

// No peer error handling: asking for it rules out shared memory, and mpirun ends the job when a rank dies.
ucp_ep_h connect(ucp_worker_h worker, const std::vector<char>& address) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  ucp_ep_h endpoint = nullptr;
  check(ucp_ep_create(worker, &params, &endpoint), "ucp_ep_create");
  return endpoint;
}

ucp_tag_t tagOf(int sender, int tag) { return ucp_tag_t(sender) << 32 | uint32_t(tag); }

ucp_request_param_t messageParams() {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.memory_type = onGpu() ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  return params;
}

#if UCP_API_VERSION >= UCP_VERSION(1, 14)
// Between hosts the device matters too: tcp/eth0 and tcp/ib0 are different networks.
std::string nameOf(const ucp_transport_entry_t& lane) {
  const std::string transport = lane.transport_name, device = lane.device_name;
  return device == "memory" || device == "cuda" ? transport : transport + "/" + device;
}
#endif

class UcxTransport final : public Transport {
 public:
  explicit UcxTransport(MPI_Comm comm) : comm_(comm), context_(makeContext()), worker_(makeWorker(context_.get())) {
    std::vector<std::vector<char>> addresses(comm_.size());
    addresses[comm_.rank()] = addressOf(worker_.get());
    for (int rank = 0; rank < comm_.size(); ++rank) comm_.broadcast(addresses[rank], rank);
    for (const auto& address : addresses) endpoints_.push_back(connect(worker_.get(), address));
    const ucp_request_param_t params{};
    complete(started(ucp_worker_flush_nbx(worker_.get(), &params), "ucp_worker_flush_nbx"), "connecting over UCX");
    barrier();
    std::printf("KV transport: UCX %s (%s memory)\n", ucp_get_version_string(), onGpu() ? "device" : "host");
    std::fflush(stdout);
  }

  void send(int to, int tag, const std::byte* data, size_t bytes) override {
    const ucp_request_param_t params = messageParams();
    void* request = ucp_tag_send_nbx(endpoints_.at(to), data, bytes, tagOf(comm_.rank(), tag), &params);
    sends_.push_back(started(request, "ucp_tag_send_nbx"));
  }

  void receive(int from, int tag, std::byte* data, size_t bytes) override {
    ucp_request_param_t params = messageParams();
    params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;  // always a request, which knows the length that arrived
    void* request = ucp_tag_recv_nbx(worker_.get(), data, bytes, tagOf(from, tag), ~ucp_tag_t(0), &params);
    receives_.push_back({started(request, "ucp_tag_recv_nbx"), from, bytes});
  }

  void finish() override {
    for (const Receive& receive : std::exchange(receives_, {})) complete(receive);
    for (void* send : std::exchange(sends_, {})) complete(send, "a UCX send");
    barrier();
  }

  // Closing an endpoint can need an answer from its peer, so every worker stays until all endpoints are closed.
  void close() override {
    finish();
    const ucp_request_param_t params{};
    for (ucp_ep_h endpoint : std::exchange(endpoints_, {}))
      complete(started(ucp_ep_close_nbx(endpoint, &params), "ucp_ep_close_nbx"), "closing a UCX endpoint");
    barrier();
  }

  std::string route([[maybe_unused]] int to) const override {
    std::string route = "UCX";
#if UCP_API_VERSION >= UCP_VERSION(1, 14)
    ucp_transport_entry_t lanes[64];
    ucp_ep_attr_t attributes{};
    attributes.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
    attributes.transports = {lanes, std::size(lanes), sizeof lanes[0]};
    check(ucp_ep_query(endpoints_.at(to), &attributes), "ucp_ep_query");
    std::set<std::string> names;
    for (unsigned lane = 0; lane < attributes.transports.num_entries; ++lane) names.insert(nameOf(lanes[lane]));
    for (const std::string& name : names) route += " " + name;
#endif
    return route;
  }

 private:
  struct Receive {
    void* request;
    int from;
    size_t bytes;
  };

  void progress() const {
    while (ucp_worker_progress(worker_.get())) continue;
  }

  // A peer may still need this worker to answer a handshake before it can reach the barrier.
  void barrier() const {
    comm_.barrier([this] { progress(); });
  }

  void await(void* request) const {
    waitUntil([&] {
      progress();
      return ucp_request_check_status(request) != UCS_INPROGRESS;
    });
  }

  void complete(void* request, const char* what) const {
    if (!request) return;
    await(request);
    const ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    check(status, what);
  }

  void complete(const Receive& receive) const {
    await(receive.request);
    ucp_tag_recv_info_t info{};
    const ucs_status_t status = ucp_tag_recv_request_test(receive.request, &info);
    ucp_request_free(receive.request);
    check(status, "a UCX receive");
    if (info.length != receive.bytes) fail("rank ", receive.from, " sent ", info.length, " bytes, not ", receive.bytes);
  }

  Communicator comm_;
  Context context_;
  Worker worker_;
  std::vector<ucp_ep_h> endpoints_;
  std::vector<void*> sends_;
  std::vector<Receive> receives_;
};

}  // namespace

std::unique_ptr<Transport> makeUcxTransport(MPI_Comm comm) { return std::make_unique<UcxTransport>(comm); }

bool ucxReachesGpu() { return reachesGpu(openContext()); }

}  // namespace kvcache
