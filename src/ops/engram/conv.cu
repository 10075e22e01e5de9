// causal_conv's GPU kernels. A warp's task is one walk (conv.h) over a *span*, which is as many
// channels as the warp's lanes hold.
#include "gpu/fault.cuh"
#include "ops/engram/conv.cuh"
#include "rows/gpu/column_sums.h"

namespace seamops::engram {
namespace {

// Each walk of the forward reads W - 1 rows again. Shorter ones are used to fill the card.
constexpr int64_t kMostForwardSteps = 32;
constexpr int64_t kForwardTasksOnEachSm = 64;
constexpr int kBackwardBlocksOnEachSm = kConvThreadsOnEachSm / gpu::kTaskThreads;
constexpr int kOldRowsAtOnce = 8;  // a decode step's, with 4 taps at a dilation of 3
constexpr int kNewRowsAtOnce = 3;

// At least one, so that the indices are checked.
template <class Walker>
WideDivisor spans_of(const ConvInputs& plan) {
  return WideDivisor(ceil_div<int64_t>(plan.channels, int64_t{kWarp} * Walker::kCount));
}

struct Tasks {
  Walks walks;
  WideDivisor spans;
  int64_t count = walks.count() * spans.value();

  template <class Walker>
  gpu::Grid grid(const runtime::Stream& stream) const {
    gpu::Grid found = gpu::grid_for_tasks(count, stream);
    found.shared_bytes = found.threads / kWarp * Walker::kSharedBytesOfWarp;
    return found;
  }
};

SEAMOPS_DEVICE void record_faults(const ConvSequences& plan, const FaultSink& faults) {
  gpu::for_each_item(plan.check_count(), [&](int64_t i) {
    if (const Fault fault = plan.find_fault(i)) gpu::record(faults, fault);
  });
}

template <class Walker>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, Walker::kForwardBlocksOnEachSm) void convolve(
    const SEAMOPS_GRID_CONSTANT ConvPlan plan, const SEAMOPS_GRID_CONSTANT Tasks tasks,
    FaultSink faults) {
  using Values = Walker::Values;
  gpu::await_predecessor();
  gpu::with_own_task(tasks.count, [&](int64_t task) {
    const auto [number, span] = tasks.spans.divide(task);
    const auto [first, steps] = tasks.walks[number];
    Walker walker(plan, span);
    walker.walk({first, steps, plan.residual, plan.out, 0}, [&](int64_t, int in_x, Values y) {
      if (in_x > 0) {
        const Values z = walker.sum();
        const auto sigmoid = [](float x) { return rows::sigmoid(x); };
        y = walker.has_silu() ? multiply_add(z, rows::each(sigmoid, z), y) : z + y;
      }
      return y;
    });
  });
  record_faults(plan, faults);
}

// A token's gradient is complete only once it has been a tap of the W - 1 tokens after it in the
// walk, so a walk goes on for that many steps past its own.
template <class Walker>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, kBackwardBlocksOnEachSm) void convolve_backward(
    const SEAMOPS_GRID_CONSTANT ConvBackwardPlan plan, const SEAMOPS_GRID_CONSTANT Tasks tasks,
    void* workspace, FaultSink faults) {
  using Values = Walker::Values;
  gpu::await_predecessor();
  gpu::with_own_task(tasks.count, [&](int64_t task) {
    const auto [number, span] = tasks.spans.divide(task);
    const Walks::Walk own = tasks.walks[number];
    const int last = plan.taps - 1;
    Walker walker(plan, span);
    typename Walker::ForEachTap for_tap = {};
    typename Walker::ForEachTap for_weight = {};
    const auto take_step = [&](int64_t step, int in_x, Values g) {
      walker.shift(for_tap, Values{});
      if (walker.has_silu())
        g = g * rows::each([](float z) { return rows::silu(z, 1).second; }, walker.sum());
      const bool is_summed = in_x > 0 && step < own.steps;
      Values complete{};
      walker.for_each_tap([&](int k) {
        if (k < in_x) for_tap[k] = multiply_add(g, walker.weight(k), for_tap[k]);
        if (is_summed) for_weight[k] = multiply_add(g, walker.tap(k), for_weight[k]);
        complete = for_tap[k];
      });
      return complete;
    };
    walker.walk({own.first, own.steps + last, plan.grad, plan.grad_x, last}, take_step);
    if (plan.sums.parts == 0 || !walker.has_columns()) return;
    walker.for_each_tap([&, part = number](int k) {
      gpu::store(reinterpret_cast<char*>(plan.partial_sums(workspace, part, k) + walker.column()),
                 gpu::pack<float>(for_weight[k]));
    });
  });
  record_faults(plan, faults);
}

// One piece of each row from `first` to `end`. A null source stands for zeros.
template <int kBytes, int kAtOnce, class SourceOf>
SEAMOPS_DEVICE void copy_rows(char* top, int64_t pitch, int64_t first, int64_t end,
                              SourceOf source_of) {
#pragma unroll 1
  for (; first < end; first += kAtOnce) {
    const auto count = static_cast<int>(lesser<int64_t>(end - first, kAtOnce));
    gpu::Packed<uint8_t, kBytes> held[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const char* const source = i < count ? source_of(first + i) : nullptr;
      if (source != nullptr) held[i] = gpu::load<uint8_t, kBytes>(source);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i < count) gpu::store(top + (first + i) * pitch, held[i]);
    }
  }
}

