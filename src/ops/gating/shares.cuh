// How gate.cu spreads a token over a warp. A lane's *share* is some consecutive experts of one
// group, each in a *slot* of its registers.
#pragma once

#include <bit>

#include "ops/gating/warp.cuh"

namespace seamops::gating {

inline constexpr int kQuad = 4;  // the experts that a lane loads at once
inline constexpr int kMostSlots = 32;

using Quad = gpu::Packed<float, kQuad>;

// Each group has a subwarp.
constexpr int lane_bits_for(int groups) {
  return 5 - static_cast<int>(std::bit_width<uint32_t>(groups - 1));
}

inline int slots_for(const GatePlan& plan) {
  const int experts = ceil_div(plan.group_size, 1 << lane_bits_for(plan.groups));
  return static_cast<int>(std::bit_ceil<uint32_t>(greater(experts, kQuad)));
}

struct WarpPlan : GatePlan {
  int lane_bits;
  bool logits_are_quads;  // contiguous, and aligned to their size
  bool bias_is_quads;
};

// The kernel for any options.
template <int kSlotCount>
struct AnyRouter {
  static constexpr int kSlots = kSlotCount;
  static constexpr int kStep = 1;  // a share's size is a multiple of it

  static bool takes(const WarpPlan& plan) { return slots_for(plan) == kSlots; }
  static SEAMOPS_DEVICE void assume(WarpPlan& /*plan*/) {}
};

// The same kernel, and so the same bits, with the options of a common router as constants. That
// leaves it almost no branches. A softmax ranks its logits, and a sigmoid has an fp32 bias.
template <int kSlotCount, int kScoring, DType kLogits, int kGroups = 1>
struct CommonRouter {
  static constexpr int kSlots = kSlotCount;
  static constexpr int kStep = kQuad;
  static constexpr int kLaneBits = lane_bits_for(kGroups);
  static constexpr bool kHasBias = kScoring != SEAMOPS_SCORING_SOFTMAX;

  static bool takes(const WarpPlan& plan) {
    const bool ranks_alike =
        kHasBias ? plan.bias.dtype == DType::float32 && plan.bias_is_quads : plan.ranks_logits;
    return plan.scoring == kScoring && plan.logits.dtype == kLogits && plan.logits_are_quads &&
           plan.groups == kGroups && ranks_alike && slots_for(plan) == kSlots;
  }

  static SEAMOPS_DEVICE void assume(WarpPlan& plan) {
    plan.scoring = kScoring;
    plan.ranks_logits = !kHasBias;
    plan.logits.dtype = kLogits;
    plan.logits.stride[1] = kLogits == DType::float32 ? 4 : 2;
    plan.bias.dtype = kHasBias ? DType::float32 : DType::none;
    plan.bias.stride[0] = 4;
    plan.logits_are_quads = plan.bias_is_quads = true;
    plan.groups = kGroups;
    plan.lane_bits = kLaneBits;
  }
};

// Where a lane's experts are.
template <class Router>
struct Share {
  int group;
  int rank;  // in the group's subwarp
  int first;
  int count;  // kSlots or more means all the slots

  SEAMOPS_DEVICE Share(const WarpPlan& plan, int lane)
      : group(static_cast<int>(static_cast<unsigned>(lane) % kWarp >> plan.lane_bits)),
        rank(lane - (group << plan.lane_bits)),
        first(group * plan.group_size + rank * Router::kSlots),
        count(group < plan.groups ? plan.group_size - rank * Router::kSlots : 0) {}

  SEAMOPS_DEVICE bool has(int slot) const { return slot - slot % Router::kStep < count; }

  // A slot with no expert reads the row's first, so that no load needs a branch.
  SEAMOPS_DEVICE uint32_t column(int slot) const { return has(slot) ? first + slot : 0; }
};

// A word for each slot of each lane, in shared memory. Lanes alternate by quads, so no banks clash.
template <int kSlots>
struct Table {
  Quad quads[kSlots / kQuad][kWarp];

  SEAMOPS_DEVICE uint32_t& at(int lane, int slot) {
    return quads[static_cast<unsigned>(slot) / kQuad][lane]
        .word[static_cast<unsigned>(slot) % kQuad];
  }

  template <class Word>
  SEAMOPS_DEVICE void store(const Word (&words)[kSlots]) {
#pragma unroll
    for (int i = 0; i < kSlots / kQuad; ++i) {
      Quad quad;
#pragma unroll
      for (int j = 0; j < kQuad; ++j) quad.word[j] = bit_cast<uint32_t>(words[i * kQuad + j]);
      quads[i][gpu::lane()] = quad;
    }
  }
};

// A lane's share of a row of any float type. The constructor only issues the loads, so that the
// latencies of the logits and the bias overlap.
template <int kSlots>
class Fetched {
 public:
  Fetched() = default;

  // A row that is not in quads is gathered in `staging`.
  template <class Router>
  SEAMOPS_DEVICE Fetched(const View<1>& row, bool is_quads, const Share<Router>& share,
                         Table<kSlots>& staging)
      : dtype_(is_quads ? row.dtype : DType::float32) {
    if (!is_quads) {
#pragma unroll 1
      for (int slot = 0; slot < kSlots; ++slot)
        staging.at(gpu::lane(), slot) = bit_cast<uint32_t>(row.float_at(share.column(slot)));
#pragma unroll
      for (int i = 0; i < kQuads; ++i) quads_[i] = staging.quads[i][gpu::lane()];
    } else if (row.dtype == DType::float32) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        quads_[i] = gpu::load<float, kQuad>(row.data + share.column(i * kQuad) * sizeof(float));
    } else {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const auto narrow =
            gpu::load<BFloat16, kQuad>(row.data + share.column(i * kQuad) * sizeof(BFloat16));
        quads_[i].word[0] = narrow.word[0];
        quads_[i].word[1] = narrow.word[1];
      }
    }
  }

  SEAMOPS_DEVICE void unpack(float (&values)[kSlots]) const {
    with_activation_type(dtype_, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        gpu::Packed<T, kQuad> packed;
#pragma unroll
        for (int j = 0; j < static_cast<int>(sizeof(T)); ++j) packed.word[j] = quads_[i].word[j];
        const gpu::Floats<kQuad> quad = gpu::unpack(packed);
#pragma unroll
        for (int j = 0; j < kQuad; ++j) values[i * kQuad + j] = quad[j];
      }
    });
  }

 private:
  static constexpr int kQuads = kSlots / kQuad;

  Quad quads_[kQuads] = {};
  DType dtype_ = DType::float32;
};

}  // namespace seamops::gating
