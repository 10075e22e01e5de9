// A warp takes a span of one token's columns, and the same span of a few rows. Half of its lanes
// find the token's rows, while the other half find which of those few are padding. Then each lane
// loads its pieces once and stores them to all the token's rows, and sends zeros the same way to
// the padding.
#include <bit>

#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "gpu/quantise.cuh"
#include "gpu/staging.cuh"
#include "gpu/tasks.cuh"
#include "ops/moe/dispatch.h"

namespace seamops::moe {
namespace {

using gpu::kWarp;
using gpu::Packed;

constexpr int kHalf = kWarp / 2;

// Some rows, each known to one of `lanes`.
struct Targets {
  uint32_t lanes;
  int64_t row;

  template <class Body>
  SEAMOPS_DEVICE void for_each(Body body) const {
    for (uint32_t left = lanes; left != 0;) body(vendor::shuffle(row, gpu::take_first(left)));
  }
};

// A *share* is a token, if there is one left, and `rows_each` rows.
struct Shares {
  gpu::Spans spans;
  int64_t tasks;
  int rows_each;
  int ahead;
  int bulk;

  Shares(const DispatchPlan& plan, const gpu::Spans& cut, const runtime::Stream& stream)
      : spans(cut),
        ahead(gpu::tune("AHEAD", 1) ? cut.rows_in_flight(stream) : 0),
        bulk(gpu::tune("BULK", 1)) {
    const int64_t shares = greater(plan.tokens, ceil_div<int64_t>(plan.rows(), kHalf));
    tasks = spans.tasks(shares);
    rows_each = static_cast<int>(ceil_div(plan.rows(), greater<int64_t>(shares, 1)));
  }
};

// Calls `send(token's row of x or null for zeros, span, targets)` until every row is written.
// `span_bytes` is 0 unless a span of x may be prefetched.
template <class Send>
SEAMOPS_DEVICE void for_each_share(const DispatchPlan& plan, const Shares& shares, int unit_bytes,
                                   const FaultSink& faults, Send send) {
  const Side side = gpu::lane() < kHalf ? kChoices : kRows;
  const int64_t entries_each = side == kChoices ? plan.top_k : shares.rows_each;
  const Links& links = plan.links[side];
  gpu::await_predecessor();
  gpu::with_own_task(shares.tasks, [&](int64_t task) {
    const gpu::Span span = shares.spans[task];
    const char* const x = plan.x.at(span.row);
    if (shares.bulk && unit_bytes > 0 && span.row < plan.tokens && span.count > 0 &&
        gpu::lane() == 0) {
      const int64_t start = span.first * unit_bytes;
      gpu::prefetch(x + start, lesser<int64_t>(int64_t{span.count} * unit_bytes,
                                               plan.width * plan.x.element_stride() - start));
    }
    if (const int64_t later = (span.row + shares.ahead) * entries_each;
        shares.ahead && span.first == 0 && later < links.count) {
      const auto [row, column] = links.width.divide(later);
      gpu::prefetch(links.table.at(row, column));
    }
    int64_t first = 0;
    do {
      const int64_t own = first + gpu::lane() % kHalf;
      const int64_t entry = span.row * entries_each + own;
      const bool present = own < entries_each && entry < links.count;
      const Link link = present ? plan.follow(side, entry) : Link{};
      if (link.fault && span.first == 0) gpu::record(faults, link.fault);
      const int64_t row = side == kChoices ? link.target : present && link.target < 0 ? entry : -1;
      const uint32_t lanes = vendor::ballot(row >= 0);
#pragma unroll 1
      for (int shift = 0; shift < kWarp; shift += kHalf) {
        const Targets targets{lanes & 0xffffU << shift, row};
        if (targets.lanes != 0) send(shift == 0 ? x : nullptr, span, targets);
      }
    } while ((first += kHalf) < plan.top_k);
  });
}

#ifndef TUNE_UNROLL
#define TUNE_UNROLL 4
#endif
constexpr int kUnroll = TUNE_UNROLL;

template <int kBytes>
__global__ __launch_bounds__(gpu::kTaskThreads) void copy_to_rows(
    const SEAMOPS_GRID_CONSTANT DispatchPlan plan, const SEAMOPS_GRID_CONSTANT Shares shares,
    int piece_elements, FaultSink faults) {
  const int64_t x_step = piece_elements * plan.x.element_stride();
  const int64_t out_step = piece_elements * plan.out.element_stride();
  for_each_share(plan, shares, kBytes == 16 && x_step == 16 ? 16 : 0, faults,
                 [&](const char* x, gpu::Span span, const Targets& targets) {
                   for (int done = 0; done < span.count; done += kUnroll * kWarp) {
                     const int64_t piece = span.first + done + gpu::lane();
                     const int left = span.count - done - gpu::lane();
                     Packed<uint8_t, kBytes> pieces[kUnroll] = {};
#pragma unroll
                     for (int i = 0; i < kUnroll; ++i) {
                       if (x != nullptr && i * kWarp < left)
                         pieces[i] = gpu::load<uint8_t, kBytes>(x + (piece + i * kWarp) * x_step);
                     }
                     targets.for_each([&](int64_t row) {
                       char* const out = plan.out.at(row) + piece * out_step;
#pragma unroll
                       for (int i = 0; i < kUnroll; ++i) {
                         if (i * kWarp < left) gpu::store(out + i * kWarp * out_step, pieces[i]);
                       }
                     });
                   }
                 });
}

// Here spans count blocks, and a team of lanes takes one. It reads the block twice, the second time
// from L1: for its largest magnitude, and to quantise it.
template <class T, int kCount>
__global__ __launch_bounds__(gpu::kTaskThreads) void quantise_to_rows(
    const SEAMOPS_GRID_CONSTANT DispatchPlan plan, const SEAMOPS_GRID_CONSTANT Shares shares,
    int team_bits, FaultSink faults) {
  const int team_lanes = 1 << team_bits;
  const int first_element = gpu::lane() % team_lanes * kCount;
  const int step = team_lanes * kCount;
  const int block_width = static_cast<int>(lesser(plan.block, plan.width));
  for_each_share(
      plan, shares, kCount > 1 ? block_width * static_cast<int>(sizeof(T)) : 0, faults,
      [&](const char* x, gpu::Span span, const Targets& targets) {
        for (int done = 0; done < span.count; done += kWarp >> team_bits) {
          const int in_span = done + (gpu::lane() >> team_bits);
          const int64_t block = span.first + in_span;
          const int64_t start = block * block_width;
          const int width = in_span < span.count
                                ? static_cast<int>(lesser<int64_t>(plan.width - start, block_width))
                                : 0;
          const auto read = [&](int i) {
            const bool present = x != nullptr && i < width;
            return gpu::unpack(present
                                   ? gpu::load<T, kCount>(x + (start + i) * plan.x.element_stride())
                                   : Packed<T, kCount>{});
          };

          float amax = 0;
          for (int i = first_element; i < width; i += step)
            amax = gpu::larger_magnitude(amax, read(i).largest_magnitude());
          for (int mask = team_lanes / 2; mask > 0; mask /= 2)
            amax = gpu::larger_magnitude(amax, vendor::shuffle_xor(amax, mask));
          const BlockScale scale(amax, plan);
          char* const scales = plan.scales.at(0, block);

          for (int i = first_element; i - first_element < block_width; i += step) {
            gpu::Floats<kCount> values = read(i);
            values *= scale.reciprocal;
            const Packed<uint8_t, kCount> bytes = gpu::quantise_e4m3(values, plan.format);
            char* const out = plan.out.at(0, start + i);
            targets.for_each([&](int64_t row) {
              if (i < width) gpu::store(out + row * plan.out.stride[0], bytes);
              if (i == 0 && width > 0)
                scale.store(scales + row * plan.scales.stride[0], plan.scales.dtype);
            });
          }
        }
      });
}

void launch_copy(const DispatchPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  const int elements = gpu::widest_piece(plan.x.dtype, plan.width, plan.x, plan.out);
  const auto spans =
      gpu::Spans::sharing(plan.tokens, plan.width / elements, kUnroll * kWarp, 1, stream);
  const Shares shares(plan, spans, stream);
  const gpu::Grid grid = gpu::grid_for_tasks(shares.tasks, stream);
  gpu::with_piece_bytes(elements * size_of(plan.x.dtype), [&]<int kBytes>() {
    gpu::launch(copy_to_rows<kBytes>, grid, stream, plan, shares, elements, faults);
  });
}

void launch_quantise(const DispatchPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  constexpr int kWide = 16;  // so that a store is 16 bytes
  const int64_t block_width = lesser(plan.block, plan.width);
  const bool wide = block_width % kWide == 0 &&
                    gpu::divide_into(kWide, plan.width, plan.x, plan.out) &&
                    gpu::quantises_chunks(plan.out.dtype, runtime::device(stream.device));
  const auto pieces = static_cast<uint32_t>(greater<int64_t>(block_width / (wide ? kWide : 1), 1));
  const int team_bits = lesser<int>(std::bit_width(pieces - 1), 5);
  const auto spans = gpu::Spans::sharing(plan.tokens, ceil_div(plan.width, plan.block),
                                         kWarp >> team_bits, 2, stream);
  const Shares shares(plan, spans, stream);
  const gpu::Grid grid = gpu::grid_for_tasks(shares.tasks, stream);
  with_activation_type(plan.x.dtype, [&]<class T>(T) {
    gpu::launch(wide ? quantise_to_rows<T, kWide> : quantise_to_rows<T, 1>, grid, stream, plan,
                shares, team_bits, faults);
  });
}

}  // namespace

void launch_dispatch(const DispatchPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  (plan.scales ? launch_quantise : launch_copy)(plan, stream, faults);
}

}  // namespace seamops::moe
