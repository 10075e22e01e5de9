// A warp takes a span of one token's columns. Lane k finds the row of choice k; then each lane
// loads its pieces once and stores them to all those rows. After the tokens come tasks of 32 rows
// each, which send zeros the same way to the rows that are padding.
#include <bit>

#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "gpu/quantise.cuh"
#include "gpu/tasks.cuh"
#include "ops/moe/dispatch.h"

namespace seamops::moe {
namespace {

using gpu::kWarp;
using gpu::Packed;

// Up to 32 rows, each known to one lane.
class Targets {
 public:
  SEAMOPS_DEVICE explicit Targets(int64_t row) : row_(row), lanes_(vendor::ballot(row >= 0)) {}

  SEAMOPS_DEVICE explicit operator bool() const { return lanes_ != 0; }

  template <class Body>
  SEAMOPS_DEVICE void for_each(Body body) const {
    for (uint32_t lanes = lanes_; lanes != 0;) body(vendor::shuffle(row_, gpu::take_first(lanes)));
  }

 private:
  int64_t row_;
  uint32_t lanes_;
};

SEAMOPS_INLINE int64_t sources(const DispatchPlan& plan) {
  return plan.tokens + ceil_div<int64_t>(plan.rows, kWarp);
}

// Calls `send(token's row of x or null for zeros, span, targets)` until every row is written.
template <class Send>
SEAMOPS_DEVICE void for_each_source(const DispatchPlan& plan, const gpu::Spans& spans,
                                    const FaultSink& faults, Send send) {
  gpu::await_predecessor();
  gpu::for_each_task(spans.tasks(sources(plan)), [&](int64_t task) {
    const gpu::Span span = spans[task];
    const bool is_token = span.row < plan.tokens;
#pragma unroll 1
    for (int64_t first = 0; first < (is_token ? plan.top_k : 1); first += kWarp) {
      Link link;
      int64_t target = -1;
      if (is_token) {
        if (first + gpu::lane() < plan.top_k) link = plan.row_of(span.row, first + gpu::lane());
        target = link.target;
      } else if (const int64_t row = (span.row - plan.tokens) * kWarp + gpu::lane();
                 row < plan.rows) {
        link = plan.choice_of(row);
        target = link.target < 0 ? row : -1;
      }
      if (link.fault && span.first == 0) gpu::record(faults, link.fault);
      if (const Targets targets(target); targets)
        send(is_token ? plan.x.at(span.row) : nullptr, span, targets);
    }
  });
}

constexpr int kUnroll = 4;

template <int kBytes>
__global__ __launch_bounds__(gpu::kTaskThreads) void copy_to_rows(
    const SEAMOPS_GRID_CONSTANT DispatchPlan plan, gpu::Spans spans, int piece_elements,
    FaultSink faults) {
  const int64_t x_step = piece_elements * plan.x.element_stride();
  const int64_t out_step = piece_elements * plan.out.element_stride();
  for_each_source(plan, spans, faults, [&](const char* x, gpu::Span span, const Targets& targets) {
    for (int done = 0; done < span.count; done += kUnroll * kWarp) {
      const int64_t piece = span.first + done + gpu::lane();
      const int left = span.count - done - gpu::lane();
      Packed<uint8_t, kBytes> pieces[kUnroll] = {};
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (x != nullptr && i * kWarp < left)
          pieces[i] = gpu::load_once<uint8_t, kBytes>(x + (piece + i * kWarp) * x_step);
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
    const SEAMOPS_GRID_CONSTANT DispatchPlan plan, gpu::Spans spans, int team_bits,
    FaultSink faults) {
  const int team_lanes = 1 << team_bits;
  const int first_element = gpu::lane() % team_lanes * kCount;
  const int step = team_lanes * kCount;
  const int block_width = static_cast<int>(lesser(plan.block, plan.width));
  for_each_source(plan, spans, faults, [&](const char* x, gpu::Span span, const Targets& targets) {
    for (int done = 0; done < span.count; done += kWarp >> team_bits) {
      const int in_span = done + (gpu::lane() >> team_bits);
      const int64_t block = span.first + in_span;
      const int64_t start = block * block_width;
      const int width = in_span < span.count
                            ? static_cast<int>(lesser<int64_t>(plan.width - start, block_width))
                            : 0;
      const auto read = [&](int i) {
        const bool present = x != nullptr && i < width;
        return gpu::unpack(present ? gpu::load<T, kCount>(x + (start + i) * plan.x.element_stride())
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
  const gpu::Grid grid = gpu::grid_for_tasks(spans.tasks(sources(plan)), stream);
  gpu::with_piece_bytes(elements * size_of(plan.x.dtype), [&]<int kBytes>() {
    gpu::launch(copy_to_rows<kBytes>, grid, stream, plan, spans, elements, faults);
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
  const gpu::Grid grid = gpu::grid_for_tasks(spans.tasks(sources(plan)), stream);
  with_activation_type(plan.x.dtype, [&]<class T>(T) {
    gpu::launch(wide ? quantise_to_rows<T, kWide> : quantise_to_rows<T, 1>, grid, stream, plan,
                spans, team_bits, faults);
  });
}

}  // namespace

void launch_dispatch(const DispatchPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  (plan.scales ? launch_quantise : launch_copy)(plan, stream, faults);
}

}  // namespace seamops::moe