// A thread moves one piece of every row of a sequence's state, oldest first.
template <int kBytes>
__global__ SEAMOPS_LAUNCH_BOUNDS(256, 4) void move_state(const
                                                         SEAMOPS_GRID_CONSTANT ConvStatePlan plan,
                                                         WideDivisor pieces, int64_t items,
                                                         WideDivisor sequences, FaultSink faults) {
  const int elements = kBytes < 16 ? 1 : kBytes / static_cast<int>(plan.state.element_stride());
  gpu::await_predecessor();
  gpu::for_each_item(items, [&](int64_t item) {
    const auto [sequence, piece] = pieces.divide(item);
    const int64_t column = piece * elements;
    const auto move = plan.move_of(sequence);
    if (move.slot < 0) return;
    char* const top = plan.state.at(move.slot, 0, column);
    const int64_t pitch = plan.state.stride[1];
    const int64_t old_rows = greater<int64_t>(plan.state_rows - move.length, 0);
    // Finding an old row takes far fewer instructions than `source_of` does.
    copy_rows<kBytes, kOldRowsAtOnce>(top, pitch, 0, old_rows, [&](int64_t row) {
      return row < move.zeros ? nullptr : top + (row + move.length) * pitch;
    });
    copy_rows<kBytes, kNewRowsAtOnce>(top, pitch, old_rows, plan.state_rows, [&](int64_t row) {
      const View<1> source = plan.source_of(move, row);
      return source ? source.at(column) : nullptr;
    });
  });
  record_faults(plan, faults);
  gpu::for_each_item(plan.slots ? plan.sequences.count * plan.sequences.count : 0,
                     [&](int64_t pair) {
                       const auto [later, earlier] = sequences.divide(pair);
                       const int64_t slot = plan.slot_of(later);
                       if (earlier < later && slot >= 0 && slot == plan.slot_of(earlier))
                         gpu::record(faults, {kSlotRepeated, later, slot, earlier});
                     });
}

}  // namespace

void launch_conv(const ConvPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  const int64_t wanted =
      kForwardTasksOnEachSm * runtime::properties(stream.device()).multiprocessors;
  const auto steps_for = [&]<class Walker>() {
    return lesser(plan.sequences.tokens * spans_of<Walker>(plan).value() / wanted,
                  kMostForwardSteps);
  };
  const auto launch = [&]<class Walker>() {
    const int64_t steps = steps_for.template operator()<Walker>();
    const Tasks tasks{plan.channels > 0 ? Walks(plan, steps) : Walks(), spans_of<Walker>(plan)};
    gpu::launch(convolve<Walker>, tasks.grid<Walker>(stream), stream, plan, tasks, faults);
  };
  if (size_of(plan.x.dtype) == 2 && steps_for.operator()<DirectWalker<BFloat16>>() <= 1 &&
      moves_in_vectors(plan, plan.residual, plan.out, gpu::kVector) &&
      plan.weight.dtype == plan.x.dtype && plan.weight.rows_align_to(16)) {
    return plan.x.dtype == DType::bfloat16 ? launch.operator()<DirectWalker<BFloat16>>()
                                           : launch.operator()<DirectWalker<Float16>>();
  }
  with_walker(plan, plan.residual, plan.out, launch);
}

void launch_conv_backward(const ConvBackwardPlan& plan, void* workspace,
                          const runtime::Stream& stream, FaultSink faults) {
  with_walker(plan, plan.grad, plan.grad_x, [&]<class Walker>() {
    const Tasks tasks{plan.walks, spans_of<Walker>(plan)};
    gpu::launch(convolve_backward<Walker>, tasks.grid<Walker>(stream), stream, plan, tasks,
                workspace, faults);
  });
  if (plan.sums.parts > 0)
    rows::launch_column_sums(plan.sums, static_cast<float*>(workspace), stream);
}

void launch_move_state(const ConvStatePlan& plan, const runtime::Stream& stream, FaultSink faults) {
  const int element = size_of(plan.x.dtype);
  const bool is_wide =
      plan.channels * element % 16 == 0 && plan.x.rows_align_to(16) && plan.state.rows_align_to(16);
  const int64_t pieces = is_wide ? plan.channels * element / 16 : plan.channels;
  const int64_t count = plan.sequences.count;
  const int64_t items = plan.state_rows > 0 ? count * pieces : 0;
  const int64_t checks = greater(plan.check_count(), plan.slots ? count * count : 0);
  const auto kernel = is_wide        ? move_state<16>
                      : element == 8 ? move_state<8>
                      : element == 4 ? move_state<4>
                                     : move_state<2>;
  gpu::launch(kernel, gpu::grid_for_items(greater(items, checks), stream), stream, plan,
              WideDivisor(pieces), items, WideDivisor(count), faults);
}

}  // namespace seamops::engram
