#include "tests/orchestrator.h"

#include <gtest/gtest.h>

#include "tests/world.h"

namespace {

const Deployment kTwoTP1ToTwoTP2{{{1, 1, 1}, {1, 1, 2}}, {{2, 1, 3}, {2, 1, 5}}};
const Deployment kTwoTP2ToTwoTP1{{{2, 1, 1}, {2, 1, 3}}, {{1, 1, 5}, {1, 1, 6}}};
const Deployment kTwoPP2ToTwoTP1{{{1, 2, 1}, {1, 2, 3}}, {{1, 1, 5}, {1, 1, 6}}};

void expectSuccess(const std::vector<WorkerReport>& reports) {
  ASSERT_EQ(int(reports.size()), kWorkers);
  for (int worker = 1; worker <= kWorkers; ++worker) {
    const WorkerReport& report = reports[worker - 1];
    EXPECT_EQ(report.requests, 6) << "worker " << worker << " should see three requests for each of two peers";
    EXPECT_TRUE(report.error.empty()) << "worker " << worker << ": " << report.error;
  }
}

void deploy(const Deployment& deployment) {
  REQUIRE_RANKS(1 + kWorkers);
  if (world().rank() == 0)
    expectSuccess(orchestrate(world(), transceiver(), deployment));
  else
    work(world(), transceiver());
}

TEST(Orchestrator, 2xTP1_to_2xTP2) { deploy(kTwoTP1ToTwoTP2); }
TEST(Orchestrator, 2xTP2_to_2xTP1) { deploy(kTwoTP2ToTwoTP1); }
TEST(Orchestrator, 2xPP2_to_2xTP1) { deploy(kTwoPP2ToTwoTP1); }

TEST(Spawn, 2xTP2_to_2xTP1) {
  REQUIRE_RANKS(1);
  expectSuccess(spawnAndOrchestrate(kTwoTP2ToTwoTP1));
}

}  // namespace
