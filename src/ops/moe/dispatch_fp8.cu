// Dispatch to fp8, shared out as shares.cuh says. With aligned rows a span is quantised in shared
// memory and sent from there. Otherwise each byte is stored by itself.
#include <bit>

#include "gpu/quantise.cuh"
#include "gpu/staging.cuh"
#include "ops/moe/shares.cuh"

namespace seamops::moe {
namespace {

// Here spans count blocks, and a team of lanes takes one block at a time.
template <class T, int kCount>
class Team {
 public:
  SEAMOPS_DEVICE Team(const DispatchPlan& plan, int lane_bits)
      : plan_(plan),
        lane_bits_(lane_bits),
        block_width_(static_cast<int>(lesser(plan.block, plan.width))) {}

  // Calls `on_scale(block, scale)` and `on_bytes(column, bytes)`, both counted from the span's
  // start, with the whole warp in step. A lane with nothing to give has a negative number. `x` is
  // null for zeros.
  template <class OnScale, class OnBytes>
  SEAMOPS_DEVICE void quantise(const char* x, const gpu::Span& span, OnScale on_scale,
                               OnBytes on_bytes) const {
    const int lanes = 1 << lane_bits_;
    const int own = (gpu::lane() & (lanes - 1)) * kCount;
    const auto span_width = static_cast<int>(
        lesser<int64_t>(plan_.width - span.first * block_width_, span.count * block_width_));
    for (int done = 0; done < span.count; done += kWarp >> lane_bits_) {
      const int block = done + (gpu::lane() >> lane_bits_);
      const int start = block * block_width_;
      const int width = lesser(span_width - start, block_width_);
      const auto read = [&](int i) {
        const bool present = x != nullptr && i < width;
        return gpu::unpack(present
                               ? gpu::load<T, kCount>(x + (start + i) / kCount *
                                                              gpu::piece_stride<T, kCount>(plan_.x))
                               : Packed<T, kCount>{});
      };
      gpu::Floats<kCount> values = read(own);
      float amax = values.largest_magnitude();
      for (int i = own + lanes * kCount; i < width; i += lanes * kCount)
        amax = gpu::larger_magnitude(amax, read(i).largest_magnitude());
      for (int mask = lanes / 2; mask > 0; mask /= 2)
        amax = gpu::larger_magnitude(amax, vendor::shuffle_xor(amax, mask));
      const BlockScale scale(amax, plan_);
      on_scale(own == 0 && width > 0 ? block : -1, scale);
      for (int i = own; i - own < block_width_; i += lanes * kCount) {
        if (i > own) values = read(i);
        values *= scale.reciprocal;
        on_bytes(i < width ? start + i : -1, gpu::quantise_e4m3(values, plan_.format));
      }
    }
  }

