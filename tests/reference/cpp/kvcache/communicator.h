// MPI utilities: an owned communicator that moves vectors of plain values and throws on errors.
#pragma once

#include <mpi.h>

#include <functional>
#include <thread>
#include <vector>

namespace kvcache {

void checkMpi(int status, const char* what);

// MPI counts in int; more is an error.
int mpiCount(size_t bytes);

// Ranks often outnumber cores, and the one we wait for may need ours.
template <class Condition>
void waitUntil(Condition done) {
  while (!done()) std::this_thread::yield();
}

MPI_Status waitFor(MPI_Request& request, const std::function<void()>& meanwhile = {});

class Communicator {
 public:
  // Collective. Works on a duplicate, so its messages never meet the caller's.
  explicit Communicator(MPI_Comm comm);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  MPI_Comm handle() const { return comm_; }
  int rank() const;
  int size() const;

  Communicator split(int color, int key) const;
  void barrier(const std::function<void()>& meanwhile = {}) const;

  // The other ranks' vectors take the root's length.
  template <class T>
  void broadcast(std::vector<T>& values, int root) const {
    size_t count = values.size();
    broadcastBytes(&count, sizeof count, root);
    values.resize(count);
    broadcastBytes(values.data(), count * sizeof(T), root);
  }

  template <class T>
  void send(const std::vector<T>& values, int to, int tag = 0) const {
    sendBytes(values.data(), values.size() * sizeof(T), to, tag);
  }

  template <class T>
  std::vector<T> receive(int from, int tag = 0) const {
    std::vector<T> values(probe(from, tag) / sizeof(T));
    receiveBytes(values.data(), values.size() * sizeof(T), from, tag);
    return values;
  }

 private:
  Communicator(const Communicator& parent, int color, int key);

  void broadcastBytes(void* data, size_t bytes, int root) const;
  void sendBytes(const void* data, size_t bytes, int to, int tag) const;
  void receiveBytes(void* data, size_t bytes, int from, int tag) const;
  size_t probe(int from, int tag) const;

  MPI_Comm comm_ = MPI_COMM_NULL;
};

}  // namespace kvcache
