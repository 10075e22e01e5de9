// The first kernel of combine's backward. A subwarp, here called a *crew*, takes one entry along
// its whole row. It reads the token's gradient, which its neighbours share in cache, and the row,
// for the score's gradient. It writes the row's gradient as if no other entry named that row.
// other_rows.cu then writes the rows that several entries name, or none.
#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "gpu/tasks.cuh"
#include "ops/moe/inverse.cuh"

namespace seamops::moe {
namespace {

using gpu::kWarp;

constexpr int kUnroll = 4;
constexpr int kSmallCrew = 4;  // for rows that would leave a warp's lanes idle

// Returns the row's dot product with the token's gradient.
template <class T, int kCount, int kCrew>
SEAMOPS_DEVICE float walk_row(const CombineBackwardPlan& plan, int64_t t, int64_t row, float weight,
                              int64_t row_pieces, bool writes) {
  const int rank = gpu::lane() % kCrew;
  const auto start = [&](const View<2>& view, int64_t index) {
    return view.at(index) + rank * gpu::piece_stride<T, kCount>(view);
  };
  const auto step = [&](const View<2>& view) { return kCrew * gpu::piece_stride<T, kCount>(view); };
  const char* grad = start(plan.grad, t);
  const char* values = start(plan.rows, row);
  char* out = start(plan.grad_rows, row);
  float sums[kUnroll] = {};
  for (int64_t left = row_pieces - rank; left > 0; left -= kUnroll * kCrew) {
    gpu::Packed<T, kCount> grads[kUnroll] = {};
    gpu::Packed<T, kCount> pieces[kUnroll] = {};
#pragma unroll
    for (int p = 0; p < kUnroll; ++p, grad += step(plan.grad), values += step(plan.rows)) {
      if (p * kCrew < left) grads[p] = gpu::load<T, kCount>(grad);
      if (p * kCrew < left && plan.grad_scores) pieces[p] = gpu::load<T, kCount>(values);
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
      if (p * kCrew < left && writes) gpu::store(out, gpu::pack<T>(scaled));
    }
  }
#pragma unroll
  for (int p = 1; p < kUnroll; ++p) sums[0] += sums[p];
  return gpu::subwarp_sum<kCrew>(sums[0]);
}

// A warp reads `task_entries` entries, one in a lane, and deals those that name a row to its crews.
// The first few warps make the claims for other_rows.cu instead.
template <class T, int kCount, int kCrew>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, kCrew == kWarp ? 7 : 6) void entry_gradients(
    const SEAMOPS_GRID_CONSTANT CombineBackwardPlan plan,
    const SEAMOPS_GRID_CONSTANT Inverter inverter, int task_entries, int64_t claim_tasks,
    int64_t tasks, const SEAMOPS_GRID_CONSTANT FaultSink faults) {
  const Table& table = plan.table;
  gpu::await_predecessor();
  gpu::with_own_task(tasks, [&](int64_t task) {
    if (task < claim_tasks) return inverter.claim(static_cast<int32_t>(task * kWarp + gpu::lane()));
    const int64_t entry = (task - claim_tasks) * task_entries + gpu::lane();
    const bool present = gpu::lane() < task_entries && entry < table.entries();
    const auto [t, j] = inverter.token_and_column(present ? entry : 0);
    const FetchedIndex fetched = present ? table.rows.fetch_index(t, j) : FetchedIndex(-1);
    const float weight = present ? plan.scale * table.score(t, j) : 0;
    // The next kernel writes that row anyway, and many writes to one place would queue.
    const int64_t shared_row = plan.grad_rows ? inverter.a_shared_row() : -1;
    const int64_t row = fetched.value();
    if (const Fault fault = table.fault_of(t, j, row)) gpu::record(faults, fault);
    const bool live = table.is_row(row);
    const uint32_t writers = vendor::ballot(plan.grad_rows && row != shared_row);

    float score_gradient = 0;
    for (uint32_t lanes = vendor::ballot(live); lanes != 0;) {
      const uint32_t waiting = lanes;
      int from = -1;
#pragma unroll
      for (int crew = 0; crew < kWarp / kCrew; ++crew) {
        const int next = lanes != 0 ? gpu::take_first(lanes) : -1;
        if (crew == gpu::lane() / kCrew) from = next;
      }
      const float dot = walk_row<T, kCount, kCrew>(
          plan, vendor::shuffle(t, from), vendor::shuffle(row, from), vendor::shuffle(weight, from),
          from < 0 ? 0 : plan.width / kCount, (writers >> (from & (kWarp - 1)) & 1) != 0);
      const float own_dot = vendor::shuffle(dot, gpu::rank_among(waiting) * kCrew);
      if (((waiting ^ lanes) >> gpu::lane() & 1) != 0) score_gradient = plan.scale * own_dot;
    }
    if (present && plan.grad_scores) {
      store_float(plan.grad_scores.at(t, j), plan.grad_scores.dtype, score_gradient);
    }
  });
}

template <class T, int kCount, int kCrew>
void launch_entry_gradients(const CombineBackwardPlan& plan, const Inverter& inverter,
                            const runtime::Stream& stream, FaultSink faults) {
  // Enough entries that each crew is likely to get a row, when most of a wide table names none.
  const Table& table = plan.table;
  const int64_t sparsity =
      greater<int64_t>(table.entries() / greater<int64_t>(table.row_count, 1), 1);
  const auto task_entries = static_cast<int>(lesser<int64_t>(kWarp / kCrew * sparsity, kWarp));
  // In whole blocks, so that a token's entries still share one.
  const int64_t claim_tasks =
      plan.grad_rows ? ceil_div<int64_t>(table.entries(), gpu::kTaskThreads) * gpu::kTaskWarps : 0;
  const int64_t tasks = claim_tasks + ceil_div<int64_t>(table.entries(), task_entries);
  gpu::launch(entry_gradients<T, kCount, kCrew>, gpu::grid_for_tasks(tasks, stream), stream, plan,
              inverter, task_entries, claim_tasks, tasks, faults);
}

}  // namespace

void launch_combine_backward(const CombineBackwardPlan& plan, const Inverse& inverse,
                             const LongRows& long_rows, const runtime::Stream& stream,
                             FaultSink faults) {
  const Inverter inverter(plan.table, inverse, long_rows);
  const int widest =
      gpu::widest_piece(plan.grad.dtype, plan.width, plan.grad, plan.rows, plan.grad_rows);
  gpu::with_float_piece(plan.grad.dtype, widest, [&]<class T, int kCount>() {
    // By the width alone, so that a token's bits do not depend on its batch.
    const auto launch = plan.width / kCount < kUnroll * kWarp
                            ? launch_entry_gradients<T, kCount, kSmallCrew>
                            : launch_entry_gradients<T, kCount, kWarp>;
    launch(plan, inverter, stream, faults);
  });
  if (plan.grad_rows) launch_other_rows(plan, inverter, widest, stream);
}

}  // namespace seamops::moe
