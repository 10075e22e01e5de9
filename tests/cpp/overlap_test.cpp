// The overlap search, against listing every byte.
#include "core/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <vector>

namespace seamops {
namespace {

class RandomViews : public testing::Test {
 protected:
  Tensor draw() {
    seamops_tensor raw{};
    raw.device = SEAMOPS_CPU;
    raw.dtype = std::array{SEAMOPS_UINT8, SEAMOPS_FLOAT16, SEAMOPS_FLOAT32}[between(0, 2)];
    raw.data = &memory_[512 + between(0, 24)];
    raw.rank = between(0, 3);
    for (int axis = 0; axis < raw.rank; ++axis) {
      raw.shape[axis] = between(0, 20) == 0 ? 0 : between(1, 4);
      raw.strides[axis] = between(-4, 20);
    }
    return {"view", &raw};
  }

  static std::vector<char*> bytes_of(const Tensor& tensor) {
    std::vector<char*> bytes;
    for (int64_t element = 0; element < tensor.numel(); ++element) {
      char* address = tensor.view<1>().data;
      int64_t rest = element;
      for (int axis = 0; axis < tensor.rank(); rest /= tensor.size(axis++)) {
        address += rest % tensor.size(axis) * tensor.byte_stride(axis);
      }
      for (int byte = 0; byte < size_of(tensor.dtype()); ++byte) bytes.push_back(address + byte);
    }
    return bytes;
  }

 private:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  std::mt19937 random_{1};
  std::array<float, 1024> memory_{};
};

TEST_F(RandomViews, TwoOverlapExactlyWhenTheyShareAByte) {
  int overlapping = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    const Tensor a = draw();
    const Tensor b = draw();
    const std::vector<char*> bytes = bytes_of(a);
    const bool shared = std::ranges::find_first_of(bytes, bytes_of(b)) != bytes.end();
    ASSERT_EQ(provably_overlap(a, b), shared) << "trial " << trial;
    overlapping += shared ? 1 : 0;
  }
  EXPECT_GT(overlapping, 1000);
}

TEST_F(RandomViews, OneOverlapsItselfExactlyWhenItRepeatsAByte) {
  for (int trial = 0; trial < 20'000; ++trial) {
    const Tensor tensor = draw();
    const std::vector<char*> bytes = bytes_of(tensor);
    const bool repeats = std::set(bytes.begin(), bytes.end()).size() < bytes.size();
    ASSERT_EQ(provably_overlaps_itself(tensor), repeats) << "trial " << trial;
  }
}

}  // namespace
}  // namespace seamops
