#include "kvcache/memory.h"

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <string>

#include "kvcache/error.h"

namespace kvcache {
namespace {

// CUDA packs smaller allocations together, and IPC would export their neighbours with them.
constexpr size_t kStagingGranule = 2 << 20;

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) fail(what, " failed: ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
}

void selectGpu() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "GPUMATRIX_DEVICE is gpu, but cudaGetDeviceCount");
  if (count == 0) fail("GPUMATRIX_DEVICE is gpu, but no GPU is visible; check CUDA_VISIBLE_DEVICES");
  const char* localRank = std::getenv("OMPI_COMM_WORLD_LOCAL_RANK");
  if (!localRank) localRank = std::getenv("MPI_LOCALRANKID");  // MPICH's
  check(cudaSetDevice((localRank ? std::atoi(localRank) : 0) % count), "cudaSetDevice");
  check(cudaFree(nullptr), "creating the CUDA context");
}

bool openDevice() {
  const char* value = std::getenv("GPUMATRIX_DEVICE");
  const std::string device = value ? value : "";
  if (device != "gpu" && device != "cpu") fail("GPUMATRIX_DEVICE is '", device, "'; set it to gpu or cpu");
  if (device == "gpu") selectGpu();
  return device == "gpu";
}

std::unique_ptr<std::byte, void (*)(void*)> allocate(size_t bytes, Place place) {
  void* data = nullptr;
  if (!onGpu()) {
    data = std::malloc(bytes);
    if (!data) fail("out of host memory for ", bytes, " bytes");
    return {static_cast<std::byte*>(data), [](void* memory) { std::free(memory); }};
  }
  if (place == Place::Host) {
    check(cudaMallocHost(&data, bytes), "cudaMallocHost");
    return {static_cast<std::byte*>(data), [](void* memory) { cudaFreeHost(memory); }};
  }
  check(cudaMalloc(&data, bytes), "cudaMalloc");
  return {static_cast<std::byte*>(data), [](void* memory) { cudaFree(memory); }};
}

}  // namespace

bool onGpu() {
  static const bool gpu = openDevice();
  return gpu;
}

void finishKernel() {
  check(cudaGetLastError(), "launching a kernel");
  check(cudaStreamSynchronize(nullptr), "running a kernel");
}

void copyBytes(void* to, const void* from, size_t bytes) {
  if (!onGpu()) {
    std::memcpy(to, from, bytes);
    return;
  }
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "cudaMemcpy");
  check(cudaStreamSynchronize(nullptr), "cudaMemcpy");  // a copy to the device may still be under way
}

Buffer::Buffer(size_t bytes, Place place) : data_(allocate(bytes, place)), size_(bytes) {}

std::byte* BufferPool::take(size_t bytes) {
  Slot* best = nullptr;
  for (Slot& slot : slots_)
    if (!slot.taken && slot.buffer.size() >= bytes && (!best || slot.buffer.size() < best->buffer.size())) best = &slot;
  if (!best) {
    const size_t rounded = (bytes + kStagingGranule - 1) / kStagingGranule * kStagingGranule;
    best = &slots_.emplace_back(Slot{Buffer(rounded, place_), false});
  }
  best->taken = true;
  return best->buffer.data();
}

void BufferPool::releaseAll() {
  for (Slot& slot : slots_) slot.taken = false;
}

}  // namespace kvcache
