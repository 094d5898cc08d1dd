#include "ring.h"

std::vector<int> ringAllGather(int value, MPI_Comm comm) {
  int rank, size;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  int const next = (rank + 1) % size, previous = (rank + size - 1) % size;
  std::vector<int> values(size);
  values[rank] = value;
  for (int step = 1; step < size; ++step) {
    MPI_Sendrecv_replace(&value, 1, MPI_INT, next, 0, previous, 0, comm, MPI_STATUS_IGNORE);
    values[(rank + size - step) % size] = value;
  }
  return values;
}
