// Element types, with PyTorch's numbers.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Exception.h>
#include <c10/util/Half.h>

#include <cstddef>
#include <cstdint>
#include <ostream>

// Name, bytes and kind.
#define SEAMOPS_FOR_SCALAR_TYPES(_) \
  _(Byte, 1, integer)               \
  _(Char, 1, integer)               \
  _(Short, 2, integer)              \
  _(Int, 4, integer)                \
  _(Long, 8, integer)               \
  _(Half, 2, real)                  \
  _(Float, 4, real)                 \
  _(Double, 8, real)                \
  _(ComplexHalf, 4, complex)        \
  _(ComplexFloat, 8, complex)       \
  _(ComplexDouble, 16, complex)     \
  _(Bool, 1, other)                 \
  _(QInt8, 1, quantised)            \
  _(QUInt8, 1, quantised)           \
  _(QInt32, 4, quantised)           \
  _(BFloat16, 2, real)              \
  _(QUInt4x2, 1, quantised)         \
  _(QUInt2x4, 1, quantised)         \
  _(Bits1x8, 1, other)              \
  _(Bits2x4, 1, other)              \
  _(Bits4x2, 1, other)              \
  _(Bits8, 1, other)                \
  _(Bits16, 2, other)               \
  _(Float8_e5m2, 1, real)           \
  _(Float8_e4m3fn, 1, real)         \
  _(Float8_e5m2fnuz, 1, real)       \
  _(Float8_e4m3fnuz, 1, real)       \
  _(UInt16, 2, integer)             \
  _(UInt32, 4, integer)             \
  _(UInt64, 8, integer)             \
  _(UInt1, 1, other)                \
  _(UInt2, 1, other)                \
  _(UInt3, 1, other)                \
  _(UInt4, 1, other)                \
  _(UInt5, 1, other)                \
  _(UInt6, 1, other)                \
  _(UInt7, 1, other)                \
  _(Int1, 1, other)                 \
  _(Int2, 1, other)                 \
  _(Int3, 1, other)                 \
  _(Int4, 1, other)                 \
  _(Int5, 1, other)                 \
  _(Int6, 1, other)                 \
  _(Int7, 1, other)                 \
  _(Float8_e8m0fnu, 1, real)        \
  _(Float4_e2m1fn_x2, 1, real)

namespace c10 {
inline namespace seamops_compat {

#define SEAMOPS_ENUMERATOR(name, bytes, kind) name,
enum class ScalarType : int8_t {
  SEAMOPS_FOR_SCALAR_TYPES(SEAMOPS_ENUMERATOR) Undefined,
  NumOptions
};
#undef SEAMOPS_ENUMERATOR

#define SEAMOPS_CONSTANT(name, bytes, kind) inline constexpr ScalarType k##name = ScalarType::name;
SEAMOPS_FOR_SCALAR_TYPES(SEAMOPS_CONSTANT)
#undef SEAMOPS_CONSTANT

inline constexpr uint16_t NumScalarTypes = static_cast<uint16_t>(ScalarType::NumOptions);

struct ScalarTypeFacts {
  enum Kind { integer, real, complex, quantised, other };

  const char* name;
  size_t bytes;
  Kind kind;

  static constexpr ScalarTypeFacts of(ScalarType type) {
#define SEAMOPS_CASE(name, bytes, kind) \
  case ScalarType::name: return {#name, bytes, kind};
    switch (type) {
      SEAMOPS_FOR_SCALAR_TYPES(SEAMOPS_CASE)
      case ScalarType::Undefined: return {"Undefined", 0, other};
      default: return {"UNKNOWN_SCALAR", 0, other};
    }
#undef SEAMOPS_CASE
  }
};

inline const char* toString(ScalarType type) { return ScalarTypeFacts::of(type).name; }

inline std::ostream& operator<<(std::ostream& out, ScalarType type) {
  return out << toString(type);
}

inline size_t elementSize(ScalarType type) {
  TORCH_CHECK(ScalarTypeFacts::of(type).bytes > 0, "Unknown ScalarType");
  return ScalarTypeFacts::of(type).bytes;
}

inline bool isIntegralType(ScalarType type, bool include_bool) {
  return type == kBool ? include_bool : ScalarTypeFacts::of(type).kind == ScalarTypeFacts::integer;
}
inline bool isFloatingType(ScalarType type) {
  return ScalarTypeFacts::of(type).kind == ScalarTypeFacts::real;
}
inline bool isComplexType(ScalarType type) {
  return ScalarTypeFacts::of(type).kind == ScalarTypeFacts::complex;
}
inline bool isQIntType(ScalarType type) {
  return ScalarTypeFacts::of(type).kind == ScalarTypeFacts::quantised;
}
inline bool isReducedFloatingType(ScalarType type) {
  return isFloatingType(type) && elementSize(type) < 4;
}
inline bool isFloat8Type(ScalarType type) {
  return isFloatingType(type) && elementSize(type) == 1 && type != kFloat4_e2m1fn_x2;
}

}  // namespace seamops_compat
}  // namespace c10

#undef SEAMOPS_FOR_SCALAR_TYPES
