#include "kvcache/communicator.h"

#include <climits>

#include "kvcache/error.h"

namespace kvcache {

void checkMpi(int status, const char* what) {
  if (status == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(status, reason, &length);
  fail(what, " failed: ", reason);
}

int mpiCount(size_t bytes) {
  if (bytes > INT_MAX) fail("an MPI message holds less than 2 GiB, not ", bytes, " bytes; send fewer tokens at once");
  return int(bytes);
}

MPI_Status waitFor(MPI_Request& request, const std::function<void()>& meanwhile) {
  MPI_Status status;
  waitUntil([&] {
    if (meanwhile) meanwhile();
    int done = 0;
    checkMpi(MPI_Test(&request, &done, &status), "an MPI operation");
    return done;
  });
  return status;
}

Communicator::Communicator(MPI_Comm comm) {
  checkMpi(MPI_Comm_dup(comm, &comm_), "MPI_Comm_dup");
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
}

Communicator::Communicator(const Communicator& parent, int color, int key) {
  checkMpi(MPI_Comm_split(parent.comm_, color, key, &comm_), "MPI_Comm_split");
}

Communicator::~Communicator() { MPI_Comm_free(&comm_); }

int Communicator::rank() const {
  int rank = 0;
  MPI_Comm_rank(comm_, &rank);
  return rank;
}

int Communicator::size() const {
  int size = 0;
  MPI_Comm_size(comm_, &size);
  return size;
}

Communicator Communicator::split(int color, int key) const { return Communicator(*this, color, key); }

void Communicator::barrier(const std::function<void()>& meanwhile) const {
  MPI_Request request;
  checkMpi(MPI_Ibarrier(comm_, &request), "MPI_Ibarrier");
  waitFor(request, meanwhile);
}

void Communicator::broadcastBytes(void* data, size_t bytes, int root) const {
  MPI_Request request;
  checkMpi(MPI_Ibcast(data, mpiCount(bytes), MPI_BYTE, root, comm_, &request), "MPI_Ibcast");
  waitFor(request);
}

void Communicator::sendBytes(const void* data, size_t bytes, int to, int tag) const {
  MPI_Request request;
  checkMpi(MPI_Isend(data, mpiCount(bytes), MPI_BYTE, to, tag, comm_, &request), "MPI_Isend");
  waitFor(request);
}

void Communicator::receiveBytes(void* data, size_t bytes, int from, int tag) const {
  MPI_Request request;
  checkMpi(MPI_Irecv(data, mpiCount(bytes), MPI_BYTE, from, tag, comm_, &request), "MPI_Irecv");
  waitFor(request);
}

size_t Communicator::probe(int from, int tag) const {
  MPI_Status status;
  waitUntil([&] {
    int arrived = 0;
    checkMpi(MPI_Iprobe(from, tag, comm_, &arrived, &status), "MPI_Iprobe");
    return arrived;
  });
  int bytes = 0;
  MPI_Get_count(&status, MPI_BYTE, &bytes);
  return bytes;
}

}  // namespace kvcache
