// The second kernel of combine's backward: the gradients of rows that no entry names, or several.
// Usually there are none, and it finds that out while the first kernel is still finishing.
#include "ops/moe/inverse.cuh"
#include "ops/moe/terms.cuh"

namespace seamops::moe {
namespace {

constexpr int kResidentBlocks = 4;

// A task is a span of 32 rows, which are far apart since the busy ones tend to be neighbours. Calls
// `body(span, own_row)` for the warp's tasks in one of gridDim.x parts.
template <class Body>
SEAMOPS_DEVICE void for_each_task(const Table& table, const gpu::Spans& spans, int64_t part,
                                  Body body) {
  const int64_t groups = ceil_div<int64_t>(table.row_count, kWarp);
  const int64_t parts = gridDim.x;
  for (int64_t task = gpu::warp() * parts + part; task < spans.tasks(groups);
       task += gpu::kTaskWarps * parts) {
    const gpu::Span span = spans[task];
    body(span, gpu::lane() * groups + span.row);
  }
}

// Each lane has a row, and the number of entries that name it.
template <class T, int kCount>
SEAMOPS_DEVICE void sum_rows(const CombineBackwardPlan& plan, const Inverter& inverter,
                             const gpu::Span& span, int64_t own_row, int32_t own_count) {
  using Step = Sums<T, kCount, 2>;
  const Inverse& inverse = inverter.inverse();
  const int32_t own_start = own_count > 1 ? inverse.start(own_row) : 0;
  for (uint32_t lanes = vendor::ballot(own_count != 1); lanes != 0;) {
    const int from = gpu::take_first(lanes);
    const int64_t row = vendor::shuffle(own_row, from);
    const int32_t count = vendor::shuffle(own_count, from);
    const int32_t* const entries = inverse.entries + vendor::shuffle(own_start, from);
    for (int done = 0; done < span.count; done += Step::kStep) {
      Step sums(span, done);
      for (int64_t i = gpu::lane(); i - gpu::lane() < count; i += kWarp) {
        const auto [t, j] = inverter.token_and_column(i < count ? entries[i] : 0);
        const float weight = plan.scale * plan.table.score(t, j);
        sums.template add<4>(Terms(vendor::ballot(i < count), t * plan.grad.stride[0], weight),
                             plan.grad);
      }
      sums.store(plan.grad_rows, row);
    }
  }
}

template <class T, int kCount>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, kResidentBlocks) void other_rows(
    const SEAMOPS_GRID_CONSTANT CombineBackwardPlan plan,
    const SEAMOPS_GRID_CONSTANT Inverter inverter, gpu::Spans spans) {
  const Table& table = plan.table;
  const auto is_unnamed = [&](int64_t row) {
    return row < table.row_count && !inverter.is_named(row);
  };
  // The table is safe to read: the first kernel waited for it before it let this one start.
  uint32_t in_doubt = 0;
  for_each_task(table, spans, blockIdx.x, [&](const gpu::Span& /*span*/, int64_t row) {
    in_doubt |= vendor::ballot(is_unnamed(row));
  });
  inverter.any_row_is_shared();
  gpu::await_predecessor();

  if (inverter.any_row_is_shared()) {
    inverter.invert_and([&](int part) {
      for_each_task(table, spans, part, [&](const gpu::Span& span, int64_t row) {
        sum_rows<T, kCount>(plan, inverter, span, row,
                            row < table.row_count ? inverter.inverse().counts[row] : 1);
      });
    });
  } else if (in_doubt != 0) {
    for_each_task(table, spans, blockIdx.x, [&](const gpu::Span& span, int64_t row) {
      sum_rows<T, kCount>(plan, inverter, span, row, is_unnamed(row) ? 0 : 1);
    });
  }
}

// As few as give every warp a task.
gpu::Spans spans_for(int64_t row_pieces, int64_t groups, int64_t warps) {
  constexpr int kUnit = 2 * kWarp;
  constexpr int64_t kMostUnits = 1024;
  const int64_t for_a_row = greater<int64_t>(warps / greater<int64_t>(groups, 1), 1);
  const int64_t units = greater<int64_t>(ceil_div(row_pieces, for_a_row * kUnit), 1);
  return {row_pieces, static_cast<int>(lesser(units, kMostUnits)) * kUnit};
}

}  // namespace

void launch_other_rows(const CombineBackwardPlan& plan, const Inverter& inverter, int widest_piece,
                       const runtime::Stream& stream) {
  const Table& table = plan.table;
  const int64_t groups = ceil_div<int64_t>(table.row_count, kWarp);
  const int64_t resident =
      int64_t{kResidentBlocks} * runtime::properties(stream.device()).multiprocessors;
  gpu::with_float_piece(plan.grad.dtype, widest_piece, [&]<class T, int kCount>() {
    const gpu::Spans spans = spans_for(plan.width / kCount, groups, resident * gpu::kTaskWarps);
    const int64_t useful =
        greater(spans.tasks(groups), ceil_div<int64_t>(table.entries(), gpu::kTaskThreads));
    gpu::launch(other_rows<T, kCount>, {lesser(useful, resident), gpu::kTaskThreads}, stream, plan,
                inverter, spans);
  });
}

}  // namespace seamops::moe
