// A warp takes a span of one token's columns, and reads the token's entries once for all of it.
// With few entries a lane takes several pieces of each row, so that as many loads are in flight.
#include "ops/moe/terms.cuh"

namespace seamops::moe {
namespace {

#ifndef TUNE_BLOCKS
#define TUNE_BLOCKS 8
#endif

template <class T, int kCount, int kPieces>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads, TUNE_BLOCKS) void combine_rows(
    const SEAMOPS_GRID_CONSTANT CombinePlan plan, gpu::Spans spans,
    const SEAMOPS_GRID_CONSTANT FaultSink faults, int ahead, int bulk) {
  using Step = Sums<T, kCount, kPieces>;
  gpu::with_own_task(spans.tasks(plan.table.tokens), [&](int64_t task) {
    const gpu::Span span = spans[task];
    TokenEntries entries(plan.table, span.row);
    const auto read_terms = [&](int round, bool reports) {
      const Entries read = entries.read(round, reports && span.first == 0 ? &faults : nullptr);
      return Terms{read.lanes, plan.rows.at(read.row), read.score};
    };
    const auto write_steps = [&](auto add_terms) {
      int done = 0;
      do {
        Step sums(span, done);
        add_terms(sums, done == 0);
        sums *= plan.scale;
        if (plan.residual) sums.add(sums.load(plan.residual.at(span.row), plan.residual, true), 1);
        sums.store(plan.out, span.row);
      } while ((done += Step::kStep) < span.count);
    };

    gpu::await_predecessor();
    if (ahead && span.first == 0) entries.prefetch_later_token(ahead);
    const Terms terms = read_terms(0, true);
    if (kCount > 1 && bulk && span.count > 0 && (terms.lanes >> gpu::lane() & 1) != 0) {
      gpu::prefetch(terms.row + span.first * 16, span.count * 16);
    }
    if (entries.rounds() <= 1)
      return write_steps([&](Step& sums, bool /*first*/) { sums.add(terms, plan.rows); });
    write_steps([&](Step& sums, bool first) {
      for (int round = 0; round < entries.rounds(); ++round)
        sums.template add<2>(read_terms(round, first), plan.rows);
    });
  });
}

template <class T, int kCount, int kPieces>
void launch(const CombinePlan& plan, const runtime::Stream& stream, FaultSink faults) {
  // Searching a wide table is worth spreading over a longer span.
  const int most_steps = plan.table.width > kWarp ? 8 : 2;
  const auto spans = gpu::Spans::sharing(plan.table.tokens, plan.width / kCount, kPieces * kWarp,
                                         most_steps, stream);
  const gpu::Grid grid = gpu::grid_for_tasks(spans.tasks(plan.table.tokens), stream);
  gpu::launch(combine_rows<T, kCount, kPieces>, grid, stream, plan, spans, faults,
              gpu::tune("AHEAD", 1) ? spans.rows_in_flight(stream) : 0, gpu::tune("BULK", 0));
}

}  // namespace

void launch_combine(const CombinePlan& plan, const runtime::Stream& stream, FaultSink faults) {
  const int widest =
      gpu::widest_piece(plan.rows.dtype, plan.width, plan.rows, plan.residual, plan.out);
  gpu::with_float_piece(plan.rows.dtype, widest, [&]<class T, int kCount>() {
    if constexpr (kCount == 1) {
      launch<T, 1, 4>(plan, stream, faults);
    } else if (gpu::tune("PIECES", plan.table.width <= 4 ? 2 : 1) == 2) {
      launch<T, kCount, 2>(plan, stream, faults);
    } else {
      launch<T, kCount, 1>(plan, stream, faults);
    }
  });
}

}  // namespace seamops::moe
