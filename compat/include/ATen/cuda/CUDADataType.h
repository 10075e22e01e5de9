// From c10's element types to the toolkit's. Each is looked up in the toolkit's own enum, and not
// by its version, so a toolkit that has a type never lacks it here.
#pragma once

#include <c10/core/ScalarType.h>
#include <cuda_runtime_api.h>
#include <library_types.h>
#include <seamops/config.h>

#include <optional>
#include <type_traits>

namespace at::cuda {
inline namespace seamops_compat {

// The result of the first of `members` that compiles for Enum.
template <class Enum, class Member, class... Others>
std::optional<Enum> first_member([[maybe_unused]] Member member,
                                 [[maybe_unused]] Others... others) {
  if constexpr (std::is_invocable_v<Member, Enum>) {
    return member(Enum{});
  } else if constexpr (sizeof...(others) > 0) {
    return first_member<Enum>(others...);
  } else {
    return std::nullopt;
  }
}

// Enum is cudaDataType or hipDataType.
template <class Enum>
std::optional<Enum> data_type_in(c10::ScalarType type) {
#define SEAMOPS_MEMBER(name) \
  [](auto any) -> decltype(decltype(any)::name) { return decltype(any)::name; }
#define SEAMOPS_CASE(type, name) \
  case c10::k##type:             \
    return first_member<Enum>(SEAMOPS_MEMBER(CUDA_##name), SEAMOPS_MEMBER(HIP_##name))
  switch (type) {
    SEAMOPS_CASE(Byte, R_8U);
    SEAMOPS_CASE(Char, R_8I);
    SEAMOPS_CASE(Short, R_16I);
    SEAMOPS_CASE(Int, R_32I);
    SEAMOPS_CASE(Long, R_64I);
    SEAMOPS_CASE(Half, R_16F);
    SEAMOPS_CASE(BFloat16, R_16BF);
    SEAMOPS_CASE(Float, R_32F);
    SEAMOPS_CASE(Double, R_64F);
    SEAMOPS_CASE(ComplexHalf, C_16F);
    SEAMOPS_CASE(ComplexFloat, C_32F);
    SEAMOPS_CASE(ComplexDouble, C_64F);
    SEAMOPS_CASE(Float8_e4m3fn, R_8F_E4M3);
    SEAMOPS_CASE(Float8_e5m2, R_8F_E5M2);
    SEAMOPS_CASE(Float8_e4m3fnuz, R_8F_E4M3_FNUZ);
    SEAMOPS_CASE(Float8_e5m2fnuz, R_8F_E5M2_FNUZ);
    SEAMOPS_CASE(Float4_e2m1fn_x2, R_4F_E2M1);
    default: return std::nullopt;
  }
#undef SEAMOPS_CASE
#undef SEAMOPS_MEMBER
}

inline cudaDataType ScalarTypeToCudaDataType(const c10::ScalarType& type) {
  if (const auto found = data_type_in<cudaDataType>(type)) return *found;
#ifdef SEAMOPS_WITH_HIP
  const std::string toolkit = c10::str("HIP ", HIP_VERSION_MAJOR, '.', HIP_VERSION_MINOR);
#else
  const std::string toolkit =
      c10::str("CUDA ", CUDART_VERSION / 1000, '.', CUDART_VERSION % 1000 / 10);
#endif
  AT_ERROR("Cannot convert ScalarType ", type, " to cudaDataType: ", toolkit, " has no such type");
}

template <class T>
cudaDataType getCudaDataType() = delete;

#define SEAMOPS_DATA_TYPE(T, name)           \
  template <>                                \
  inline cudaDataType getCudaDataType<T>() { \
    return name;                             \
  }
SEAMOPS_DATA_TYPE(uint8_t, CUDA_R_8U)
SEAMOPS_DATA_TYPE(int8_t, CUDA_R_8I)
SEAMOPS_DATA_TYPE(int16_t, CUDA_R_16I)
SEAMOPS_DATA_TYPE(int32_t, CUDA_R_32I)
SEAMOPS_DATA_TYPE(int64_t, CUDA_R_64I)
SEAMOPS_DATA_TYPE(c10::Half, CUDA_R_16F)
SEAMOPS_DATA_TYPE(c10::BFloat16, CUDA_R_16BF)
SEAMOPS_DATA_TYPE(float, CUDA_R_32F)
SEAMOPS_DATA_TYPE(double, CUDA_R_64F)
#undef SEAMOPS_DATA_TYPE

}  // namespace seamops_compat
}  // namespace at::cuda
