// A row held in registers, for a formula whose tensors all have the 16-bit type T. Values stay
// packed, as in memory, until the formula uses them. held_threads.cuh says which thread has which.
#pragma once

#include "gpu/quantize.cuh"
#include "gpu/staging.cuh"
#include "rows/gpu/held_threads.cuh"

namespace seamops::rows {

template <class T, int kSlots, int kColumnSums, int kStagedLoads,
          Fit kFit = kSlots == 1 ? Fit::small : Fit::any>
class HeldRow : public HeldThreads<kSlots, kColumnSums, kFit> {
  using Base = HeldThreads<kSlots, kColumnSums, kFit>;
  static constexpr bool kIsSmall = Base::kIsForSmallBatches;
  using Base::across_warps, Base::address_in, Base::is_first_turn, Base::is_own, Base::store_slots,
      Base::width;
  using Base::column_, Base::group_, Base::layout_, Base::rank_, Base::row_, Base::shape_,
      Base::step_;
  using Packed = gpu::Packed<T, kVector>;
  using Share = gpu::Packed<T, kSlots * kVector>;
  static constexpr int kStagePitch = kWarp * sizeof(Packed);

 public:
  using Base::Base;
  using Base::is_skipped;
  using typename Base::At;
  using typename Base::Vector;

  SEAMOPS_DEVICE void move_to(int64_t row, int64_t group) {
    Base::move_to(row, group);
    if constexpr (kStagedLoads > 0) {
      gpu::await_copies();
      loads_ = 0;
      const int free = stages_[0];
      stages_[0] = stages_[1];
      stages_[1] = free;
    }
  }

  SEAMOPS_DEVICE auto load(const FlatRows& tensor) {
    if constexpr (Base::kStaysInStage) {
      char* const own = next_stages();
      const auto fetch = [&](uint32_t row, char* stage) {
        if (!tensor || !exists(row)) return;
        start_staging(tensor, row, stage);
      };
      if (is_first_turn()) {
        fetch(row_, own + stages_[0]);
        gpu::await_copies();
      }
      fetch(next_row(), own + stages_[1]);
      return [this, &tensor, stage = own + stages_[0]](At) {
        return gpu::unpack(load_slots<T>(static_cast<bool>(tensor), stage, kStagePitch));
      };
    } else {
      return expression_of(kStagedLoads > 0
                               ? load_staged(tensor)
                               : load_share(tensor, address_in(tensor), step_ * sizeof(T)));
    }
  }

  SEAMOPS_DEVICE auto load(const Pair<FlatRows>& pair) const {
    const Addresses at = addresses_in(pair);
    Share first = load_share(pair.first, at.first, at.pitch);
    Share second = load_share(pair.second, at.second, at.pitch);
    if (__builtin_expect(at.is_interleaved, 0)) deinterleave(first, second);
    return [gate = expression_of(first), up = expression_of(second)](At) {
      return Pair<Vector>{gate(At{}), up(At{})};
    };
  }

  // Weights mostly hit L1, so they are loaded ahead of their use only for small batches, where the
  // latency of a single row counts.
  SEAMOPS_DEVICE auto load(const Weights& weights) const {
    const char* const start = weights.data + group_ * weights.stride[0];
    const bool is_early = kIsSmall && weights && weights.dtype != DType::float32;
    const Share early = load_slots<T>(is_early, start + column_ * sizeof(T), step_ * sizeof(T));
    return [this, &weights, start, early](At, auto use) {
      if (__builtin_expect(weights.dtype == DType::float32, 0))
        return use(gpu::unpack(
            load_slots<float>(true, start + column_ * sizeof(float), step_ * sizeof(float))));
      return use(gpu::unpack(
          kIsSmall ? early : load_slots<T>(true, start + column_ * sizeof(T), step_ * sizeof(T))));
    };
  }

  // These are all of the type T.
  SEAMOPS_DEVICE auto load(const Pair<Weights>& pair) const {
    return [this, &pair](At, auto use) {
      const Addresses at = addresses(pair.first.at(group_, column_),
                                     pair.second.at(group_, column_), pair.first.element_stride());
      Share first = load_slots<T>(true, at.first, at.pitch);
      Share second = load_slots<T>(static_cast<bool>(pair.second), at.second, at.pitch);
      if (at.is_interleaved) deinterleave(first, second);
      return use(Pair<Vector>{gpu::unpack(first), gpu::unpack(second)});
    };
  }

