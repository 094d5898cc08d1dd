// Records how fast one large request moves from rank 0 to rank 1. It checks the data, never the speed.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>

#include "tests/checked_cache.h"
#include "tests/world.h"

using namespace kvcache;

namespace {

constexpr Geometry kGeometry{16, 8, 128, 2, 64};  // 64 KiB a token
constexpr Layout kContext{1, 1, 0}, kGeneration{1, 1, 1};
constexpr int kWarmUps = 2, kRounds = 5;

// The median time from a barrier to a barrier, which takes in the slower rank.
void recordRate(const char* name, size_t bytes, const std::function<void()>& action) {
  std::vector<double> seconds;
  for (int round = 0; round < kWarmUps + kRounds; ++round) {
    world().barrier();
    const double start = MPI_Wtime();
    action();
    world().barrier();
    if (round >= kWarmUps) seconds.push_back(MPI_Wtime() - start);
  }
  std::sort(seconds.begin(), seconds.end());
  char rate[32];
  std::snprintf(rate, sizeof rate, "%.2f", bytes / seconds[kRounds / 2] / 1e9);
  if (world().rank() == 0) testing::Test::RecordProperty(name, rate);
}

TEST(Bandwidth, OneLargeRequest) {
  REQUIRE_RANKS(2);
  // Not the shared transceiver: the endpoints must close before this test frees a buffer that a peer has mapped.
  Transceiver own(MPI_COMM_WORLD);
  Transport& transport = own.transport();
  const bool sending = world().rank() == 0;
  const int tokens = onGpu() ? 16384 : 512;
  CheckedCache checked(kGeometry, sending ? kContext : kGeneration, world().rank(), {{nextRequestId(), tokens, {}}});
  Cache& cache = checked.cache();
  const Request& request = checked.requests()[0];
  const size_t bytes = cache.packedBytes(request, cache.share());

  // `copied` starts wrong on both ranks: as poison on rank 1, and in the pool's order on rank 0.
  const Buffer packed(bytes), copied(bytes);
  if (sending) checked.fill();
  cache.pack(request, cache.share(), packed.data());
  copyBytes(copied.data(), cache.pool().data(), bytes);

  recordRate("plain_copy_GBps", bytes, [&] {
    if (sending) copyBytes(copied.data(), packed.data(), bytes);
  });

  // Sending the plain copy's result checks that as well.
  recordRate("packed_transfer_GBps", bytes, [&] {
    sending ? transport.send(1, request.id, copied.data(), bytes)
            : transport.receive(0, request.id, copied.data(), bytes);
    transport.finish();
  });
  cache.unpack(request, cache.share(), copied.data());
  EXPECT_EQ(checked.firstError(), "") << "after the transfer of packed bytes";

  if (!sending) checked.poison();
  recordRate("pack_transfer_unpack_GBps", bytes, [&] {
    sending ? own.send(cache, request, kGeneration) : own.receive(cache, request, kContext);
    own.finish();
  });
  EXPECT_EQ(checked.firstError(), "") << "after the transfer with packing and unpacking";

  const std::vector<std::string> hosts = hostNames();
  if (sending) {
    RecordProperty("MiB", int(bytes >> 20));
    RecordProperty("context_host", hosts[0]);
    RecordProperty("generation_host", hosts[1]);
    RecordProperty("route", transport.route(1));
  }
  own.close();
}

}  // namespace
