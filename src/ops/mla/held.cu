// The main kernel, which holds aligned 16-bit rows in registers. Its blocks have three jobs, in
// this order. A warp takes a whole row where there may be a norm or a block scale: each token's KV,
// and Q's heads if they are normed. Otherwise a thread takes the same vector of a few Q heads,
// which share their angles, and in place only the tails are touched. The last blocks check the
// indices.
#include <bit>

#include "gpu/launch.cuh"
#include "gpu/quantize.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/mla/forms.h"
#include "ops/mla/vectors.cuh"

namespace seamops::mla {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kSlots = 3;  // vectors of a whole row that a lane holds
constexpr int kHeads = 4;  // of Q, whose vectors a thread has in flight
constexpr int kWarpWidth = kWarp * kVector;

// One token's store of codes and scales.
class CodeWriter {
 public:
  SEAMOPS_DEVICE CodeWriter(const Store& store, int block_bits, Place place)
      : store_(store),
        block_bits_(block_bits),
        scales_(store.scales.at(place.block, place.row)),
        given_(store.load_given_scale()) {}

  // The whole warp makes the call, and lanes that are not `active` store nothing.
  SEAMOPS_DEVICE gpu::Packed<uint8_t> quantize(const Floats<>& x, int column, bool active) const {
    const int lanes = (1 << block_bits_) / kVector;
    return gpu::quantize_vector<gpu::Formats::native>(
        store_.quantizer, {store_.quantizer.rule, given_}, x,
        [&](float amax) {
          amax = active ? amax : 0;
#pragma unroll
          for (int mask = 1; mask < kWarp; mask *= 2) {
            if (mask < lanes) amax = gpu::larger_magnitude(amax, vendor::shuffle_xor(amax, mask));
          }
          return amax;
        },
        [&](uint32_t scale) {
          char* const address = scales_ + (column >> block_bits_) * store_.scales.stride[2];
          if (active && (lane() & (lanes - 1)) == 0) store_.quantizer.store_scale(address, scale);
        });
  }

 private:
  const Store& store_;
  int block_bits_;
  char* scales_;
  float given_;
};

// Lane i holds vectors i, i + 32 and i + 64, of which at most one is in the tail.
template <class T>
SEAMOPS_DEVICE void run_row(const Plan& plan, const Tiling& tiling, const Rows& rows, uint32_t t,
                            uint32_t head) {
  const Turn& turn = plan.turn;
  const auto column_of = [](int slot) { return slot * kWarpWidth + lane() * kVector; };
  const char* const source = rows.source.at(t, head);
  const int tail_offset = (column_of(0) - rows.front_width) & (kWarpWidth - 1);
  const bool turns = tail_offset < 2 * turn.pairs;
  gpu::await_predecessor();

  gpu::Packed<T> packed[kSlots] = {};
  FetchedVector gammas[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const Columns from(column_of(slot), rows, turn, turn.reads_adjacent);
    if (column_of(slot) < rows.width) packed[slot] = from.load<T>(source);
    if (column_of(slot) < rows.normed && rows.gamma)
      gammas[slot] = {rows.gamma.data, rows.gamma.dtype, from.first, from.second};
  }
  const Token token = plan.tokens.locate(t);
  const Place place = plan.place_of(rows, t, token);
  if (place.row < 0) return;
  const FetchedVector angles = turns ? fetch_angles(turn, token, tail_offset) : FetchedVector{};
  const CodeWriter writer(plan.store, tiling.block_bits, place);

  float factor = 1;
  if (rows.normed > 0) {
    float squares = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (column_of(slot) >= rows.normed) continue;
      for (const float value : gpu::unpack(packed[slot]).value)
        squares = fmaf(value, value, squares);
    }
    factor = inverse_rms(rows.norm, squares);
  }

  char* const front = rows.front.at(place.block, place.row, head);
  char* const tail = rows.tail.at(place.block, place.row, head);
  // As values, since choosing between references would move a pinned plan out of registers.
  const bool front_is_copy = rows.front.is_copy;
  const bool tail_is_copy = rows.tail.is_copy;
  const DType front_type = rows.front.dtype;
  const DType tail_type = rows.tail.dtype;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    if (slot * kWarpWidth >= rows.width) break;
    const int column = column_of(slot);
    const bool in_tail = column >= rows.front_width;
    Floats<> x = gpu::unpack(packed[slot]);
    if (column < rows.normed) {
      x *= factor;
      if (rows.gamma) {
        const Floats<> gamma = gammas[slot].values(rows.gamma.dtype);
#pragma unroll
        for (int i = 0; i < kVector; ++i) x[i] *= gamma[i];
      }
    }
    if (in_tail && turns && column < rows.width)
      x = turned(x, turn, angles.values(turn.table.dtype));