  SEAMOPS_DEVICE auto dequantize(const QuantizedRows& from) const {
    return [this, &from](At) {
      const Quantizer& quantizer = from.quantizer;
      const float given = from.load_given_scale();
      const char* const values = from.values.start_of(row_);
      const char* const scales = from.scales.narrow_row(row_);
      uint64_t codes[kSlots] = {};
      float factors[kSlots] = {};
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const uint32_t column = column_ + slot * step_;
        if (is_own(slot))
          codes[slot] =
              gpu::load_codes(values + (column >> quantizer.format.is_fp4), quantizer.format);
      }
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const uint32_t block =
            from.is_one_block ? 0 : from.block.narrow().divide(column_ + slot * step_).quotient;
        if (is_own(slot))
          factors[slot] = quantizer.load_scale(scales + from.scales.offset(block), given);
      }
      Vector all;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        set_slot(all, slot, gpu::decode_any(codes[slot], quantizer) * factors[slot]);
      return all;
    };
  }

  SEAMOPS_DEVICE auto writer(const FlatRows& tensor) const {
    return [this, &tensor](At, const Vector& values) {
      if (tensor) store_slots(address_in(tensor), step_ * sizeof(T), gpu::pack<T>(values));
    };
  }

  SEAMOPS_DEVICE auto writer(const Pair<FlatRows>& pair) const {
    return [this, &pair](At, const Pair<Vector>& both) {
      const Addresses at = addresses_in(pair);
      Share first = gpu::pack<T>(both.first);
      Share second = gpu::pack<T>(both.second);
      if (__builtin_expect(at.is_interleaved, 0)) interleave(first, second);
      store_slots(at.first, at.pitch, first);
      if (pair.second) store_slots(at.second, at.pitch, second);
    };
  }

  template <class Expression>
  SEAMOPS_DEVICE auto keep(const FlatRows& tensor, Expression expression) const {
    const Share share = gpu::pack<T>(expression(At{}));
    store_slots(address_in(tensor), step_ * sizeof(T), share);
    return expression_of(share);
  }

  template <class Expression>
  SEAMOPS_DEVICE void store(const QuantizedRows& result, Expression expression) {
    const gpu::BlockOptions options{result.quantizer.rule, result.load_given_scale()};
    const Vector values = expression(At{});
    if (!result.quantizer)
      return store_slots(address_in(result.values), step_ * sizeof(T), gpu::pack<T>(values));
    if constexpr (kSlots == 4) {
      // Two lanes can work out the scales of only two slots at a time.
      if (__builtin_expect(layout_.block_lane_bits == 1, 0)) {
#pragma unroll
        for (int first = 0; first < kSlots; first += 2) {
          gpu::Floats<2 * kVector> half;
#pragma unroll
          for (int i = 0; i < 2 * kVector; ++i) half[i] = values[first * kVector + i];
          quantize<2>(result, options, first, half);
        }
        return gpu::write_padding(result.scales);
      }
    }
    quantize<kSlots>(result, options, 0, values);
    gpu::write_padding(result.scales);
  }

 private:
  // Of a thread's first vectors of a pair. Interleaved, they are the halves of sixteen elements.
  struct Addresses {
    char* first;
    char* second;
    int pitch;
    bool is_interleaved;
  };

  SEAMOPS_DEVICE Addresses addresses(char* first, char* second, int64_t element_stride) const {
    const auto stride = static_cast<int>(element_stride);
    const bool is_interleaved = stride != sizeof(T);
    return {first, is_interleaved ? first + sizeof(Packed) : second, step_ * stride,
            is_interleaved};
  }

  SEAMOPS_DEVICE Addresses addresses_in(const Pair<FlatRows>& pair) const {
    return addresses(address_in(pair.first), address_in(pair.second), pair.first.element_stride());
  }

  template <class Element>
  SEAMOPS_DEVICE gpu::Packed<Element, kSlots * kVector> load_slots(bool is_given, const char* start,
                                                                   int pitch) const {
    gpu::Packed<Element, kSlots * kVector> share;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      gpu::Packed<Element, kVector> vector{};
      if (is_given && is_own(slot) && !is_skipped())
        vector = gpu::load<Element, kVector>(start + slot * pitch);
      set_slot(share, slot, vector);
    }
    return share;
  }

  // It also prefetches into L2 the same columns of a row that a later block will take.
  SEAMOPS_DEVICE Share load_share(const FlatRows& tensor, const char* start, int pitch) const {
    const Share share = load_slots<T>(static_cast<bool>(tensor), start, pitch);
    if (kSlots > 1 && tensor && row_ >= layout_.rows_ahead) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (is_own(slot))
          gpu::prefetch_to_l2(start - layout_.rows_ahead * tensor.strides[0] + slot * pitch);
      }
    }
    return share;
  }

  // Where the thread's part of a stage starts in shared memory. Its vectors are a warp's apart.
  static SEAMOPS_DEVICE int stage(int number) {
    int offset = kPartialsBytes + (2 * gpu::warp() + number) * kStagedLoads * kSlots * kStagePitch +
                 gpu::lane() * static_cast<int>(sizeof(Packed));
    if (kStagedLoads > 0) gpu::keep_in_register(offset);
    return offset;
  }

  // A kernel that sums columns has too few warps on an SM to hide its loads' latency. So it
  // double-buffers in shared memory: it reads this row from one stage while the next is copied to
  // the other. No thread reads another's part.
  SEAMOPS_DEVICE Share load_staged(const FlatRows& tensor) {
    char* const own = next_stages();
    const auto is_given = static_cast<bool>(tensor);
    const Share share = layout_.is_staged && !is_first_turn()
                            ? load_slots<T>(is_given, own + stages_[0], kStagePitch)
                            : load_slots<T>(is_given, address_in(tensor), step_ * sizeof(T));
    const uint32_t next = next_row();
    if (layout_.is_staged && is_given && exists(next))
      start_staging(tensor, next, own + stages_[1]);
    return share;
  }

  // What `stages_` count from, for the next tensor that the formula loads.
  SEAMOPS_DEVICE char* next_stages() {
    return gpu::shared_memory() + loads_++ * kSlots * kStagePitch;
  }
  SEAMOPS_DEVICE bool exists(uint32_t row) const {
    return row < static_cast<uint32_t>(shape_.rows);
  }
  SEAMOPS_DEVICE uint32_t next_row() const { return row_ + static_cast<uint32_t>(layout_.workers); }

  SEAMOPS_DEVICE void start_staging(const FlatRows& tensor, uint32_t row, char* stage) const {
    const char* const start = tensor.start_of(row) + column_ * sizeof(T);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (is_own(slot))
        gpu::start_copy<sizeof(Packed)>(stage + slot * kStagePitch,
                                        start + slot * step_ * sizeof(T));
    }
  }

  static SEAMOPS_DEVICE auto expression_of(const Share& share) {
    return [share](At) { return gpu::unpack(share); };
  }

  // Quantises the kParts slots from `first` on. In each slot a few neighbouring lanes hold one
  // block, and each of those lanes works out the scale of one slot. Or else the whole row is one
  // block.
  template <int kParts>
  SEAMOPS_DEVICE void quantize(const QuantizedRows& result, gpu::BlockOptions options, int first,
                               const gpu::Floats<kParts * kVector>& values) {
    const bool is_one_block = kParts == kSlots && result.is_one_block;
    const int lane_bits = is_one_block ? layout_.lane_bits : layout_.block_lane_bits;
    const auto across = [&](const gpu::Floats<kParts>& own) {
      float amax[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) amax[part] = is_own(first + part) ? own[part] : 0;
      const LargerMagnitude larger;
      const float of_slot = reduce_slots(amax, lane_bits, larger);
      return is_one_block ? across_warps(combine_slots<kParts>(of_slot, larger), larger, 0.0F)
                          : of_slot;
    };
    const auto store_scale = [&](uint32_t bits) {
      const int slot = first + slot_of_lane<kParts>(rank_);
      const int block = is_one_block ? 0 : (column_ + slot * step_) >> (lane_bits + 3);
      const bool leads = is_one_block ? rank_ == 0 : (rank_ & ((1 << lane_bits) - 1)) < kParts;
      // The row may end within the block, before this lane's own columns.
      const bool exists =
          row_ < static_cast<uint32_t>(shape_.rows) && block << (lane_bits + 3) < width();
      if (leads && exists)
        result.quantizer.store_scale(result.scales.narrow_row(row_) + result.scales.offset(block),
                                     bits);
    };
    const auto spread = [](float own, int part) {
      return kParts == 1
                 ? own
                 : vendor::shuffle(own, (gpu::lane() & -kParts) | slot_of_lane<kParts>(part));
    };
    const auto codes = gpu::quantize_vector<gpu::Formats::native, kParts>(
        result.quantizer, options, values, across, store_scale, spread);
    const auto store_as = [&]<int kBytes>() {
      char* const start =
          result.values.start_of(row_) + static_cast<uint32_t>(column_) / (kVector / kBytes);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (is_own(first + part))
          gpu::store(start + (first + part) * (kBytes << layout_.lane_bits),
                     get_slot<kBytes>(codes, part));
      }
    };
    result.quantizer.format.is_fp4 ? store_as.template operator()<4>()
                                   : store_as.template operator()<8>();
  }

  int loads_ = 0;                         // of this row, so far
  int stages_[2] = {stage(0), stage(1)};  // of this row and the next
};

}  // namespace seamops::rows
