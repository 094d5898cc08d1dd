#include "ring.h"

#include <gtest/gtest.h>

TEST(Ring, AgreesWithAllgather) {
  int rank, size;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  int const value = rank * rank + 1;
  std::vector<int> expected(size);
  MPI_Allgather(&value, 1, MPI_INT, expected.data(), 1, MPI_INT, MPI_COMM_WORLD);
  EXPECT_EQ(ringAllGather(value, MPI_COMM_WORLD), expected);
}

TEST(Ring, OfOneRankKeepsItsValue) { EXPECT_EQ(ringAllGather(7, MPI_COMM_SELF), std::vector<int>{7}); }

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  testing::InitGoogleTest(&argc, argv);
  int const status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
