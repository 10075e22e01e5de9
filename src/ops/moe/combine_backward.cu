// A warp takes one entry along its whole row: it reads the token's gradient, which its neighbours
// share in cache, and the row, for the score's gradient, and writes the row's gradient if no other
// entry names that row. A second kernel writes the rows that several entries name, or none.
#include "ops/moe/terms.cuh"

namespace seamops::moe {
namespace {

constexpr int kUnroll = 4;
constexpr int kMostWarpsForToken = 8;

// Returns the row's dot product with the token's gradient.
template <class T, int kCount>
SEAMOPS_DEVICE float walk_row(const CombineBackwardPlan& plan, int64_t t, int64_t row, float weight,
                              bool writes) {
  const auto start = [&](const View<2>& view, int64_t index) {
    return view.at(index) + gpu::lane() * gpu::piece_stride<T, kCount>(view);
  };
  const auto step = [&](const View<2>& view) { return kWarp * gpu::piece_stride<T, kCount>(view); };
  const char* grad = start(plan.grad, t);
  const char* values = start(plan.rows, row);
  char* out = start(plan.grad_rows, row);
  float sums[kUnroll] = {};
  for (int64_t left = plan.width / kCount - gpu::lane(); left > 0; left -= kUnroll * kWarp) {
    gpu::Packed<T, kCount> grads[kUnroll] = {};
    gpu::Packed<T, kCount> pieces[kUnroll] = {};
#pragma unroll
    for (int p = 0; p < kUnroll; ++p, grad += step(plan.grad), values += step(plan.rows)) {
      if (p * kWarp < left) grads[p] = gpu::load<T, kCount>(grad);
      if (p * kWarp < left && plan.grad_scores) pieces[p] = gpu::load<T, kCount>(values);
    }
#pragma unroll
    for (int p = 0; p < kUnroll; ++p, out += step(plan.grad_rows)) {
      gpu::Floats<kCount> scaled = gpu::unpack(grads[p]);
      const gpu::Floats<kCount> row_values = gpu::unpack(pieces[p]);
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sum = fmaf(scaled[i], row_values[i], sum);
      sums[p] += sum;
      scaled *= weight;
      if (p * kWarp < left && writes) gpu::store(out, gpu::pack<T>(scaled));
    }
  }
#pragma unroll
  for (int p = 1; p < kUnroll; ++p) sums[0] += sums[p];
  return gpu::group_sum<kWarp>(sums[0]);
}

// Warp i of a token's `sharers` takes every such entry from the i-th on.
template <class T, int kCount>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, 6) void entry_gradients(
    const SEAMOPS_GRID_CONSTANT CombineBackwardPlan plan, const int32_t* counts,
    WideDivisor sharers, const SEAMOPS_GRID_CONSTANT FaultSink faults) {
  const Table& table = plan.table;
  const auto count = static_cast<int>(sharers.value());
  gpu::await_predecessor();
  gpu::with_own_task(table.tokens * count, [&](int64_t task) {
    const int64_t t = sharers.divide(task).quotient;
    const auto sharer = static_cast<int>(task - t * count);
    const auto set_score = [&](int32_t j, float value) {
      store_float(plan.grad_scores.at(t, j), plan.grad_scores.dtype, value);
    };
    TokenEntries entries(table, t);
    for (int round = 0; round < entries.rounds(); ++round) {
      const Entries read = entries.read(round, sharer == 0 ? &faults : nullptr);
      const bool own = table.is_row(read.row) && gpu::lane() % count == sharer;
      const uint32_t sole = vendor::ballot(own && plan.grad_rows && counts[read.row] == 1);
      for (uint32_t lanes = vendor::ballot(own); lanes != 0;) {
        const int from = gpu::take_first(lanes);
        const float weight = plan.scale * vendor::shuffle(read.score, from);
        const float dot = walk_row<T, kCount>(plan, t, vendor::shuffle(read.row, from), weight,
                                              (sole >> from & 1) != 0);
        if (plan.grad_scores && gpu::lane() == from) set_score(read.column, plan.scale * dot);
      }
    }
    if (!plan.grad_scores) return;
    for (int32_t j = sharer * kWarp + gpu::lane(); j < table.width; j += count * kWarp) {
      if (!table.is_row(table.rows.index_at(t, j))) set_score(j, 0);
    }
  });
}

// A warp looks at 32 rows, which are far apart since the busy ones tend to be neighbours.
template <class T, int kCount>
__global__ __launch_bounds__(gpu::kTaskThreads) void row_gradients(
    const SEAMOPS_GRID_CONSTANT CombineBackwardPlan plan, Inverse inverse, gpu::Spans spans,
    Divisor table_width) {
  using Step = Sums<T, kCount, 2>;
  const int64_t groups = ceil_div<int64_t>(plan.table.row_count, kWarp);
  gpu::await_predecessor();
  gpu::with_own_task(spans.tasks(groups), [&](int64_t task) {
    const gpu::Span span = spans[task];
    const int64_t own_row = gpu::lane() * groups + span.row;
    const int32_t own_count = own_row < plan.table.row_count ? inverse.counts[own_row] : 1;
    const int32_t own_start = own_count > 1 ? inverse.start(own_row) : 0;
    for (uint32_t lanes = vendor::ballot(own_count != 1); lanes != 0;) {
      const int from = gpu::take_first(lanes);
      const int32_t count = vendor::shuffle(own_count, from);
      const int32_t* const entries = inverse.entries + vendor::shuffle(own_start, from);
      for (int done = 0; done < span.count; done += Step::kStep) {
        Step sums(span, done);
        for (int64_t i = gpu::lane(); i - gpu::lane() < count; i += kWarp) {
          const auto [t, j] = table_width.divide(i < count ? entries[i] : 0);
          const float weight = plan.scale * plan.table.score(t, j);
          sums.template add<4>(Terms(vendor::ballot(i < count), t * plan.grad.stride[0], weight),
                               plan.grad);
        }
        sums.store(plan.grad_rows, from * groups + span.row);
      }
    }
  });
}

}  // namespace

void launch_combine_backward(const CombineBackwardPlan& plan, const Inverse& inverse,
                             const runtime::Stream& stream, FaultSink faults) {
  const Table& table = plan.table;
  const int sharers = lesser(table.width, kMostWarpsForToken);
  const int widest =
      gpu::widest_piece(plan.grad.dtype, plan.width, plan.grad, plan.rows, plan.grad_rows);
  gpu::with_float_piece(plan.grad.dtype, widest, [&]<class T, int kCount>() {
    gpu::launch(entry_gradients<T, kCount>, gpu::grid_for_tasks(table.tokens * sharers, stream),
                stream, plan, inverse.counts, WideDivisor(sharers), faults);
    if (!plan.grad_rows) return;
    const gpu::Spans spans(plan.width / kCount, 4 * kWarp);
    const int64_t tasks = spans.tasks(ceil_div<int64_t>(table.row_count, kWarp));
    gpu::launch(row_gradients<T, kCount>, gpu::grid_for_tasks(tasks, stream), stream, plan, inverse,
                spans, Divisor(greater(table.width, 1)));
  });
}

}  // namespace seamops::moe
