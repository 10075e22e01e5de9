#include <algorithm>

#include "seamops/core.h"

seamops_tensor seamops_contiguous(void* data, seamops_device device, seamops_dtype dtype,
                                  int32_t rank, const int64_t* shape) {
  seamops_tensor tensor{data, device, dtype, rank, {}, {}};
  // A rank or size out of range is kept, for the operator to refuse by name.
  if (rank > SEAMOPS_MAX_RANK) return tensor;
  uint64_t stride = 1;
  for (int axis = rank; axis-- > 0;) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return tensor;
}
