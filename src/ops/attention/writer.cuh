// The last step for a head: scaling, rounding and the store. The head is spread over kLanes lanes
// with kChunks chunks each, and each four lanes hold one MX block in each of their chunks.
#pragma once

#include "core/scaling.h"
#include "gpu/chunk.cuh"
#include "ops/attention/plan.h"

namespace seamops::attention {

template <class T, int kLanes, int kChunks>
class HeadWriter {
 public:
  // Writes the heads `first_head`, then every `head_step`, as far as the part has them. `columns`
  // are where this lane's chunks start; an idle lane is not `active`.
  SEAMOPS_DEVICE HeadWriter(const Part& part, int first_head, int head_step,
                            const int (&columns)[kChunks], bool active)
      : part_(part), columns_(columns), head_(first_head), head_step_(head_step), active_(active) {
    fetch_fixed_scale();
  }

  SEAMOPS_DEVICE void aim(Place place) {
    out_ = part_.destination.at(place.block, place.row, head_);
    scale_ = part_.scale.at(place.block, place.row, head_);
    end_head_ = active_ && place.row >= 0 ? part_.heads : 0;
  }

  SEAMOPS_DEVICE void write_bits(const gpu::Packed<T> (&packed)[kChunks]) {
    store(packed);
    advance();
  }

  SEAMOPS_DEVICE void write(gpu::Floats<> (&x)[kChunks]) {
    if (part_.scaling == Scaling::none) {
      gpu::Packed<T> packed[kChunks];
#pragma unroll
      for (int c = 0; c < kChunks; ++c) packed[c] = gpu::pack<T>(x[c]);
      store(packed);
    } else {
      divide_by_scales(x);
      gpu::Packed<uint8_t> packed[kChunks];
      gpu::quantise(x, part_.destination.dtype, part_.format, packed);
      store(packed);
    }
    advance();
    fetch_fixed_scale();
  }

 private:
  SEAMOPS_DEVICE bool live() const { return head_ < end_head_; }

  SEAMOPS_DEVICE void advance() {
    head_ += head_step_;
    out_ += head_step_ * part_.destination.stride[2];
    scale_ += head_step_ * part_.scale.stride[2];
  }

  // Ahead of its use, so that no head waits for it.
  SEAMOPS_DEVICE void fetch_fixed_scale() {
    if (part_.scaling == Scaling::fixed && head_ < part_.heads) {
      fixed_scale_ = element_at<float>(part_.scale.at(0, 0, head_));
    }
  }

  template <class Element>
  SEAMOPS_DEVICE void store(const gpu::Packed<Element> (&packed)[kChunks]) const {
    if (!live()) return;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) gpu::store(out_ + columns_[c] * sizeof(Element), packed[c]);
  }

  SEAMOPS_DEVICE void divide_by_scales(gpu::Floats<> (&x)[kChunks]) const {
    if (part_.scaling == Scaling::mx) return divide_by_block_scales(x);
    if (part_.scaling == Scaling::fixed_per_channel) return divide_by_channel_scales(x);
    const float scale = part_.scaling == Scaling::per_head ? find_head_scale(x) : fixed_scale_;
    const float factor = gpu::reciprocal(scale);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) x[c] *= factor;
  }

  SEAMOPS_DEVICE float find_head_scale(const gpu::Floats<> (&x)[kChunks]) const {
    float amax = x[0].largest_magnitude();
#pragma unroll
    for (int c = 1; c < kChunks; ++c) amax = gpu::larger_magnitude(amax, x[c].largest_magnitude());
    amax = gpu::group_largest_magnitude<kLanes>(active_ ? amax : 0);
    const float scale = amax_scale(amax, part_.format);
    if (live() && columns_[0] == 0) element_at<float>(scale_) = scale;
    return scale;
  }

  SEAMOPS_DEVICE void divide_by_block_scales(gpu::Floats<> (&x)[kChunks]) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const float amax =
          gpu::group_largest_magnitude<kMxBlock / gpu::kChunk>(x[c].largest_magnitude());
      const uint8_t exponent = mx_exponent(amax, part_.format);
      if (live() && columns_[c] % kMxBlock == 0) {
        element_at<uint8_t>(scale_ + columns_[c] / kMxBlock * part_.scale.stride[3]) = exponent;
      }
      x[c] *= mx_reciprocal(exponent);
    }
  }

  SEAMOPS_DEVICE void divide_by_channel_scales(gpu::Floats<> (&x)[kChunks]) const {
    if (!live()) return;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const auto scales = gpu::unpack(gpu::load<float>(scale_ + columns_[c] * sizeof(float)));
#pragma unroll
      for (int i = 0; i < gpu::kChunk; ++i) x[c][i] *= gpu::reciprocal(scales[i]);
    }
  }

  const Part& part_;
  const int (&columns_)[kChunks];
  int head_;
  int head_step_;
  bool active_;
  int end_head_ = 0;
  char* out_ = nullptr;
  char* scale_ = nullptr;
  float fixed_scale_ = 1;
};

}  // namespace seamops::attention
