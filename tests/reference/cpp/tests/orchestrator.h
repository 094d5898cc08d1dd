// Rank 0 routes requests among six workers, which know nothing but the orders it sends them.
#pragma once

#include <string>
#include <vector>

#include "kvcache/communicator.h"
#include "kvcache/transceiver.h"

constexpr int kWorkers = 6;

struct Deployment {
  std::vector<kvcache::Layout> contexts, generations;
};

struct WorkerReport {
  int requests;       // how many it took part in
  std::string error;  // empty if its whole cache was right
};

// One round of requests from every context instance to every generation instance. The reports are by worker.
std::vector<WorkerReport> orchestrate(const kvcache::Communicator& comm, kvcache::Transceiver& transceiver,
                                      const Deployment& deployment);

// The other ranks' side of one round.
void work(const kvcache::Communicator& comm, kvcache::Transceiver& transceiver);

// Starts the workers as copies of this program, which must then call runSpawnedWorker, and runs one round.
std::vector<WorkerReport> spawnAndOrchestrate(const Deployment& deployment);
int runSpawnedWorker(MPI_Comm parent);
