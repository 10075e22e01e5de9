// The libFuzzer target. The sanitizers judge memory and arithmetic; this judges the contract.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "call.h"

namespace {

// A combine's work is the product of two tensors' sizes, and must not look like a hang.
constexpr int64_t kLargestTensor = 1 << 16;

void expect(bool holds, const char* otherwise) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "%s; last error: %s\n", otherwise, seamops_last_error()));
  std::abort();
}

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

// Flipping bytes seldom makes a number long without garbling what follows it. So half of the
// mutations replace a short number with one near a power of two, where sizes overflow.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  const size_t past_name = size > 0 ? sizeof(int16_t) + data[0] : 0;
  const size_t reach = size_t{4} << random() % 7;  // the sizes come first, and matter most
  const size_t at = past_name + sizeof(int16_t) * (random() % reach);
  if (random() % 2 == 0 || at + sizeof(int16_t) > size || size + sizeof(int64_t) > most)
    return LLVMFuzzerMutate(data, size, most);

  const int16_t escape = INT16_MIN;
  uint64_t number = uint64_t{1} << random() % 64;
  number += random() % 3 - 1;
  if (random() % 8 == 0) number = -number;
  std::memmove(data + at + sizeof number, data + at, size - at);
  std::memcpy(data + at, &escape, sizeof escape);
  std::memcpy(data + at + sizeof escape, &number, sizeof number);
  return size + sizeof number;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  seamops::encoded::Call call({data, size}, kLargestTensor);
  if (!call.is_known()) return -1;
  const auto before = call.blocks();
  const seamops_status status = call.run();
  expect(status != SEAMOPS_INTERNAL_ERROR, "bad input gave an internal error");
  for (const auto& [index, block] : call.blocks()) {
    if (block.bytes == before.at(index).bytes) continue;
    expect(status == SEAMOPS_OK, "a call that failed wrote");
    expect(block.is_written, "a call wrote into an input");
  }
  return 0;
}
