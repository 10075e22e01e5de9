// Stands in for HIP's header, so that the kernels' lane helpers run on a CPU as 64-lane waves.
// Each lane is a thread, and the exchanges follow HIP's documented rules.
#pragma once

#include <barrier>
#include <cstddef>
#include <cstdint>
#include <cstring>

// NOLINTBEGIN(bugprone-reserved-identifier): these are HIP's names

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_wave_barrier()

struct dim3 {
  explicit dim3(unsigned count = 1) : x(count) {}
  unsigned x;
};

namespace emulated {

inline constexpr unsigned kWave = 64;
inline constexpr unsigned kBlock = 2 * kWave;

struct Wave {
  std::barrier<> meeting{kWave};
  uint64_t offered[kWave] = {};
};

inline Wave waves[kBlock / kWave];
inline std::barrier<> block{kBlock};

}  // namespace emulated

inline thread_local dim3 threadIdx;
inline const dim3 blockDim(emulated::kBlock);

inline unsigned __lane_id() { return threadIdx.x % emulated::kWave; }
inline void __syncthreads() { emulated::block.arrive_and_wait(); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Every lane offers a value, and `read` looks at all of them.
template <class T, class Read>
auto exchange_in_wave(T value, Read read) {
  emulated::Wave& wave = emulated::waves[threadIdx.x / emulated::kWave];
  std::memcpy(&wave.offered[__lane_id()], &value, sizeof value);
  wave.meeting.arrive_and_wait();
  const auto result = read([&](unsigned lane) {
    std::memcpy(&value, &wave.offered[lane], sizeof value);
    return value;
  });
  wave.meeting.arrive_and_wait();
  return result;
}

template <class T>
T __shfl(T value, int lane, int width = emulated::kWave) {
  return exchange_in_wave(value,
                          [&](auto of) { return of(__lane_id() / width * width + lane % width); });
}

template <class T>
T __shfl_xor(T value, int mask) {
  return exchange_in_wave(value, [&](auto of) { return of(__lane_id() ^ mask); });
}

inline uint64_t __ballot(bool vote) {
  return exchange_in_wave(vote, [](auto of) {
    uint64_t votes = 0;
    for (unsigned lane = 0; lane < emulated::kWave; ++lane) votes |= uint64_t{of(lane)} << lane;
    return votes;
  });
}

// NOLINTEND(bugprone-reserved-identifier)

// The rest is only named, never called.
enum hipError_t { hipErrorNoBinaryForGpu, hipErrorInvalidDeviceFunction };
enum { hipHostMallocMapped, hipHostMallocPortable, hipHostMallocCoherent };
using hipStream_t = void*;
struct hipDeviceProp_t {
  size_t sharedMemPerBlock;
};
uint32_t atomicCAS_system(uint32_t* word, uint32_t expected, uint32_t value);
hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned flags);
hipError_t hipHostFree(void* memory);
hipError_t hipLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                           size_t shared_bytes, hipStream_t stream);
