// The last step for a head: scaling, rounding and the store. The head is spread over kLanes lanes
// with kChunks chunks of kCount elements each. Neighbouring lanes hold one MX block in each chunk.
#pragma once

#include <type_traits>

#include "core/scaling.h"
#include "gpu/lane_group.cuh"
#include "gpu/quantise.cuh"
#include "ops/attention/plan.h"

namespace seamops::attention {

// Calls `body` with the scaling as a constant, so that a loop over heads does not branch on it.
template <class Body>
SEAMOPS_DEVICE void with_scaling(Scaling scaling, Body body) {
  using enum Scaling;
  if (scaling == none) return body(std::integral_constant<Scaling, none>{});
  if (scaling == per_head) return body(std::integral_constant<Scaling, per_head>{});
  if (scaling == fixed) return body(std::integral_constant<Scaling, fixed>{});
  if (scaling == mx) return body(std::integral_constant<Scaling, mx>{});
  body(std::integral_constant<Scaling, fixed_per_channel>{});
}

template <class T, int kLanes, int kChunks, int kCount = gpu::kChunk>
class HeadWriter {
 public:
  using Chunks = gpu::Floats<kCount>[kChunks];

  // Writes the heads `first_head`, then every `head_step`, as far as the part has them. `columns`
  // are where this lane's chunks start; an idle lane is not `active`.
  SEAMOPS_DEVICE HeadWriter(const Part& part, Place place, int first_head, int head_step,
                            const int (&columns)[kChunks], bool active,
                            gpu::LaneGroup<kLanes> group = {})
      : part_(part),
        columns_(columns),
        group_(group),
        active_(active),
        heads_left_(active && place.row >= 0 ? part.heads - first_head : 0),
        head_step_(head_step),
        out_(part.destination.at(place.block, place.row, first_head)),
        out_step_(head_step * part.destination.stride[2]) {
    if (part.scaling == Scaling::none) return;
    scale_ = part.scale.at(place.block, place.row, first_head);
    scale_step_ = head_step * part.scale.stride[2];
    if (part.scaling == Scaling::fixed) fetch_fixed_scale();
  }

  SEAMOPS_DEVICE void write_bits(const gpu::Packed<T, kCount> (&packed)[kChunks]) { store(packed); }

  // Writes x * factor.
  template <Scaling kScaling>
  SEAMOPS_DEVICE void write(Chunks& x, float factor) {
    if constexpr (kScaling == Scaling::per_head) factor *= find_head_scale(x, factor);
    multiply(x, factor);
    if constexpr (kScaling == Scaling::none) {
      gpu::Packed<T, kCount> packed[kChunks];
#pragma unroll
      for (int c = 0; c < kChunks; ++c) packed[c] = gpu::pack<T>(x[c]);
      store(packed);
    } else {
      if constexpr (kScaling == Scaling::mx) divide_by_block_scales(x);
      if constexpr (kScaling == Scaling::fixed) multiply(x, gpu::reciprocal(fixed_scale_));
      if constexpr (kScaling == Scaling::fixed_per_channel) divide_by_channel_scales(x);
      gpu::Packed<uint8_t, kCount> packed[kChunks];
      gpu::quantise(x, part_.destination.dtype, part_.format, packed);
      store(packed);
      scale_ += scale_step_;
      if constexpr (kScaling == Scaling::fixed) fetch_fixed_scale();
    }
  }

 private:
  SEAMOPS_DEVICE bool live() const { return heads_left_ > 0; }

  static SEAMOPS_DEVICE void multiply(Chunks& x, float factor) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) x[c] *= factor;
  }

  // Ahead of its use, so that no head waits for it.
  SEAMOPS_DEVICE void fetch_fixed_scale() {
    if (live()) fixed_scale_ = element_at<float>(scale_);
  }

  template <class Element>
  SEAMOPS_DEVICE void store(const gpu::Packed<Element, kCount> (&packed)[kChunks]) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (live()) gpu::store(out_ + columns_[c] * sizeof(Element), packed[c]);
    }
    heads_left_ -= head_step_;
    out_ += out_step_;
  }

  // Stores the scale of x * factor, and returns its reciprocal.
  SEAMOPS_DEVICE float find_head_scale(const Chunks& x, float factor) const {
    float amax = x[0].largest_magnitude();
#pragma unroll
    for (int c = 1; c < kChunks; ++c) amax = gpu::larger_magnitude(amax, x[c].largest_magnitude());
    amax = group_.largest_magnitude(active_ ? amax : 0);
    const float scale = amax_scale(amax * factor, part_.format);
    if (live() && columns_[0] == 0) element_at<float>(scale_) = scale;
    return gpu::reciprocal_of_normal(scale);
  }

  SEAMOPS_DEVICE void divide_by_block_scales(Chunks& x) const {
    constexpr int kBlockLanes = kMxBlock / kCount;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const float amax = gpu::group_largest_magnitude<kBlockLanes>(x[c].largest_magnitude());
      const uint8_t exponent = mx_exponent(amax, part_.format);
      const int64_t offset = static_cast<unsigned>(columns_[c]) / kMxBlock * part_.scale.stride[3];
      if (live() && threadIdx.x % kBlockLanes == 0) element_at<uint8_t>(scale_ + offset) = exponent;
      x[c] *= mx_reciprocal(exponent);
    }
  }

  SEAMOPS_DEVICE void divide_by_channel_scales(Chunks& x) const {
    if (!live()) return;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const auto scales =
          gpu::unpack(gpu::load<float, kCount>(scale_ + columns_[c] * sizeof(float)));
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[c][i] *= gpu::reciprocal(scales[i]);
    }
  }

  const Part& part_;
  const int (&columns_)[kChunks];
  gpu::LaneGroup<kLanes> group_;
  bool active_;
  int heads_left_;
  int head_step_;
  char* out_;
  int64_t out_step_;
  char* scale_ = nullptr;
  int64_t scale_step_ = 0;
  float fixed_scale_ = 1;
};

}  // namespace seamops::attention
