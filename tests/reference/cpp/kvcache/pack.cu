#include <cstdint>
#include <cstring>

#include "kvcache/memory.h"
#include "kvcache/pack.h"

namespace kvcache {
namespace {

constexpr int kThreads = 256;

// One head's tokens in one block, which are contiguous on both sides.
struct Span {
  std::byte* to;
  const std::byte* from;
  size_t bytes;
};

__host__ __device__ Span locate(const PagedCopy& copy, int block, int head, int plane) {
  const int firstToken = block * copy.blockTokens;
  const int tokens = copy.tokens - firstToken < copy.blockTokens ? copy.tokens - firstToken : copy.blockTokens;
  const size_t poolPlane = size_t(copy.blockTable[block]) * copy.poolPlanes + copy.firstPlane + plane;
  const size_t poolToken = (poolPlane * copy.poolHeads + copy.firstHead + head) * copy.blockTokens;
  const size_t packedToken = (size_t(plane) * copy.heads + head) * copy.tokens + firstToken;
  std::byte* paged = copy.pool + poolToken * copy.tokenBytes;
  std::byte* packed = copy.packed + packedToken * copy.tokenBytes;
  const size_t bytes = tokens * copy.tokenBytes;
  return copy.direction == Direction::Pack ? Span{packed, paged, bytes} : Span{paged, packed, bytes};
}

// The grid has a thread block for each span, so no thread divides to find its place.
template <class Word>
__global__ void __launch_bounds__(kThreads) copySpans(const PagedCopy copy) {
  const Span span = locate(copy, blockIdx.x, blockIdx.y, blockIdx.z);
  Word* to = reinterpret_cast<Word*>(span.to);
  const Word* from = reinterpret_cast<const Word*>(span.from);
  for (size_t word = threadIdx.x; word < span.bytes / sizeof(Word); word += kThreads) to[word] = from[word];
}

void runOnGpu(const PagedCopy& copy, int blocks) {
  // Spans start at multiples of tokenBytes, so the widest word that divides it is always aligned.
  const auto kernel = copy.tokenBytes % 16 == 0  ? copySpans<uint4>
                      : copy.tokenBytes % 4 == 0 ? copySpans<uint32_t>
                      : copy.tokenBytes % 2 == 0 ? copySpans<uint16_t>
                                                 : copySpans<uint8_t>;
  kernel<<<dim3(blocks, copy.heads, copy.planes), kThreads>>>(copy);
  finishKernel();
}

void runOnCpu(const PagedCopy& copy, int blocks) {
  for (int plane = 0; plane < copy.planes; ++plane)
    for (int head = 0; head < copy.heads; ++head)
      for (int block = 0; block < blocks; ++block) {
        const Span span = locate(copy, block, head, plane);
        std::memcpy(span.to, span.from, span.bytes);
      }
}

}  // namespace

void run(const PagedCopy& copy) {
  const int blocks = (copy.tokens - 1) / copy.blockTokens + 1;
  onGpu() ? runOnGpu(copy, blocks) : runOnCpu(copy, blocks);
}

}  // namespace kvcache
