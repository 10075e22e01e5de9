#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace seamops::cpu {
namespace {

// Several microseconds of work, which is what waking a thread costs.
constexpr int64_t kLeastBytesPerThread = int64_t{64} << 10;

void default_parallel_for(int64_t count, [[maybe_unused]] int64_t grain, seamops_range_task task,
                          void* context) {
#ifdef _OPENMP
  const int64_t ranges = std::clamp<int64_t>(count / grain, 1, omp_get_max_threads());
#pragma omp parallel for schedule(static)
  for (int64_t i = 0; i < ranges; ++i) task(count * i / ranges, count * (i + 1) / ranges, context);
#else
  task(0, count, context);
#endif
}

std::atomic<seamops_parallel_for> current_parallel_for{default_parallel_for};

}  // namespace

void run_in_parallel(int64_t count, int64_t bytes_each, seamops_range_task task, void* context) {
  const int64_t grain =
      std::max<int64_t>(kLeastBytesPerThread / std::max<int64_t>(bytes_each, 1), 1);
  if (count > grain) {
    current_parallel_for.load()(count, grain, task, context);
  } else if (count > 0) {
    task(0, count, context);
  }
}

}  // namespace seamops::cpu

void seamops_set_parallel_for(seamops_parallel_for parallel_for) {
  using namespace seamops::cpu;
  current_parallel_for = parallel_for != nullptr ? parallel_for : default_parallel_for;
}