 private:
  const DispatchPlan& plan_;
  int lane_bits_;
  int block_width_;
};

template <class T>
__global__ __launch_bounds__(gpu::kTaskThreads) void quantise_to_rows(
    const SEAMOPS_GRID_CONSTANT DispatchPlan plan, Shares shares, int team_bits, FaultSink faults) {
  gpu::await_predecessor();
  gpu::with_own_task(shares.tasks, [&](int64_t task) {
    const gpu::Span span = shares.spans[task];
    const int64_t first = span.first * plan.block;
    shares.for_each_targets(plan, span, faults, [&](const Targets& targets, bool is_padding) {
      const auto on_scale = [&](int block, const BlockScale& scale) {
        targets.for_each([&](int64_t row) {
          if (block >= 0) scale.store(plan.scales.at(row, span.first + block), plan.scales.dtype);
        });
      };
      const auto on_bytes = [&](int column, const Packed<uint8_t, 1>& byte) {
        targets.for_each([&](int64_t row) {
          if (column >= 0) gpu::store(plan.out.at(row, first + column), byte);
        });
      };
      Team<T, 1>(plan, team_bits)
          .quantise(is_padding ? nullptr : plan.x.at(span.row, first), span, on_scale, on_bytes);
    });
  });
}

// The stage has the span as it was read, then its bytes, then its scales, of which there are at
// most 32.
template <class T>
__global__ __launch_bounds__(gpu::kTaskThreads) void quantise_and_broadcast(
    const SEAMOPS_GRID_CONSTANT DispatchPlan plan, Shares shares, int team_bits, int stage_width,
    FaultSink faults) {
  char* const read = gpu::shared_memory() +
                     gpu::warp() * (stage_width * (sizeof(T) + 1) + kWarp * sizeof(BlockScale));
  char* const bytes = read + stage_width * sizeof(T);
  auto* const scales = reinterpret_cast<BlockScale*>(bytes + stage_width);
  gpu::with_own_task(shares.tasks, [&](int64_t task) {
    const gpu::Span span = shares.spans[task];
    const int64_t first = span.first * plan.block;
    const auto width = static_cast<int>(lesser(plan.width - first, span.count * plan.block));
    gpu::await_predecessor();
    if (const char* x = plan.x.at(span.row, first); span.row < plan.tokens) {
      for (int offset = gpu::lane() * 16; offset < width * static_cast<int>(sizeof(T));
           offset += kWarp * 16) {
        gpu::start_copy<16>(read + offset, x + offset);
      }
    }
    shares.for_each_targets(plan, span, faults, [&](const Targets& targets, bool is_padding) {
      gpu::await_copies();
      vendor::sync_wave();
      const auto on_scale = [&](int block, const BlockScale& scale) {
        if (block >= 0) scales[block] = scale;
      };
      const auto on_bytes = [&](int column, const Packed<uint8_t, 16>& piece) {
        if (column >= 0) gpu::store(bytes + column, piece);
      };
      Team<T, 16>(plan, team_bits).quantise(is_padding ? nullptr : read, span, on_scale, on_bytes);
      const gpu::Broadcast broadcast(bytes, width);
      const BlockScale own = scales[lesser(gpu::lane(), span.count - 1)];
      targets.for_each([&](int64_t row) {
        if (gpu::lane() < span.count)
          own.store(plan.scales.at(row, span.first + gpu::lane()), plan.scales.dtype);
      });
      broadcast.send(targets.lanes, plan.out.at(targets.row, first));
    });
    gpu::await_copies();
  });
}

template <class T>
void launch_quantise(const DispatchPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  constexpr int64_t kUsualStaged = 2048;
  constexpr int64_t kWidestStaged = 8192;
  const int64_t block_width = greater<int64_t>(lesser(plan.block, plan.width), 1);
  const int64_t blocks = ceil_div(plan.width, plan.block);
  const auto team_bits = [&](int piece) {
    return lesser<int>(std::bit_width<uint32_t>(block_width / piece - 1), 5);
  };
  if (block_width % 16 != 0 || block_width > kWidestStaged ||
      !gpu::divide_into(16, plan.width, plan.x, plan.out) ||
      !gpu::quantises_chunks(plan.out.dtype, runtime::properties(stream.device()))) {
    const Shares shares(plan, {blocks, kWarp >> team_bits(1)});
    return gpu::launch(quantise_to_rows<T>, gpu::grid_for_tasks(shares.tasks, stream), stream, plan,
                       shares, team_bits(1), faults);
  }
  if (try_launch_narrow_fp8(plan, stream, faults)) return;
  const int at_once = kWarp >> team_bits(16);
  const int64_t most =
      lesser<int64_t>(greater<int64_t>(kUsualStaged / block_width, at_once), kWarp);
  const int length = span_length(plan, blocks, block_width * sizeof(T), at_once, most, stream);
  const auto stage_width = static_cast<int>(length * block_width);
  const Shares shares(plan, {blocks, length});
  gpu::Grid grid =
      gpu::grid_for_tasks(shares.tasks, stream, stage_width > kUsualStaged ? 1 : gpu::kTaskWarps);
  grid.shared_bytes =
      (stage_width * (sizeof(T) + 1) + kWarp * sizeof(BlockScale)) * (grid.threads / kWarp);
  gpu::launch(quantise_and_broadcast<T>, grid, stream, plan, shares, team_bits(16), stage_width,
              faults);
}

}  // namespace

void launch_dispatch_fp8(const DispatchPlan& plan, const runtime::Stream& stream,
                         FaultSink faults) {
  with_activation_type(plan.x.dtype, [&]<class T>(T) { launch_quantise<T>(plan, stream, faults); });
}

}  // namespace seamops::moe
