// Kernel code as it is written for PyTorch on CUDA. It builds unedited for HIP too.
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "support.h"

namespace seamops::runtime::test {
namespace {

using Kernels = WithDevices<1>;

__global__ void add(float* sum, at::Half half, at::BFloat16 brain) {
  *sum += half * brain + __bfloat162float(__float2bfloat16(0.5F));
}

__global__ void count_slowly(int* done) {
  for (const auto start = clock64(); clock64() - start < 200000;) {
  }
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(done, 1);
}

__global__ void read_count(int* counts) { counts[1] = atomicAdd(counts, 0); }

void launch_add(void* sum) {
  add<<<1, 1, 0, at::cuda::getCurrentCUDAStream()>>>(static_cast<float*>(sum), 1.5F, 3.0F);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

template <class T>
T read(const Buffer& buffer, int index = 0) {
  T value{};
  at::cuda::memcpy_and_sync(&value, static_cast<T*>(buffer.data()) + index, sizeof value,
                            cudaMemcpyDeviceToHost, at::cuda::getCurrentCUDAStream());
  return value;
}

TEST_F(Kernels, FollowTheCurrentStreamAndEvents) {
  const Buffer sum = filled(0);
  launch_add(sum.data());
  EXPECT_EQ(read<float>(sum), 5);

  const at::cuda::CUDAStream side = at::cuda::getStreamFromPool();
  Gate gate(side.unwrap().to_seamops());
  at::cuda::CUDAEvent added;
  {
    const at::cuda::CUDAStreamGuard guard(side);
    launch_add(sum.data());
    added.record();
  }
  EXPECT_EQ(read<float>(sum), 5);
  added.block(at::cuda::getCurrentCUDAStream());
  gate.open();
  EXPECT_EQ(read<float>(sum), 10);
}

TEST_F(Kernels, ABadLaunchThrows) {
  read_count<<<1, 100000>>>(nullptr);
  EXPECT_THROW(C10_CUDA_KERNEL_LAUNCH_CHECK(), c10::Error);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

// The share of a long kernel's blocks that are done when a later kernel gets to run.
double progress_seen(bool long_is_urgent, bool later_is_urgent) {
  const int blocks = 400 * at::cuda::getCurrentDeviceProperties()->multiProcessorCount;
  const Buffer buffer = filled(0);
  int* const counts = static_cast<int*>(buffer.data());
  const auto first = at::cuda::getStreamFromPool(long_is_urgent);
  const auto later = at::cuda::getStreamFromPool(later_is_urgent);
  {
    // Both are queued before either starts, so that a slow host changes nothing.
    const Gate gate(first.unwrap().to_seamops());
    later.unwrap().to_seamops().wait(first.unwrap().to_seamops());
    count_slowly<<<blocks, 1024, 0, first>>>(counts);
    count_slowly<<<1, 1024, 0, later>>>(counts + 2);
    read_count<<<1, 1024, 0, later>>>(counts);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
  at::cuda::device_synchronize();
  return static_cast<double>(read<int>(buffer, 1)) / blocks;
}

TEST_F(Kernels, OnAnUrgentStreamOvertakeALongOne) {
  // Loading a kernel may wait for the device, so it is done before any gate closes.
  cudaFuncAttributes attributes{};
  C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(count_slowly)));
  C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(read_count)));
  EXPECT_LT(progress_seen(false, true), 0.5);
  EXPECT_GT(progress_seen(true, false), 0.5);
}

TEST_F(Kernels, AGraphOwnsBuffersMadeInItAndKeepsThoseDroppedInIt) {
  const StreamGuard guard(Stream::from_pool());
  const Stream side = Stream::from_pool();
  const Buffer sum = filled(0);
  launch_add(sum.data());
  Buffer earlier = filled(9);
  const Buffer copied = filled(0);

  C10_CUDA_CHECK(cudaStreamBeginCapture(Stream::current().native(), cudaStreamCaptureModeGlobal));
  EXPECT_TRUE(Stream::current().is_capturing());
  {
    Buffer scratch(sizeof(float));
    C10_CUDA_CHECK(cudaMemcpyAsync(scratch.data(), sum.data(), scratch.size(), cudaMemcpyDefault,
                                   Stream::current().native()));
    launch_add(scratch.data());
    side.wait(Stream::current());
    scratch.record_stream(side);
    C10_CUDA_CHECK(cudaMemcpyAsync(sum.data(), scratch.data(), scratch.size(), cudaMemcpyDefault,
                                   side.native()));
    copy(copied, earlier);
    earlier = Buffer();
  }
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  C10_CUDA_CHECK(cudaStreamEndCapture(Stream::current().native(), &graph));
  C10_CUDA_CHECK(cudaGraphInstantiate(&replay, graph));

  const Buffer later = filled(4);
  for (int i = 0; i < 3; ++i) C10_CUDA_CHECK(cudaGraphLaunch(replay, Stream::current().native()));
  EXPECT_EQ(read<float>(sum), 20);
  EXPECT_EQ(last_byte(copied), 9);
  C10_CUDA_CHECK(cudaGraphExecDestroy(replay));
  C10_CUDA_CHECK(cudaGraphDestroy(graph));
}

}  // namespace
}  // namespace seamops::runtime::test
