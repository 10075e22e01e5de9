// The sorter's memory, and its CPU half: a radix sort from the lowest digit up.
#include "ops/engram/distinct.h"

#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "gpu/sort.h"
#include "seamops/runtime/device.h"

namespace seamops::engram {

IdSorter::IdSorter(WorkspaceCutter& workspace, int64_t count, int64_t rows, seamops_device device)
    : bits_(greater(static_cast<int>(std::bit_width<uint64_t>(rows)), 1)),
      wide_keys_(bits_ > 32 || device == SEAMOPS_CPU) {
  for (char*& keys : keys_) keys = workspace.take<char>(count * (wide_keys_ ? 8 : 4));
  for (int32_t*& positions : positions_) positions = workspace.take<int32_t>(count);
  if constexpr (runtime::kHasGpu) {
    if (device == SEAMOPS_CPU || count == 0) return;
    const auto measure =
        wide_keys_ ? gpu::sort_scratch_bytes<uint64_t> : gpu::sort_scratch_bytes<uint32_t>;
    scratch_bytes_ = measure(device, static_cast<int32_t>(count), bits_);
    scratch_ = workspace.take<char>(static_cast<int64_t>(scratch_bytes_));
    tile_counts_ = workspace.take<int32_t>(kMostTiles);
  }
}

SortedIds IdSorter::sort_on_cpu(const Ids& ids, const View<1>& distinct, int64_t* count) const {
  constexpr int kMostDigitBits = 11;
  auto* keys = reinterpret_cast<int64_t*>(keys_[0]);
  auto* spare_keys = reinterpret_cast<int64_t*>(keys_[1]);
  int32_t* positions = positions_[0];
  int32_t* spare = positions_[1];
  for (int32_t i = 0; i < ids.count; ++i) {
    keys[i] = ids.is_row(ids[i]) ? ids[i] : ids.rows;
    positions[i] = i;
  }

  const int digit_bits = ceil_div(bits_, ceil_div(bits_, kMostDigitBits));
  for (int shift = 0; shift < bits_; shift += digit_bits) {
    const auto digit = [&](int32_t i) { return keys[i] >> shift & ((1 << digit_bits) - 1); };
    std::array<int32_t, 1 << kMostDigitBits> next{};
    for (int32_t i = 0; i < ids.count; ++i) ++next[digit(i)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (int32_t i = 0; i < ids.count; ++i) {
      const int32_t place = next[digit(i)]++;
      spare_keys[place] = keys[i];
      spare[place] = positions[i];
    }
    std::swap(keys, spare_keys);
    std::swap(positions, spare);
  }

  int32_t found = 0;
  for (int32_t i = 0; i < ids.count; ++i) {
    if (keys[i] < ids.rows && (i == 0 || keys[i] != keys[i - 1]))
      distinct.set_index(keys[i], found++);
    spare[i] = keys[i] < ids.rows ? found - 1 : -1;
  }
  for (int32_t i = found; i < ids.count; ++i) distinct.set_index(-1, i);
  *count = found;
  return {positions, spare};
}

}  // namespace seamops::engram
