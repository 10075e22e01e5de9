// The sorter's memory, and its CPU half: a radix sort from the lowest digit up. The ids are cut
// into parts, which threads count and place separately.
#include "ops/engram/distinct.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "cpu/parallel.h"
#include "gpu/sort.h"
#include "seamops/runtime/device.h"

namespace seamops::engram {
namespace {

constexpr int kMostDigitBits = 11;
constexpr int64_t kMostParts = 32;

int64_t parts_for(int64_t ids) { return std::clamp<int64_t>(ids >> 15, 1, kMostParts); }

// Calls `body(part, begin, end)` for each, in parallel.
template <class Body>
void for_each_part(int64_t ids, Body body) {
  const int64_t parts = parts_for(ids);
  cpu::parallel_for(parts, 16 * ids / parts, [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part)
      body(part, ids * part / parts, ids * (part + 1) / parts);
  });
}

struct Keyed {
  int64_t* keys;
  int32_t* positions;
};

// A stable sort by the `bits` from `shift` up. `tallies` has room for each digit of each part.
void sort_by_digit(Keyed from, Keyed to, int64_t ids, int shift, int bits, int32_t* tallies) {
  const int64_t digits = int64_t{1} << bits;
  const auto digit_of = [=](int64_t key) { return key >> shift & (digits - 1); };
  for_each_part(ids, [=](int64_t part, int64_t begin, int64_t end) {
    int32_t* const own = tallies + part * digits;
    std::fill_n(own, digits, 0);
    for (int64_t i = begin; i < end; ++i) ++own[digit_of(from.keys[i])];
  });
  int32_t before = 0;
  for (int64_t digit = 0; digit < digits; ++digit) {
    for (int64_t part = 0; part < parts_for(ids); ++part)
      before += std::exchange(tallies[part * digits + digit], before);
  }
  for_each_part(ids, [=](int64_t part, int64_t begin, int64_t end) {
    int32_t* const next = tallies + part * digits;
    for (int64_t i = begin; i < end; ++i) {
      const int32_t place = next[digit_of(from.keys[i])]++;
      to.keys[place] = from.keys[i];
      to.positions[place] = from.positions[i];
    }
  });
}

// Returns how many distinct keys are below `ids.rows`.
int32_t rank_sorted(const Ids& ids, const int64_t* keys, int32_t* ranks, const View<1>& distinct) {
  const auto is_new = [&](int64_t i) {
    return keys[i] < ids.rows && (i == 0 || keys[i] != keys[i - 1]);
  };
  int32_t found_before[kMostParts + 1] = {};
  for_each_part(ids.count, [&](int64_t part, int64_t begin, int64_t end) {
    int32_t found = 0;
    for (int64_t i = begin; i < end; ++i) found += is_new(i) ? 1 : 0;
    found_before[part + 1] = found;
  });
  std::partial_sum(std::begin(found_before), std::end(found_before), found_before);
  const int32_t total = found_before[kMostParts];
  for_each_part(ids.count, [&](int64_t part, int64_t begin, int64_t end) {
    int32_t found = found_before[part];
    for (int64_t i = begin; i < end; ++i) {
      if (is_new(i)) distinct.set_index(keys[i], found++);
      if (i >= total) distinct.set_index(-1, i);
      ranks[i] = keys[i] < ids.rows ? found - 1 : -1;
    }
  });
  return total;
}

}  // namespace

IdSorter::IdSorter(WorkspaceCutter& workspace, int64_t count, int64_t rows, seamops_device device)
    : bits_(greater(static_cast<int>(std::bit_width<uint64_t>(rows)), 1)),
      wide_keys_(bits_ > 32 || device == SEAMOPS_CPU) {
  for (char*& keys : keys_) keys = workspace.take<char>(count * (wide_keys_ ? 8 : 4));
  for (int32_t*& positions : positions_) positions = workspace.take<int32_t>(count);
  if (device == SEAMOPS_CPU)
    tile_counts_ = workspace.take<int32_t>(parts_for(count) << kMostDigitBits);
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
  Keyed sorted{reinterpret_cast<int64_t*>(keys_[0]), positions_[0]};
  Keyed spare{reinterpret_cast<int64_t*>(keys_[1]), positions_[1]};
  for_each_part(ids.count, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t id = ids[i];
      sorted.keys[i] = ids.is_row(id) ? id : ids.rows;
      sorted.positions[i] = static_cast<int32_t>(i);
    }
  });
  const int digit_bits = ceil_div(bits_, ceil_div(bits_, kMostDigitBits));
  for (int shift = 0; shift < bits_; shift += digit_bits) {
    sort_by_digit(sorted, spare, ids.count, shift, digit_bits, tile_counts_);
    std::swap(sorted, spare);
  }
  *count = rank_sorted(ids, sorted.keys, spare.positions, distinct);
  return {sorted.positions, spare.positions};
}

}  // namespace seamops::engram
