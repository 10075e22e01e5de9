// A row in registers, where each tensor has an activation type of its own. Under autocast, for one,
// the residual is in fp32 and what is added to it is not. It serves formulas with no pairs of
// tensors and no quantised result.
#pragma once

#include "rows/gpu/held_threads.cuh"

namespace seamops::rows {

inline constexpr int kMixedSlots = 2;

template <int kColumnSums>
class MixedRow : public HeldThreads<kMixedSlots, kColumnSums, Fit::any> {
  using Base = HeldThreads<kMixedSlots, kColumnSums, Fit::any>;
  using Base::address_in, Base::is_own, Base::store_slots;
  using Base::column_, Base::group_, Base::layout_, Base::row_, Base::shape_, Base::step_;

 public:
  using Base::Base;
  using typename Base::At;
  using typename Base::Vector;

  SEAMOPS_DEVICE auto load(const FlatRows& tensor) const {
    const Share share = fetch(tensor.start_of(row_), tensor.dtype);
    // A kernel that sums columns has too few warps on an SM to hide its loads' latency, so it
    // prefetches its next row.
    const uint32_t next = row_ + static_cast<uint32_t>(layout_.workers);
    if (kColumnSums > 0 && tensor && next < static_cast<uint32_t>(shape_.rows)) {
      const auto stride = static_cast<int>(tensor.element_stride());
#pragma unroll
      for (int slot = 0; slot < kMixedSlots; ++slot) {
        if (is_own(slot))
          gpu::prefetch_to_l2(tensor.start_of(next) + (column_ + slot * step_) * stride);
      }
    }
    return [share, dtype = tensor.dtype](At) { return share.values(dtype); };
  }

  SEAMOPS_DEVICE auto load(const Weights& weights) const {
    return [this, &weights](At, auto use) {
      return use(fetch(weights.at(group_), weights.dtype).values(weights.dtype));
    };
  }

  SEAMOPS_DEVICE auto writer(const FlatRows& tensor) const {
    return [this, &tensor](At, const Vector& values) {
      if (tensor) store(tensor, values);
    };
  }

  template <class Expression>
  SEAMOPS_DEVICE auto keep(const FlatRows& tensor, Expression expression) const {
    return [values = store(tensor, expression(At{}))](At) { return values; };
  }

 private:
  struct Share {
    gpu::FetchedFloats<kVector> slots[kMixedSlots];

    SEAMOPS_DEVICE Vector values(DType dtype) const {
      return with_activation_type(dtype, [&]<class T>(T) {
        Vector all;
#pragma unroll
        for (int slot = 0; slot < kMixedSlots; ++slot)
          set_slot(all, slot, slots[slot].template values<T>());
        return all;
      });
    }
  };

  // Zeros for an absent tensor.
  SEAMOPS_DEVICE Share fetch(const char* row, DType dtype) const {
    Share share;
#pragma unroll
    for (int slot = 0; slot < kMixedSlots; ++slot) {
      if (dtype != DType::none && is_own(slot))
        share.slots[slot] = {row, column_ + slot * step_, dtype};
    }
    return share;
  }

  // Returns the values as they were rounded.
  SEAMOPS_DEVICE Vector store(const FlatRows& tensor, const Vector& values) const {
    return with_activation_type(tensor.dtype, [&]<class T>(T) {
      const auto packed = gpu::pack<T>(values);
      store_slots(address_in(tensor), step_ * sizeof(T), packed);
      return gpu::unpack(packed);
    });
  }
};

}  // namespace seamops::rows
