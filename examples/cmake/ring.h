#pragma once

#include <mpi.h>

#include <vector>

// Every rank's value, in rank order, passed from neighbour to neighbour.
std::vector<int> ringAllGather(int value, MPI_Comm comm);
