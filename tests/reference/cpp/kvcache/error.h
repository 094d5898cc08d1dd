// Errors whose message is put together only when they happen.
#pragma once

#include <sstream>
#include <stdexcept>

namespace kvcache {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace kvcache
