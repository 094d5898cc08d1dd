// Memory on the session's device: the GPU's if GPUMATRIX_DEVICE is "gpu", the host's if it is "cpu".
// Every operation has completed when it returns, because MPI and UCX know nothing of our CUDA stream.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace kvcache {

// The first call picks this rank's GPU and makes its context current. A GPU that does not work is an error.
bool onGpu();

// Waits for the kernel that was just launched and throws if it failed.
void finishKernel();

// Between any two of device and host memory.
void copyBytes(void* to, const void* from, size_t bytes);

enum class Place { Device, Host };

class Buffer {
 public:
  explicit Buffer(size_t bytes, Place place = Place::Device);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return size_; }

 private:
  std::unique_ptr<std::byte, void (*)(void*)> data_;
  size_t size_;
};

// Staging buffers that live as long as the pool: peers map them through CUDA IPC, which is slow the first time.
class BufferPool {
 public:
  explicit BufferPool(Place place) : place_(place) {}

  std::byte* take(size_t bytes);
  void releaseAll();

 private:
  struct Slot {
    Buffer buffer;
    bool taken;
  };
  Place place_;
  std::vector<Slot> slots_;
};

}  // namespace kvcache
