#include "tests/orchestrator.h"

#include <filesystem>

#include "tests/checked_cache.h"
#include "tests/world.h"

using namespace kvcache;

namespace {

constexpr Geometry kGeometry{5, 4, 64, 2, 16};
constexpr int kTokens[] = {3, 64, 333};

struct Order {
  int id, tokens;
  Layout context, generation;
};

std::vector<Order> route(const Deployment& deployment) {
  std::vector<Order> orders;
  for (int tokens : kTokens)
    for (const Layout& context : deployment.contexts)
      for (const Layout& generation : deployment.generations)
        orders.push_back({nextRequestId(), tokens, context, generation});
  return orders;
}

std::vector<Order> ordersFor(int worker, const std::vector<Order>& orders) {
  std::vector<Order> its;
  for (const Order& order : orders)
    if (order.context.contains(worker) || order.generation.contains(worker)) its.push_back(order);
  return its;
}

// Joins a parent and its children in one communicator, the parent first, and parts them again afterwards.
template <class Action>
void together(MPI_Comm& family, bool child, Action action) {
  MPI_Comm merged;
  checkMpi(MPI_Intercomm_merge(family, child, &merged), "MPI_Intercomm_merge");
  {
    const Communicator comm(merged);
    Transceiver transceiver(merged);
    action(comm, transceiver);
    transceiver.close();
  }
  MPI_Comm_free(&merged);
  MPI_Comm_disconnect(&family);
}

}  // namespace

std::vector<WorkerReport> orchestrate(const Communicator& comm, Transceiver& transceiver,
                                      const Deployment& deployment) {
  const std::vector<Order> orders = route(deployment);
  for (int worker = 1; worker <= kWorkers; ++worker) comm.send(ordersFor(worker, orders), worker);
  transceiver.finish();
  std::vector<WorkerReport> reports;
  for (int worker = 1; worker <= kWorkers; ++worker) {
    const int requests = comm.receive<int>(worker).at(0);
    const std::vector<char> error = comm.receive<char>(worker);
    reports.push_back({requests, {error.begin(), error.end()}});
  }
  return reports;
}

void work(const Communicator& comm, Transceiver& transceiver) {
  const std::vector<Order> orders = comm.receive<Order>(0);
  const bool sending = orders.at(0).context.contains(comm.rank());
  std::vector<Request> requests;
  for (const Order& order : orders) requests.push_back({order.id, order.tokens, {}});
  CheckedCache checked(kGeometry, sending ? orders[0].context : orders[0].generation, comm.rank(), requests);
  if (sending) checked.fill();
  for (size_t i = 0; i < orders.size(); ++i) {
    if (sending)
      transceiver.send(checked.cache(), checked.requests()[i], orders[i].generation);
    else
      transceiver.receive(checked.cache(), checked.requests()[i], orders[i].context);
  }
  transceiver.finish();
  const std::string error = checked.firstError();
  comm.send(std::vector{int(orders.size())}, 0);
  comm.send(std::vector<char>(error.begin(), error.end()), 0);
}

std::vector<WorkerReport> spawnAndOrchestrate(const Deployment& deployment) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  MPI_Comm children;
  checkMpi(MPI_Comm_spawn(program.c_str(), MPI_ARGV_NULL, kWorkers, MPI_INFO_NULL, 0, MPI_COMM_SELF, &children,
                          MPI_ERRCODES_IGNORE),
           "MPI_Comm_spawn");
  std::vector<WorkerReport> reports;
  together(children, false, [&](const Communicator& comm, Transceiver& transceiver) {
    reports = orchestrate(comm, transceiver, deployment);
  });
  return reports;
}

int runSpawnedWorker(MPI_Comm parent) {
  together(parent, true, work);
  return 0;
}
