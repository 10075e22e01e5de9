// Summing runs on a CPU. A thread takes a range of chunks, twice. First it sums the terms that go
// on from the chunk before; then it finishes each run that starts in its chunks.
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/engram/grad.h"

namespace seamops::engram {
namespace {

using namespace cpu;

constexpr int64_t kChunk = PartialSums::kCpuChunk;

class Runs {
 public:
  Runs(const GradPlan& plan, const SortedIds& sorted, const PartialSums& partial)
      : plan_(plan), sorted_(sorted), partial_(partial) {}

  void sum_carried_terms(int64_t chunk) const {
    if (goes_on(chunk * kChunk))
      sum(chunk * kChunk, 0, plan_.width, partial_.sums[0] + chunk * partial_.pitch);
  }

  void finish_runs(int64_t chunk) const {
    for (int64_t i = chunk * kChunk; i < lesser((chunk + 1) * kChunk, plan_.ids.count); ++i) {
      if (sorted_.ranks[i] >= 0 && !goes_on(i)) finish_run(i);
    }
  }

 private:
  bool goes_on(int64_t i) const {
    return i > 0 && i < plan_.ids.count && sorted_.ranks[i] >= 0 &&
           sorted_.ranks[i] == sorted_.ranks[i - 1];
  }

  // From term i to the end of its run or its chunk.
  void sum(int64_t i, int64_t first, int64_t count, float* sums) const {
    constexpr int64_t kAhead = 8;
    std::memset(sums, 0, count * sizeof(float));
    do {
      if (i + kAhead < plan_.ids.count)
        prefetch(plan_.grad[sorted_.positions[i + kAhead]].at(first),
                 count * plan_.grad.element_stride());
      add_row(row_of(plan_.grad[sorted_.positions[i]], first), count, 1, sums);
      ++i;
    } while (i % kChunk != 0 && goes_on(i));
  }

  void finish_run(int64_t i) const {
    constexpr int64_t kTile = 2048;
    alignas(64) float sums[kTile];
    const int32_t rank = sorted_.ranks[i];
    for (int64_t first = 0; first < plan_.width; first += kTile) {
      const int64_t count = lesser(plan_.width - first, kTile);
      sum(i, first, count, sums);
      for (int64_t chunk = i / kChunk + 1;
           chunk * kChunk < plan_.ids.count && sorted_.ranks[chunk * kChunk] == rank; ++chunk) {
        const float* const carried = partial_.sums[0] + chunk * partial_.pitch + first;
        for (int64_t column = 0; column < count; ++column) sums[column] += carried[column];
      }
      if (plan_.scale != 1) scale_values(sums, count, plan_.scale);
      store_row(sums, count, row_of(plan_.grad_rows, rank, first));
    }
  }

  const GradPlan& plan_;
  const SortedIds& sorted_;
  const PartialSums& partial_;
};

}  // namespace

template <>
void sum_runs_on_cpu<kIsa>(const GradPlan& plan, const SortedIds& sorted,
                           const PartialSums& partial) {
  if (plan.width == 0) return;
  const Runs runs(plan, sorted, partial);
  const int64_t chunks = ceil_div(plan.ids.count, kChunk);
  parallel_for_interleaved(chunks, kChunk * plan.width,
                           [&](int64_t chunk) { runs.sum_carried_terms(chunk); });
  parallel_for_interleaved(chunks, kChunk * plan.width * 6,
                           [&](int64_t chunk) { runs.finish_runs(chunk); });
}

}  // namespace seamops::engram
