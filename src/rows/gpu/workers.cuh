// Gives each worker its rows, and runs the formula on them. A *worker* takes one row or, where
// columns are summed, several rows of one group (shape.h).
#pragma once

#include <optional>

#include "gpu/fault.cuh"
#include "rows/gpu/threads.cuh"

namespace seamops::rows {

// Reads the row's group, and records a fault if it is past the bound.
template <class Row>
SEAMOPS_DEVICE void start_indexed_row(Row& row, const RowShape& shape, int64_t number,
                                      const FaultSink& faults) {
  const int64_t index = number < shape.rows ? shape.group_of.index_at(number) : -1;
  if (const Fault fault = shape.fault_of(number, index); fault && row.is_first_of_row())
    gpu::record(faults, fault);
  row.move_to(number, shape.group_for(index));
}

// Finds a worker's rows where an index tensor gives the groups: it looks at every `parts`-th row,
// and keeps those of its own group. The worker has a whole warp, which looks at 32 rows at a time.
class Scan {
 public:
  SEAMOPS_DEVICE Scan(const RowShape& shape, int64_t worker) {
    const int64_t summing = shape.summing_workers();
    const auto [part, group] = shape.groups.divide(worker);
    next_ = worker < summing                 ? part
            : worker - summing < shape.parts ? worker - summing
                                             : shape.rows;
    group_ = worker < summing ? group : -1;
  }

  // Past the last row once there is none.
  SEAMOPS_DEVICE int64_t next(const RowShape& shape) {
    for (; found_ == 0; next_ += kWarp * shape.parts) {
      if (next_ >= shape.rows) return shape.rows;
      const int64_t tried = next_ + gpu::lane() * shape.parts;
      found_ = vendor::ballot(tried < shape.rows &&
                              shape.group_for(shape.group_of.index_at(tried)) == group_);
    }
    return next_ + (gpu::take_first(found_) - kWarp) * shape.parts;
  }

 private:
  uint32_t found_ = 0;
  int64_t next_;
  int64_t group_;
};

template <class Row, class Plan>
SEAMOPS_DEVICE void run_worker(const Plan& plan, const Layout& layout, const FaultSink& faults) {
  const RowShape& shape = plan.shape;
  Row row(shape, layout);
  const int64_t group = row.own_group();
  const auto run = [&](int64_t number) {
    if (Plan::kReadsGroups && shape.group_of) {
      start_indexed_row(row, shape, number, faults);
    } else {
      row.move_to(number, group);
    }
    plan(row);
  };
  if constexpr (Row::kIsForSmallBatches) gpu::warm_up(plan);
  gpu::await_predecessor();
  if constexpr (Plan::kColumnSums == 0) {
    run(row.worker());
  } else {
    row.start_column_sums();
    const bool scans = Plan::kReadsGroups && shape.has_group_bound;
    Scan scan(shape, row.worker());
    // Without a scan, a worker takes every `workers`-th row. Workers that may share a warp all take
    // the same number of turns, since every lane must reach each reduction.
#pragma unroll 1
    for (int64_t done = 0; scans || done < shape.rows; done += layout.workers) {
      const int64_t own = row.worker() < layout.workers ? done + row.worker() : shape.rows;
      const int64_t number = scans ? scan.next(shape) : own;
      if ((scans || !Row::kTakesIdleTurns) && number >= shape.rows) break;
      run(number);
    }
    row.finish_column_sums();
  }
}

// Static, since HIP exports every other kernel from the library.
template <class Plan, class Row, int kThreads, int kBlocks>
static __global__ SEAMOPS_LAUNCH_BOUNDS(kThreads, kBlocks) void row_kernel(
    const SEAMOPS_GRID_CONSTANT Plan plan, const SEAMOPS_GRID_CONSTANT Layout layout,
    FaultSink faults) {
  run_worker<Row>(plan, layout, faults);
}

// The bound on a block's threads is what limits a thread's registers.
constexpr int most_threads(int registers) { return 65536 / registers / 128 * 128; }

// None if the rows are too wide for kSlots, or too many.
template <int kSlots, int kThreads, class Plan>
std::optional<Layout> held_layout(const Plan& plan, void* workspace, int multiprocessors) {
  // Past this, a streamed row's sum has another order.
  constexpr int kMostVectors = Plan::kSumsAlongRows ? kMostPartials * kWarp : INT32_MAX;
  constexpr int kWidest = lesser(kThreads * kSlots, kMostVectors) * kVector;
  const RowShape& shape = plan.shape;
  if (shape.is_reduced && shape.width > kWidest) return {};
  const Layout layout(shape, kSlots, kThreads / kWarp, workspace, multiprocessors);
  if (!layout.is_narrow()) return {};
  return layout;
}

// Has a worker that sums columns copy its next 16-bit row to shared memory, if that has the room.
template <int kSlots, class Plan>
void plan_staging(const Plan& plan, Layout& layout, const runtime::DeviceProperties& device) {
  if (Plan::kStagedLoads == 0 || plan.shape.parts == 0) return;
  const size_t bytes =
      kPartialsBytes + size_t{2} * Plan::kStagedLoads * kSlots * kVector * 2 * layout.grid.threads;
  layout.is_staged = gpu::running_architecture(device) >= 80 && bytes <= device.max_shared_bytes;
  if (layout.is_staged) layout.grid.shared_bytes = bytes;
}

}  // namespace seamops::rows
