// To *pin* a field of a plan is to overwrite it with a compile-time constant. A *usual* call, one
// with the common options, gets a second instance of its kernel, which copies its plan and pins the
// options. The compiler folds the same source into straight code, with the same results.
//
// A small call gains because it is over in about the time that a cold SM takes to fetch its code,
// so each branch on an option costs as much as its loads do. A large call gains where instructions,
// and not memory, set its time.
//
// One function pins a plan. The host runs it on a copy to learn whether the call is a usual one.
#pragma once

#include <type_traits>

#include "core/quantizer.h"
#include "core/view.h"

namespace seamops {

// Of BFloat16 or Float16.
template <class T>
inline constexpr DType kHalfType = std::is_same_v<T, BFloat16> ? DType::bfloat16 : DType::float16;

class Pins {
 public:
  // Whether every field had the value that it was pinned to.
  SEAMOPS_INLINE bool hold() const { return hold_; }

  SEAMOPS_INLINE void only_if(bool condition) { hold_ &= condition; }

  template <class T>
  SEAMOPS_INLINE void operator()(T& field, std::type_identity_t<T> value) {
    only_if(field == value);
    field = value;
  }

  template <class T>
  SEAMOPS_INLINE void either(T& field, std::type_identity_t<T> one, std::type_identity_t<T> other) {
    (*this)(field, field == one ? one : other);
  }

  // The caller pins the rule.
  SEAMOPS_INLINE void to_format(Quantizer& quantizer, DType codes, DType scales) {
    (*this)(quantizer.dtype, codes);
    (*this)(quantizer.scale_dtype, scales);
    quantizer.format = code_format(codes);
  }

 private:
  bool hold_ = true;
};

}  // namespace seamops
