// Runs a formula on a GPU: picks how a row is kept, and gives each worker its rows.
#pragma once

#include "gpu/fault.cuh"
#include "rows/gpu/column_sums.h"
#include "rows/gpu/held_row.cuh"
#include "rows/gpu/streamed_row.cuh"
#include "rows/gpu/usual.cuh"
#include "rows/planner.h"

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

// Finds a worker's rows where an index gives their groups: those of its group among every
// `parts`-th. The worker has a whole warp, which looks at 32 rows at a time.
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

// Static, since HIP exports every other kernel from the library.
template <class Plan, class Row, int kThreads, int kBlocks>
static __global__ SEAMOPS_LAUNCH_BOUNDS(kThreads, kBlocks) void row_kernel(
    const SEAMOPS_GRID_CONSTANT Plan plan, const SEAMOPS_GRID_CONSTANT Layout layout,
    FaultSink faults) {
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
    // Otherwise a worker takes every `workers`-th row, and all take as many turns, for reductions.
#pragma unroll 1
    for (int64_t done = 0; scans || done < shape.rows; done += layout.workers) {
      const int64_t own = row.worker() < layout.workers ? done + row.worker() : shape.rows;
      const int64_t number = scans ? scan.next(shape) : own;
      if (scans && number >= shape.rows) break;
      run(number);
    }
    row.finish_column_sums();
  }
}

// Returns false if the rows are too wide for kSlots, or too many.
template <int kSlots, int kRegisters, class Plan>
bool try_launch_held(const Plan& plan, void* workspace, const runtime::Stream& stream,
                     FaultSink faults) {
  // The bound on a block's threads is what limits the registers.
  constexpr int kThreads = 65536 / kRegisters / 128 * 128;
  // Past this, a streamed row's sum has another order.
  constexpr int kMostVectors = Plan::kSumsAlongRows ? kMostPartials * kWarp : INT32_MAX;
  constexpr int kWidest = lesser(kThreads * kSlots, kMostVectors) * kVector;
  const RowShape& shape = plan.shape;
  if (shape.is_reduced && shape.width > kWidest) return false;
  const int multiprocessors = runtime::properties(stream.device()).multiprocessors;
  Layout layout(shape, kSlots, kThreads / kWarp, workspace, multiprocessors);
  if (layout.grid.layers > 1 || layout.workers * layout.spans.value() >= Divisor::kLimit / 2)
    return false;
  if (Plan::kPrefetches) layout.plan_prefetch(shape, multiprocessors);
  if (Plan::kStagedLoads > 0 && shape.parts > 0) {
    const runtime::DeviceProperties& device = runtime::properties(stream.device());
    const size_t bytes = kPartialsBytes + size_t{2} * Plan::kStagedLoads * kSlots * kVector * 2 *
                                              layout.grid.threads;
    layout.is_staged = gpu::running_architecture(device) >= 80 && bytes <= device.max_shared_bytes;
    if (layout.is_staged) layout.grid.shared_bytes = bytes;
  }
  const auto launch = [&]<class T>(T) {
    gpu::launch(
        row_kernel<Plan, HeldRow<T, kSlots, Plan::kColumnSums, Plan::kStagedLoads>, kThreads, 1>,
        layout.grid, stream, plan, layout, faults);
  };
  shape.vector_type == DType::bfloat16 ? launch(BFloat16{}) : launch(Float16{});
  return true;
}

template <class Plan>
bool try_launch_held(const Plan& plan, void* workspace, const runtime::Stream& stream,
                     FaultSink faults) {
  const runtime::DeviceProperties& device = runtime::properties(stream.device());
  const RowShape& shape = plan.shape;
  if (shape.vector_type == DType::none) return false;
  if constexpr (requires { plan.out.quantizer; }) {
    if (!gpu::is_native(plan.out.quantizer.dtype, device)) return false;
  }
  if constexpr (Plan::kHasSmallKernel) {
    constexpr int64_t kElementsToFill = int64_t{1024} * kVector;  // one multiprocessor
    if (shape.rows * shape.width <= kElementsToFill * device.multiprocessors) {
      const bool is_usual = shape.vector_type == DType::bfloat16
                                ? try_launch_usual<BFloat16>(plan, stream)
                                : try_launch_usual<Float16>(plan, stream);
      if (is_usual || try_launch_held<1, 64>(plan, workspace, stream, faults)) return true;
    }
  }
  if (try_launch_held<Plan::kSlots, Plan::kRegisters>(plan, workspace, stream, faults)) return true;
  if constexpr (Plan::kHasWideKernel)
    return try_launch_held<2 * Plan::kSlots, Plan::kRegisters>(plan, workspace, stream, faults);
  return false;
}

template <class Plan>
void launch_streamed(const Plan& plan, void* workspace, const runtime::Stream& stream,
                     FaultSink faults) {
  if constexpr (requires { plan.general(); }) {
    launch_streamed(plan.general(), workspace, stream, faults);
  } else {
    constexpr int kWarps = StreamedRow::kMostWarps;
    const RowShape& shape = plan.shape;
    // A reduction wants a thread for each vector. Otherwise longer spans spread the setup.
    const int slots = shape.is_reduced || shape.width <= kWarp * kVector ? 1 : 4;
    const Layout layout(shape, slots, kWarps, workspace,
                        runtime::properties(stream.device()).multiprocessors);
    gpu::launch(row_kernel < Plan, StreamedRow, kWarps * kWarp, Plan::kColumnSums == 0 ? 3 : 2 >,
                layout.grid, stream, plan, layout, faults);
  }
}

template <class Plan>
void launch_rows(const Plan& plan, void* workspace, const runtime::Stream& stream,
                 FaultSink faults) {
  bool is_launched = false;
  if constexpr (Plan::kSlots > 0) is_launched = try_launch_held(plan, workspace, stream, faults);
  if (!is_launched) launch_streamed(plan, workspace, stream, faults);
  if (plan.shape.parts > 0) launch_column_sums(plan.shape, static_cast<float*>(workspace), stream);
}

}  // namespace seamops::rows
