// Tracing from C, of calls that PyTorch cannot make.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "seamops/jagged.h"
#include "support.h"

namespace seamops::test {
namespace {

class Trace : public testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::create_directories(folder);
    ASSERT_EQ(seamops_trace_start((folder / "calls").c_str(), 1 << 20), SEAMOPS_OK);
    seamops_lengths_to_offsets_init(&args, sizeof args);
    args.lengths = &lengths.tensor;
    args.out = &out.tensor;
  }
  void TearDown() override {
    EXPECT_EQ(seamops_trace_stop(), SEAMOPS_OK);
    std::filesystem::remove_all(folder);
  }

  seamops_status call() const {
    return seamops_lengths_to_offsets(&args, nullptr, 0, nullptr, nullptr);
  }

  bool file_has(const std::string& name, const std::string& text) const {
    std::ostringstream contents;
    contents << std::ifstream(folder / name).rdbuf();
    return contents.str().find(text) != std::string::npos;
  }

  const std::string process = std::to_string(getpid());
  const std::filesystem::path folder = testing::TempDir() + "seamops-trace-" + process;
  Ints lengths{{3}, {1, 2, 3}};
  Ints out = Ints({4});
  seamops_lengths_to_offsets_args args{};
};

TEST_F(Trace, SavesANegativeStrideInLogicalOrder) {
  lengths.tensor.data = &lengths.values[2];
  lengths.tensor.strides[0] = -1;
  ASSERT_EQ(call(), SEAMOPS_OK);
  EXPECT_TRUE(file_has("calls", R"("shape":[3],"strides":[-1])"));
  const int32_t saved[] = {3, 2, 1, 0, 3, 5, 6};
  EXPECT_TRUE(file_has("calls.data/" + process + "-0.safetensors",
                       std::string(reinterpret_cast<const char*>(saved), sizeof saved)));
}

TEST_F(Trace, ReadsNoMemoryOfARefusedCall) {
  lengths.tensor.shape[0] = int64_t{1} << 14;
  EXPECT_TRUE(failed_with(call(), SEAMOPS_BAD_ARGUMENT, "out has shape"));
  lengths.tensor.rank = 1000;
  lengths.tensor.dtype = 1000;
  EXPECT_TRUE(failed_with(call(), SEAMOPS_BAD_ARGUMENT, "code 1000"));
  args.struct_size = 1;
  EXPECT_TRUE(failed_with(call(), SEAMOPS_BAD_ARGUMENT, "struct_size is 1"));
  EXPECT_TRUE(file_has("calls", R"("arguments":null,"status":"bad_argument")"));
  EXPECT_FALSE(std::filesystem::exists(folder / "calls.data"));
}

TEST(NoTrace, CannotBeStopped) {
  EXPECT_TRUE(failed_with(seamops_trace_stop(), SEAMOPS_BAD_ARGUMENT, "no trace was started"));
  EXPECT_TRUE(failed_with(seamops_trace_start(nullptr, 0), SEAMOPS_BAD_ARGUMENT, "path is empty"));
}

}  // namespace
}  // namespace seamops::test
