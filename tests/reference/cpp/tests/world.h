// What the tests of one process share.
#pragma once

#include <string>
#include <vector>

#include "kvcache/communicator.h"
#include "kvcache/transceiver.h"

const kvcache::Communicator& world();

// Collective on first use. The tests share it, so that buffers which peers have mapped stay alive.
kvcache::Transceiver& transceiver();

// The same on every rank. No two requests share an id, so bytes left in a reused buffer are never the right ones.
int nextRequestId();

// Collective. The name of each rank's host.
std::vector<std::string> hostNames();

#define REQUIRE_RANKS(count) \
  if (world().size() != (count)) GTEST_SKIP() << "needs " << (count) << " ranks, not " << world().size()
