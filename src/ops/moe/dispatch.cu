// Plain dispatch, shared out as shares.cuh says. With aligned rows a span goes through shared
// memory, where it arrives while its rows are being found. Otherwise it goes through registers.
#include "gpu/staging.cuh"
#include "ops/moe/shares.cuh"

namespace seamops::moe {
namespace {

__global__ __launch_bounds__(gpu::kTaskThreads) void broadcast_to_rows(
    const SEAMOPS_GRID_CONSTANT DispatchPlan plan, Shares shares, int stage_bytes,
    FaultSink faults) {
  char* const stage = gpu::shared_memory() + gpu::warp() * stage_bytes;
  gpu::with_own_task(shares.tasks, [&](int64_t task) {
    const gpu::Span span = shares.spans[task];
    const auto for_each_piece = [&](auto body) {
      for (int offset = gpu::lane() * 16; offset < span.count * 16; offset += kWarp * 16)
        body(offset);
    };
    gpu::await_predecessor();
    if (const char* x = plan.x.at(span.row) + span.first * 16; span.row < plan.tokens) {
      for_each_piece([&](int offset) { gpu::start_copy<16>(stage + offset, x + offset); });
    }
    shares.for_each_targets(plan, span, faults, [&](const Targets& targets, bool is_padding) {
      gpu::await_copies();
      if (is_padding)
        for_each_piece([&](int offset) { gpu::store(stage + offset, Packed<uint8_t, 16>{}); });
      gpu::Broadcast(stage, span.count * 16)
          .send(targets.lanes, plan.out.at(targets.row) + span.first * 16);
    });
    gpu::await_copies();
  });
}

constexpr int kUnroll = 8;

template <int kBytes>
__global__ __launch_bounds__(gpu::kTaskThreads) void copy_to_rows(
    const SEAMOPS_GRID_CONSTANT DispatchPlan plan, Shares shares, int piece_elements,
    FaultSink faults) {
  gpu::await_predecessor();
  gpu::with_own_task(shares.tasks, [&](int64_t task) {
    const gpu::Span span = shares.spans[task];
    const auto for_each_piece = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const int piece = i * kWarp + gpu::lane();
        if (piece < span.count) body(i, (span.first + piece) * piece_elements);
      }
    };
    shares.for_each_targets(plan, span, faults, [&](const Targets& targets, bool is_padding) {
      Packed<uint8_t, kBytes> pieces[kUnroll] = {};
      if (!is_padding) {
        for_each_piece([&](int i, int64_t column) {
          pieces[i] = gpu::load<uint8_t, kBytes>(plan.x.at(span.row, column));
        });
      }
      targets.for_each([&](int64_t row) {
        for_each_piece(
            [&](int i, int64_t column) { gpu::store(plan.out.at(row, column), pieces[i]); });
      });
    });
  });
}

}  // namespace

void launch_dispatch(const DispatchPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  constexpr int kMostStagedBytes = 16 << 10;  // whole rows write fastest
  const int elements = gpu::widest_piece(plan.x.dtype, plan.width, plan.x, plan.out);
  const int64_t pieces = plan.width / elements;
  if (elements > 1 && elements * size_of(plan.x.dtype) == 16) {
    const int length = span_length(plan, pieces, 16, kWarp, kMostStagedBytes / 16, stream);
    const Shares shares(plan, {pieces, length});
    gpu::Grid grid = gpu::grid_for_tasks(shares.tasks, stream);
    grid.shared_bytes = size_t{16} * length * (grid.threads / kWarp);
    return gpu::launch(broadcast_to_rows, grid, stream, plan, shares, length * 16, faults);
  }
  const Shares shares(plan, {pieces, kUnroll * kWarp});
  gpu::with_piece_bytes(elements * size_of(plan.x.dtype), [&]<int kBytes>() {
    gpu::launch(copy_to_rows<kBytes>, gpu::grid_for_tasks(shares.tasks, stream), stream, plan,
                shares, elements, faults);
  });
}

}  // namespace seamops::moe
