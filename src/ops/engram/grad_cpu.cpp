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
      : plan_(plan),
        sorted_(sorted),
        partial_(partial),
        ahead_(rows_ahead(plan.width * size_of(plan.grad.dtype))) {}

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

  SEAMOPS_INLINE Row term(int64_t i) const {
    const int64_t later = lesser(i + ahead_, plan_.ids.count - 1);
    return row_of(plan_.grad[sorted_.positions[i]])
        .before(plan_.grad[sorted_.positions[later]].data);
  }

  // From term i to the end of its run or its chunk.
  void sum(int64_t i, int64_t first, int64_t count, float* sums) const {
    load_row(term(i).from(first), count, sums);
    for (++i; i % kChunk != 0 && goes_on(i); ++i) add_row(term(i).from(first), count, 1, sums);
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
      const char* const later = plan_.grad_rows.at(lesser(rank + ahead_, plan_.ids.count - 1));
      store_row(sums, count, plan_.scale, row_of(plan_.grad_rows, rank).before(later).from(first));
    }
  }

  const GradPlan& plan_;
  const SortedIds& sorted_;
  const PartialSums& partial_;
  int64_t ahead_;
};

}  // namespace

template <>
void sum_runs_on_cpu<kIsa>(const GradPlan& plan, const SortedIds& sorted,
                           const PartialSums& partial) {
  if (plan.width == 0 || plan.ids.count == 0) return;
  const Runs runs(plan, sorted, partial);
  const int64_t chunks = ceil_div(plan.ids.count, kChunk);
  parallel_for_interleaved(chunks, kChunk * plan.width,
                           [&](int64_t chunk) { runs.sum_carried_terms(chunk); });
  parallel_for_interleaved(chunks, kChunk * plan.width * 6,
                           [&](int64_t chunk) { runs.finish_runs(chunk); });
}

}  // namespace seamops::engram
