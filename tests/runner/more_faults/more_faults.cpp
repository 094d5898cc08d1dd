// Further ways in which an ordinary MPI gtest binary goes wrong.
#include <gtest/gtest.h>
#include <mpi.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace {

// Works before MPI_Init too.
int rank() {
    const char* text = std::getenv("OMPI_COMM_WORLD_RANK");
    return text ? std::atoi(text) : 0;
}

bool fault(const std::string& name) {
    const char* chosen = std::getenv("FAULT");
    return chosen && name == chosen && rank() == 1;
}

void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

[[maybe_unused]] const bool beforeMain = fault("before-main") && std::raise(SIGSEGV);

testing::AssertionResult isNotOne(const char*, int value) {
    return value == 1 ? testing::AssertionFailure() << "in words of its own" : testing::AssertionSuccess();
}

struct Fixture : testing::Test {
    static void SetUpTestSuite() { ASSERT_FALSE(fault("suite-set-up")); }
    void SetUp() override { ASSERT_FALSE(fault("set-up")); }
    void TearDown() override { EXPECT_FALSE(fault("teardown")); }
};

struct Global : testing::Environment {
    void TearDown() override { EXPECT_FALSE(fault("global-teardown")); }
};

struct Sizes : testing::TestWithParam<int> {};

}  // namespace

TEST(Clean, Passes) { SUCCEED() << "with a message"; }

TEST_F(Fixture, Passes) { EXPECT_GE(rank(), 0); }

TEST_P(Sizes, Fit) { EXPECT_FALSE(rank() == 2 && GetParam() == 64); }
INSTANTIATE_TEST_SUITE_P(Odd, Sizes, testing::Values(8, 64));

TEST(Throws, OnRankOne) {
    if (rank() == 1) throw std::runtime_error("CUDA error: no kernel image is available");
}

TEST(Aborts, OnRankOne) {
    if (rank() == 1) MPI_Abort(MPI_COMM_WORLD, std::atoi(std::getenv("CODE")));
    barrier();
}

TEST(Signal, OnRankOne) {
    const int number = std::atoi(std::getenv("SIGNAL"));
    if (rank() == 1) kill(std::getenv("WHOLE_GROUP") ? 0 : getpid(), number);
    barrier();
}

TEST(Exits, OnRankOne) {
    if (rank() == 1) std::exit(139);
    barrier();
}

TEST(Stubborn, IgnoresSigterm) {
    std::signal(SIGTERM, SIG_IGN);
    for (;;) pause();
}

TEST(OwnWords, Fail) {
    ASSERT_PRED_FORMAT1(isNotOne, rank());
    barrier();
}

TEST(OwnWords, Next) {
    int unused;
    MPI_Recv(&unused, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

TEST(Misleading, Skips) {
    if (rank() == 1) GTEST_SKIP() << "Expected: 8 GPUs";
    sleep(12);
}

TEST(Misleading, Prints) {
    std::puts("[  FAILED  ] Misleading.Prints\nMPI_ABORT was invoked on rank 1 in a dream\nexited on signal 11");
    EXPECT_EQ(MPI_Barrier(MPI_COMM_WORLD), MPI_SUCCESS);
}

TEST(Misleading, DISABLED_Never) { FAIL(); }

TEST(Flaky, FailsTheFirstTime) {
    static int calls = 0;
    EXPECT_FALSE(rank() == 1 && calls++ == 0);
}

TEST(ExpectedDeathTest, Dies) { EXPECT_DEATH(std::abort(), ""); }

int main(int argc, char** argv) {
    if (fault("leaves-before-init")) return 0;
    MPI_Init(&argc, &argv);
    testing::InitGoogleTest(&argc, argv);
    testing::AddGlobalTestEnvironment(new Global);
    const int status = RUN_ALL_TESTS();
    if (fault("no-finalize")) return 0;
    MPI_Finalize();
    return fault("bad-status") ? 3 : std::getenv("ALWAYS_ZERO") ? 0 : status;
}
