// A warp takes a span of one token's columns, and reads the token's entries once for all of it.
// With few entries a lane takes several pieces of each row, so that as many loads are in flight.
#include "ops/moe/terms.cuh"

namespace seamops::moe {
namespace {

constexpr int kResidentBlocks = 8;
constexpr int kLoadsInFlight = 8;

template <class T, int kCount, int kPieces>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, kResidentBlocks) void combine_rows(
    const SEAMOPS_GRID_CONSTANT CombinePlan plan, gpu::Spans spans,
    const SEAMOPS_GRID_CONSTANT FaultSink faults) {
  using Step = Sums<T, kCount, kPieces>;
  gpu::with_own_task(spans.tasks(plan.table.tokens), [&](int64_t task) {
    const gpu::Span span = spans[task];
    TokenEntries entries(plan.table, span.row);
    const auto read_terms = [&](int round, bool reports) {
      const Entries read = entries.read(round, reports && span.first == 0 ? &faults : nullptr);
      return Terms(read.lanes, read.row * plan.rows.stride[0], read.score);
    };
    const auto write_steps = [&](auto add_terms) {
      int done = 0;
      do {
        Step sums(span, done);
        add_terms(sums);
        sums *= plan.scale;
        if (plan.residual) sums.add_row(plan.residual, span.row);
        sums.store(plan.out, span.row);
      } while ((done += Step::kStep) < span.count);
    };

    gpu::await_predecessor();
    const Terms terms = read_terms(0, true);
    if (entries.rounds() <= 1)
      return write_steps(
          [&](Step& sums) { sums.template add<kLoadsInFlight / kPieces>(terms, plan.rows); });
    // Apart from the sums, whose registers recording a fault would spill.
    for (int round = 1; round < entries.rounds() && span.first == 0; ++round)
      entries.read(round, &faults);
    write_steps([&](Step& sums) {
      for (int round = 0; round < entries.rounds(); ++round)
        sums.template add<2>(read_terms(round, false), plan.rows);
    });
  });
}

// The same sums for a decode step, in straight code: core/pins.h says why. A lane takes one vector.
template <class T>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, kResidentBlocks) void combine_few(
    const SEAMOPS_GRID_CONSTANT CombinePlan plan, Divisor spans,
    const SEAMOPS_GRID_CONSTANT FaultSink faults) {
  const Table& table = plan.table;
  const auto [t, span] = spans.divide((blockIdx.x * blockDim.x + threadIdx.x) / kWarp);
  if (t >= table.tokens) return;
  const int own = lesser(gpu::lane(), table.width - 1);
  const uint32_t column = (span * kWarp + gpu::lane()) * gpu::kVector;
  gpu::await_predecessor();

  const FetchedIndex fetched = table.rows.fetch_index(t, own);
  const float score = table.score(t, own);
  const int64_t row = fetched.value();
  const uint32_t terms = vendor::ballot(gpu::lane() < table.width && table.is_row(row));
  const char* const start = plan.rows.at(row);
  gpu::Packed<T> rows[kLoadsInFlight] = {};
#pragma unroll
  for (int j = 0; j < kLoadsInFlight; ++j) {
    const char* const from = gpu::shuffle_address(start, j);
    if ((terms >> j & 1) != 0 && column < plan.width)
      rows[j] = gpu::load<T>(from + column * sizeof(T));
  }
  // A term that is left out adds -0, which changes no sum.
  const float weight = (terms >> gpu::lane() & 1) != 0 ? score : -0.0F;
  gpu::Floats<> sums{};
#pragma unroll
  for (int j = 0; j < kLoadsInFlight; ++j) {
    const gpu::Floats<> values = gpu::unpack(rows[j]);
    const float factor = vendor::shuffle(weight, j);
#pragma unroll
    for (int i = 0; i < gpu::kVector; ++i) sums[i] = fmaf(factor, values[i], sums[i]);
  }
  sums *= plan.scale;
  if (column < plan.width) gpu::store(plan.out.at(t) + column * sizeof(T), gpu::pack<T>(sums));
  if (const Fault fault = table.fault_of(t, own, row); __builtin_expect(fault && span == 0, 0))
    gpu::record(faults, fault);
}

template <class T>
bool try_launch_few(const CombinePlan& plan, const runtime::Stream& stream, FaultSink faults) {
  const int64_t spans = ceil_div<int64_t>(plan.width, kWarp * gpu::kVector);
  const int64_t warps = plan.table.tokens * spans;
  const int64_t most_warps = int64_t{16} * runtime::properties(stream.device()).multiprocessors;
  if (plan.table.width == 0 || plan.table.width > kLoadsInFlight || plan.residual || warps == 0 ||
      warps > most_warps) {
    return false;
  }
  gpu::launch(combine_few<T>, gpu::grid_for_tasks(warps, stream), stream, plan, Divisor(spans),
              faults);
  return true;
}

template <class T, int kCount, int kPieces>
void launch(const CombinePlan& plan, const runtime::Stream& stream, FaultSink faults) {
  // A longer span pays where a wide table must be searched, or where few rows give little work.
  const int most_steps = plan.table.width > kWarp || plan.table.width <= 2 ? 4 : 1;
  const auto spans = gpu::Spans::sharing(plan.table.tokens, plan.width / kCount, kPieces * kWarp,
                                         most_steps, stream);
  const gpu::Grid grid = gpu::grid_for_tasks(spans.tasks(plan.table.tokens), stream);
  gpu::launch(combine_rows<T, kCount, kPieces>, grid, stream, plan, spans, faults);
}

}  // namespace

void launch_combine(const CombinePlan& plan, const runtime::Stream& stream, FaultSink faults) {
  const int widest =
      gpu::widest_piece(plan.rows.dtype, plan.width, plan.rows, plan.residual, plan.out);
  gpu::with_float_piece(plan.rows.dtype, widest, [&]<class T, int kCount>() {
    if constexpr (kCount == gpu::kVector && sizeof(T) == 2) {
      if (try_launch_few<T>(plan, stream, faults)) return;
    }
    if constexpr (kCount == 1) {
      launch<T, 1, 4>(plan, stream, faults);
    } else if (plan.table.width <= kLoadsInFlight / 2) {
      launch<T, kCount, 2>(plan, stream, faults);
    } else {
      launch<T, kCount, 1>(plan, stream, faults);
    }
  });
}

}  // namespace seamops::moe
