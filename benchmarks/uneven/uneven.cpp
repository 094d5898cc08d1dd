// The tests sleep, as a rank does while its GPU works.
#include <gtest/gtest.h>
#include <mpi.h>

#include <chrono>
#include <thread>

struct Uneven : testing::TestWithParam<double> {};

TEST_P(Uneven, Takes) {
    std::this_thread::sleep_for(std::chrono::duration<double>(GetParam()));
    MPI_Barrier(MPI_COMM_WORLD);
}

INSTANTIATE_TEST_SUITE_P(Seconds, Uneven,
                         testing::Values(12, 1, 0.5, 2, 11, 3, 0.25, 1.5, 10, 2.5, 0.75, 4, 9, 1, 0.5, 3,
                                         8, 2, 1.25, 5, 7, 0.5, 3.5, 1, 6, 4.5, 0.25, 2, 6.5, 5.5, 1.5, 3.5));

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    testing::InitGoogleTest(&argc, argv);
    const int status = RUN_ALL_TESTS();
    MPI_Finalize();
    return status;
}
