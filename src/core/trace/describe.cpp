#include "core/trace/describe.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/error.h"
#include "core/tensor.h"
#include "core/trace/json.h"

namespace seamops::trace {
namespace {

constexpr const char* kNull = "null";
constexpr int64_t kMostIntegers = 64;

std::string describe_dtype(seamops_dtype code) {
  const auto dtype = static_cast<DType>(code);
  return dtype == DType::none ? kNull : json::text(concat(dtype));
}

// As text, since a JSON number may hold only 53 bits.
std::string describe_address(const void* address) {
  std::array<char, 16> digits{};
  char* end =
      std::to_chars(digits.begin(), digits.end(), reinterpret_cast<uintptr_t>(address), 16).ptr;
  return json::text("0x" + std::string(digits.begin(), end));
}

std::string describe_tensor(const seamops_tensor* tensor, bool is_written) {
  if (tensor == nullptr) return kNull;
  const auto rank = static_cast<size_t>(std::clamp<int32_t>(tensor->rank, 0, SEAMOPS_MAX_RANK));
  return json::Object()
      .add("dtype", describe_dtype(tensor->dtype))
      .add("shape", json::list({tensor->shape, rank}))
      .add("strides", json::list({tensor->strides, rank}))
      .add("device", json::text(concat(DeviceName{tensor->device})))
      .add("address", describe_address(tensor->data))
      .add("written", is_written ? "true" : "false")
      .str();
}

std::string describe_field(const Field& field, void* args) {
  using enum FieldKind;
  switch (field.kind) {
    case input:
    case output: return describe_tensor(field.in<input>(args), field.kind == output);
    case real: return json::real(field.in<real>(args));
    case optional_integer:
      if (field.in<integer>(args) == SEAMOPS_ABSENT) break;
      [[fallthrough]];
    case integer: return std::to_string(field.in<integer>(args));
    case flag: return field.in<flag>(args) != 0 ? "true" : "false";
    case choice: return json::text(field.choices[field.in<choice>(args)]);
    case dtype: return describe_dtype(field.in<dtype>(args));
    case integers:
      const auto [values, count] = field.in<integers>(args);
      if (values == nullptr) break;
      return json::list(
          {values, static_cast<size_t>(std::clamp<int64_t>(count, 0, kMostIntegers))});
  }
  return kNull;
}

}  // namespace

std::string describe(const Signature& signature, void* args) {
  json::Object arguments;
  for (const Field& field : signature.fields)
    arguments.add(field.name, describe_field(field, args));
  return arguments.str();
}

}  // namespace seamops::trace