    Columns to(column, rows, turn, turn.writes_adjacent);
    if (in_tail) to.first -= rows.front_width, to.second -= rows.front_width;
    char* const row = in_tail ? tail : front;
    if (slot * kWarpWidth < rows.quantized) {
      const bool is_coded = column < rows.quantized;
      const gpu::Packed<uint8_t> codes = writer.quantize(x, column, is_coded);
      if (is_coded && plan.store.quantizer.format.is_fp4) {
        gpu::store_codes(row, to.first, codes, code_format(DType::e2m1x2));
      } else if (is_coded) {
        to.store(row, codes);
      }
    }
    if (column >= rows.quantized && column < rows.width) {
      const bool is_copy = in_tail ? tail_is_copy : front_is_copy;
      to.store(row, is_copy ? packed[slot]
                    : (in_tail ? tail_type : front_type) == DType::bfloat16
                        ? bit_cast<gpu::Packed<T>>(gpu::pack<BFloat16>(x))
                        : bit_cast<gpu::Packed<T>>(gpu::pack<Float16>(x)));
    }
  }
  if (rows.paged) zero_spare_scales(plan.store, place);
}

template <class T>
SEAMOPS_DEVICE void run_q_vectors(const Plan& plan, const Tiling& tiling, uint32_t thread) {
  const Rows& q = plan.rows[Plan::kQ];
  const Turn& turn = plan.turn;
  const auto [batch, vector] = tiling.vectors.divide(thread);
  const auto [t, first_head] = tiling.batches.divide(batch);
  if (t >= plan.tokens.count) return;
  const auto step = static_cast<int>(tiling.batches.value());
  const int heads_left = q.heads - static_cast<int>(first_head);
  const int column = tiling.first_column + static_cast<int>(vector) * kVector;
  const Columns from(column, q, turn, turn.reads_adjacent);
  const Columns to(column, q, turn, turn.writes_adjacent);
  const char* const source = q.source.at(t, first_head);
  char* const out = q.front.at(0, t, first_head);
  gpu::await_predecessor();

  gpu::Packed<T> packed[kHeads] = {};
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (i * step < heads_left) packed[i] = from.load<T>(source + i * step * q.source.stride[1]);
  }
  if (column >= q.front_width) {
    const Floats<> angles =
        fetch_angles(turn, plan.tokens.locate(t), column - q.front_width).values(turn.table.dtype);
#pragma unroll
    for (gpu::Packed<T>& each : packed)
      each = gpu::pack<T>(turned(gpu::unpack(each), turn, angles));
  }
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (i * step < heads_left) to.store(out + i * step * q.front.stride[2], packed[i]);
  }
}

// A pinned plan is in registers, where only a constant can pick Q's rows or KV's.
template <class T, bool kIsPinned>
SEAMOPS_DEVICE void run_block(const Plan& plan, const Tiling& tiling, const FaultSink& faults) {
  if (__builtin_expect(blockIdx.x >= tiling.blocks, 0)) {
    gpu::await_predecessor();
    return attention::record_faults(plan.tokens, faults, blockIdx.x - tiling.blocks,
                                    gridDim.x - tiling.blocks);
  }
  if (blockIdx.x >= tiling.row_blocks)
    return run_q_vectors<T>(plan, tiling,
                            (blockIdx.x - tiling.row_blocks) * kThreads + threadIdx.x);
  const bool is_q = blockIdx.x >= tiling.kv_blocks;
  const uint32_t row = (blockIdx.x - (is_q ? tiling.kv_blocks : 0)) * kWarps + gpu::warp();
  const auto [t, head] = is_q ? tiling.heads.divide(row) : Divisor::Result{row, 0};
  if (t >= plan.tokens.count) return;
  if (!kIsPinned) return run_row<T>(plan, tiling, plan.rows[is_q ? Plan::kQ : Plan::kKv], t, head);
  if (!is_q) return run_row<T>(plan, tiling, plan.rows[Plan::kKv], t, 0);
  run_row<T>(plan, tiling, plan.rows[Plan::kQ], t, head);
}

// With eight blocks on an SM, registers spill.
template <class T>
__global__ SEAMOPS_LAUNCH_BOUNDS(kThreads, 7) void held_rows(const SEAMOPS_GRID_CONSTANT Plan plan,
                                                             const
                                                             SEAMOPS_GRID_CONSTANT Tiling tiling,
                                                             FaultSink faults) {
  gpu::warm_up(plan);
  run_block<T, false>(plan, tiling, faults);
}

template <int kForm>
__global__ SEAMOPS_LAUNCH_BOUNDS(kThreads,
                                 12) void pinned_rows(const SEAMOPS_GRID_CONSTANT Plan given_plan,
                                                      const
                                                      SEAMOPS_GRID_CONSTANT Tiling given_tiling,
                                                      FaultSink faults) {
  Plan plan = given_plan;
  Tiling tiling = given_tiling;
  pin<kForm>(plan, tiling);
  run_block<BFloat16, true>(plan, tiling, faults);
}

