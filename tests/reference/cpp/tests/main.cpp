#include <gtest/gtest.h>

#include <optional>

#include "tests/orchestrator.h"
#include "tests/world.h"

namespace {

std::optional<kvcache::Communicator> sharedWorld;
std::optional<kvcache::Transceiver> sharedTransceiver;

int runTests(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  sharedWorld.emplace(MPI_COMM_WORLD);
  const int status = RUN_ALL_TESTS();
  if (sharedTransceiver) sharedTransceiver->close();
  sharedTransceiver.reset();
  sharedWorld.reset();
  return status;
}

}  // namespace

const kvcache::Communicator& world() { return *sharedWorld; }

kvcache::Transceiver& transceiver() {
  if (!sharedTransceiver) sharedTransceiver.emplace(MPI_COMM_WORLD);
  return *sharedTransceiver;
}

int nextRequestId() {
  static int id = 0;
  return id = (id + 1) % 32768;
}

std::vector<std::string> hostNames() {
  char own[MPI_MAX_PROCESSOR_NAME];
  int length = 0;
  kvcache::checkMpi(MPI_Get_processor_name(own, &length), "MPI_Get_processor_name");
  std::vector<std::string> names;
  for (int rank = 0; rank < world().size(); ++rank) {
    std::vector<char> name(own, own + length);
    world().broadcast(name, rank);
    names.emplace_back(name.begin(), name.end());
  }
  return names;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm parent;
  MPI_Comm_get_parent(&parent);
  const int status = parent == MPI_COMM_NULL ? runTests(argc, argv) : runSpawnedWorker(parent);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  // A lone process that failed may have lost workers it spawned, and Open MPI crashes when it disconnects from those.
  if (status == 0 || ranks > 1) MPI_Finalize();
  return status;
}
