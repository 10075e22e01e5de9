// embedding_grad's sums on a GPU. A warp takes a chunk of 32 terms, which are gradients in order of
// their ids, and a span of their columns. Lane i knows term i. The warp adds the terms in order,
// and where a run of equal ids closes it writes the sum: to the result if the run also opened in
// this chunk, and else as a partial sum. The partial sums are the next launch's terms.
#include "gpu/pieces.cuh"
#include "gpu/tasks.cuh"
#include "ops/engram/grad.h"

namespace seamops::engram {
namespace {

using gpu::kWarp;
static_assert(PartialSums::kGpuChunk == kWarp);

struct Level {
  int32_t count;  // of terms
  FlatRows terms;
  SortedIds sorted;         // at the first level
  const Partial* partials;  // at the others
  View<2> next_sums;
  Partial* next_partials;  // null at the last level

  SEAMOPS_DEVICE Partial describe(int32_t i) const {
    if (i >= count) return {-1, false, false};
    if (partials != nullptr) return partials[i];
    const int32_t rank = sorted.ranks[i];
    return {rank, i == 0 || sorted.ranks[i - 1] != rank,
            i + 1 == count || sorted.ranks[i + 1] != rank};
  }
};

// The terms of a chunk, a bit each.
struct Chunk {
  uint32_t present;
  uint32_t opens;
  uint32_t closes;

  SEAMOPS_DEVICE explicit Chunk(const Partial& own)
      : present(vendor::ballot(own.rank >= 0)),
        opens(present & vendor::ballot(own.opens)),
        closes(present & vendor::ballot(own.closes)) {}

  // The bit of the term that closes a run from an earlier chunk, if one does.
  SEAMOPS_DEVICE uint32_t carried_close() const {
    const uint32_t first_close = closes & -closes;
    return (opens & (2 * first_close - 1)) == 0 ? first_close : 0;
  }

  // The terms after the last close.
  SEAMOPS_DEVICE uint32_t unclosed() const {
    return closes == 0 ? present : present & ~(~0U >> __clz(static_cast<int>(closes)));
  }
};

template <class T, int kCount>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads,
                                 6) void sum_chunks(const SEAMOPS_GRID_CONSTANT Level level,
                                                    View<2> out, float scale, gpu::Spans spans) {
  constexpr int kBatch = sizeof(gpu::Packed<T, kCount>) > 8 ? 8 : 16;
  gpu::await_predecessor();
  gpu::with_own_task(spans.tasks(ceil_div(level.count, kWarp)), [&](int64_t task) {
    const gpu::Span span = spans[task];
    const auto i = static_cast<int32_t>(span.row * kWarp) + gpu::lane();
    const int32_t position =
        level.partials == nullptr && i < level.count ? level.sorted.positions[i] : i;
    const Partial own = level.describe(i);
    const Chunk chunk(own);
    const uint32_t carried = chunk.carried_close();
    const uint32_t unclosed = chunk.unclosed();
    const bool active = gpu::lane() < span.count;
    const int64_t column = (span.first + gpu::lane()) * kCount;
    const char* const own_row = level.terms[position].data;

    gpu::Floats<kCount> sums = {};
#pragma unroll 1
    for (int first = 0; first < kWarp && chunk.present >> first != 0; first += kBatch) {
      gpu::Packed<T, kCount> terms[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const char* const row = gpu::shuffle_address(own_row, first + j);
        if (active && (chunk.present >> first >> j & 1) != 0)
          terms[j] = gpu::load<T, kCount>(row + column * level.terms.element_stride());
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const gpu::Floats<kCount> values = gpu::unpack(terms[j]);
#pragma unroll
        for (int c = 0; c < kCount; ++c) sums[c] += values[c];
        if ((chunk.closes >> first >> j & 1) == 0) continue;
        const int32_t rank = vendor::shuffle(own.rank, first + j);
        if ((carried >> first >> j & 1) != 0) {
          if (active) gpu::store(level.next_sums.at(2 * span.row, column), gpu::pack<float>(sums));
        } else if (active) {
          sums *= scale;
          gpu::store_as(out.at(rank, column), out.dtype, sums);
        }
        sums = {};
      }
    }
    if (level.next_partials == nullptr) return;
    if (active && unclosed != 0)
      gpu::store(level.next_sums.at(2 * span.row + 1, column), gpu::pack<float>(sums));

    uint32_t described = gpu::lane() == 0 ? carried : unclosed;
    const bool exists = described != 0;
    const int32_t rank = vendor::shuffle(own.rank, gpu::take_first(described));
    if (span.first == 0 && gpu::lane() < 2) {
      level.next_partials[2 * span.row + gpu::lane()] = {
          exists ? rank : -1, gpu::lane() == 1 && (chunk.opens & unclosed) != 0, gpu::lane() == 0};
    }
  });
}

void launch_level(const GradPlan& plan, const Level& level, const runtime::Stream& stream) {
  constexpr int kWide = 4;  // so that an fp32 sum is one store
  const bool wide = gpu::divide_into(kWide, plan.width, level.terms, plan.grad_rows);
  const gpu::Spans spans(plan.width / (wide ? kWide : 1), kWarp);
  const gpu::Grid grid = gpu::grid_for_tasks(spans.tasks(ceil_div(level.count, kWarp)), stream);
  with_activation_type(level.terms.dtype, [&]<class T>(T) {
    gpu::launch(wide ? sum_chunks<T, kWide> : sum_chunks<T, 1>, grid, stream, level, plan.grad_rows,
                plan.scale, spans);
  });
}

}  // namespace

void launch_sum_runs(const GradPlan& plan, const SortedIds& sorted, const PartialSums& partial,
                     const runtime::Stream& stream) {
  Level level{static_cast<int32_t>(plan.ids.count), plan.grad, sorted, nullptr, {}, nullptr};
  for (int turn = 0; level.count > 0 && plan.width > 0; turn ^= 1) {
    const auto left = static_cast<int32_t>(PartialSums::left_by(level.count));
    const int64_t pitch = partial.pitch * static_cast<int64_t>(sizeof(float));
    level.next_sums = {
        reinterpret_cast<char*>(partial.sums[turn]), {pitch, sizeof(float)}, DType::float32};
    level.next_partials = left > 0 ? partial.partials[turn] : nullptr;
    launch_level(plan, level, stream);

    level.count = left;
    level.partials = level.next_partials;
    level.terms = FlatRows::of(level.next_sums);
  }
}

}  // namespace seamops::engram
