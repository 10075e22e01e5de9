// The group of lanes that a thread shares a row or a head with. Its size is either a compile-time
// power of two, as in lanes.cuh, or any number known only at run time (kAnyLanes), which leaves
// fewer lanes idle but reduces more slowly.
#pragma once

#include "gpu/lanes.cuh"

namespace seamops::gpu {

inline constexpr int kAnyLanes = 0;

template <int kLanes>
class Subwarp {
 public:
  Subwarp() = default;
  SEAMOPS_DEVICE explicit Subwarp(int /*lanes*/) {}

  SEAMOPS_DEVICE int per_warp() const { return kWarp / kLanes; }
  SEAMOPS_DEVICE int index() const { return static_cast<int>(threadIdx.x / kLanes); }
  SEAMOPS_DEVICE int rank() const { return static_cast<int>(threadIdx.x % kLanes); }

  SEAMOPS_DEVICE float sum(float value) const { return subwarp_sum<kLanes>(value); }
  SEAMOPS_DEVICE float largest_magnitude(float value) const {
    return subwarp_largest_magnitude<kLanes>(value);
  }
};

// The lanes that a warp has left over join its last subwarp, with ranks past the subwarp's size.
// What they give to a reduction is ignored.
template <>
class Subwarp<kAnyLanes> {
 public:
  SEAMOPS_DEVICE explicit Subwarp(int lanes)
      : lanes_(lanes), per_warp_(kWarp / lanes), in_warp_(lesser(lane() / lanes, per_warp_ - 1)) {}

  SEAMOPS_DEVICE int per_warp() const { return per_warp_; }
  SEAMOPS_DEVICE int index() const {
    return static_cast<int>(threadIdx.x / kWarp) * per_warp_ + in_warp_;
  }
  SEAMOPS_DEVICE int rank() const { return lane() - in_warp_ * lanes_; }

  SEAMOPS_DEVICE float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  SEAMOPS_DEVICE float largest_magnitude(float value) const {
    return reduce(value, [](float a, float b) { return larger_magnitude(a, b); });
  }

 private:
  // Each lane gathers lanes after it, so the first has them all. The order is that of lanes.cuh.
  template <class Combine>
  SEAMOPS_DEVICE float reduce(float value, Combine combine) const {
    const int lanes_from_here = lanes_ - rank();
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) {
      if (step >= lanes_) continue;
      const float later = vendor::shuffle(value, lane() + step);
      if (step < lanes_from_here) value = combine(value, later);
    }
    return vendor::shuffle(value, in_warp_ * lanes_);
  }

  int lanes_;
  int per_warp_;
  int in_warp_;
};

}  // namespace seamops::gpu