// ---- Which calls it takes ----

bool fits(const Destination& to, int width, const Store& store) {
  const int bytes = size_of(to.dtype);
  const int per_byte = bytes == 1 ? store.quantizer.format.codes_per_byte() : 1;
  return width == 0 || (bytes <= 2 && to.rows_align_to(bytes * kVector / per_byte));
}

bool fits(const Rows& rows, const Plan& plan, bool is_held_whole) {
  if (rows.heads == 0) return true;
  const int tail = rows.width - rows.front_width;
  // In place, a thread would overwrite what another is still to read.
  const bool moves = plan.turn.reads_adjacent != plan.turn.writes_adjacent;
  return rows.front_width % kVector == 0 && tail % kVector == 0 && !(rows.in_place && moves) &&
         (!is_held_whole || rows.width <= kSlots * kWarpWidth) && rows.source.rows_align_to(16) &&
         (!rows.gamma || rows.gamma.is_vectors) && fits(rows.front, rows.front_width, plan.store) &&
         fits(rows.tail, tail, plan.store);
}

// A block has to be the vectors of some neighbouring lanes.
bool fits_store(const Plan& plan, const runtime::DeviceProperties& device) {
  const Store& store = plan.store;
  const Rows& kv = plan.rows[Plan::kKv];
  const bool has_scales = store.quantizer.rule != ScaleRule::fixed;
  const bool codes_are_apart = kv.quantized > kv.front_width && !plan.turn.writes_adjacent;
  if (codes_are_apart && (has_scales || store.quantizer.format.is_fp4)) return false;
  const auto block = static_cast<unsigned>(store.block);
  return gpu::is_native(store.quantizer.dtype, device) &&
         (!has_scales || (std::has_single_bit(block) && block >= kVector && block <= kWarpWidth));
}

using Kernel = void (*)(Plan, Tiling, FaultSink);

template <int kForm = 0>
Kernel kernel_for(const Plan& plan, const Tiling& tiling) {
  if constexpr (kForm < std::size(kForms)) {
    Plan pinned_plan = plan;
    Tiling pinned_tiling = tiling;
    return pin<kForm>(pinned_plan, pinned_tiling) ? pinned_rows<kForm>
                                                  : kernel_for<kForm + 1>(plan, tiling);
  } else {
    const bool is_bf16 = plan.rows[Plan::kKv].source.dtype == DType::bfloat16;
    return is_bf16 ? held_rows<BFloat16> : held_rows<Float16>;
  }
}

}  // namespace

bool try_launch_held(const Plan& plan, const runtime::Stream& stream, FaultSink faults) {
  const Rows& kv = plan.rows[Plan::kKv];
  const Rows& q = plan.rows[Plan::kQ];
  const Turn& turn = plan.turn;
  const bool table_fits =
      !turn.table || (attention::is_vectors(turn.table) && 2 * turn.pairs <= kWarpWidth);
  if (size_of(kv.source.dtype) != 2 || !table_fits || !fits(kv, plan, true) ||
      !fits(q, plan, q.normed > 0) || !fits_store(plan, runtime::properties(stream.device()))) {
    return false;
  }
  const int64_t tokens = plan.tokens.count;
  if (tokens >= Divisor::kLimit) return false;
  const int first_column = q.in_place ? q.front_width : 0;
  const int batches = q.normed > 0 ? 0 : ceil_div(q.heads, kHeads);
  const int vectors = (q.width - first_column) / kVector;
  const int64_t kv_blocks = ceil_div<int64_t>(tokens, kWarps);
  const int64_t row_blocks =
      kv_blocks + (q.normed > 0 ? ceil_div<int64_t>(tokens * q.heads, kWarps) : 0);
  const int64_t blocks = row_blocks + ceil_div<int64_t>(tokens * batches * vectors, kThreads);
  const gpu::Grid grid{blocks + ceil_div<int64_t>(plan.tokens.check_count(), kThreads), kThreads};
  if (grid.blocks > gpu::kMaxBlocks) return false;

  const Tiling tiling{
      .kv_blocks = static_cast<uint32_t>(kv_blocks),
      .row_blocks = static_cast<uint32_t>(row_blocks),
      .blocks = static_cast<uint32_t>(blocks),
      .heads = Divisor(greater(q.heads, 1)),
      .batches = Divisor(greater(batches, 1)),
      .vectors = Divisor(greater(vectors, 1)),
      .first_column = first_column,
      .block_bits = std::countr_zero(static_cast<unsigned>(greater(plan.store.block, 1)))};
  gpu::launch(kernel_for(plan, tiling), grid, stream, plan, tiling, faults);
  return true;
}

}  // namespace seamops::mla
