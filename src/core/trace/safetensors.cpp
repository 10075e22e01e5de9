#include "core/trace/safetensors.h"

#include <array>
#include <bit>
#include <vector>

namespace seamops::trace {
namespace {

static_assert(std::endian::native == std::endian::little, "as safetensors are");

const char* stored_name(DType dtype) {
  switch (dtype) {
    case DType::float32: return "F32";
    case DType::float16: return "F16";
    case DType::bfloat16: return "BF16";
    case DType::float64: return "F64";
    case DType::e4m3fn: return "F8_E4M3";
    case DType::e5m2: return "F8_E5M2";
    case DType::int8: return "I8";
    case DType::uint8: return "U8";
    case DType::int16: return "I16";
    case DType::int32: return "I32";
    case DType::int64: return "I64";
    case DType::boolean: return "BOOL";
    default: return nullptr;
  }
}

void append_elements(std::string& out, const Tensor& tensor, int axis, const char* first) {
  const int bytes = size_of(tensor.dtype());
  if (axis == tensor.rank()) {
    out.append(first, bytes);
  } else if (axis + 1 == tensor.rank() && tensor.byte_stride(axis) == bytes) {
    out.append(first, tensor.size(axis) * bytes);
  } else {
    for (int64_t i = 0; i < tensor.size(axis); ++i) {
      append_elements(out, tensor, axis + 1, first + i * tensor.byte_stride(axis));
    }
  }
}

}  // namespace

void Safetensors::add(std::string_view key, const Tensor& tensor, const char* extent) {
  const int64_t begin = std::ssize(data_);
  if (tensor.numel() > 0) append_elements(data_, tensor, 0, extent + tensor.bytes_before_first());

  const char* name = stored_name(tensor.dtype());
  std::vector<int64_t> shape(tensor.shape().sizes.begin(), tensor.shape().sizes.end());
  if (name == nullptr) shape.push_back(size_of(tensor.dtype()));
  entries_.add(
      key, json::Object()
               .add("dtype", json::text(name != nullptr ? name : "U8"))
               .add("shape", json::list(shape))
               .add("data_offsets", json::list(std::array<int64_t, 2>{begin, std::ssize(data_)}))
               .str());
  is_empty_ = false;
}

std::string Safetensors::header() const {
  std::string entries = entries_.str();
  entries.resize((entries.size() + 7) / 8 * 8, ' ');
  const auto size = std::bit_cast<std::array<char, 8>>(uint64_t{entries.size()});
  return std::string(size.begin(), size.end()) + entries;
}

}  // namespace seamops::trace
