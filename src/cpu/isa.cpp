#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "core/error.h"

namespace seamops::cpu {
namespace {

constexpr std::array kNames = {"baseline", "avx2", "avx512"};

Isa capped(Isa best) {
  const char* cap = std::getenv("SEAMOPS_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): read once
  if (cap == nullptr || *cap == '\0') return best;
  const auto* found = std::ranges::find(kNames, std::string_view(cap));
  if (found == kNames.end()) {
    refuse("SEAMOPS_CPU_ISA is '", cap, "', expected baseline, avx2 or avx512");
  }
  return std::min(best, static_cast<Isa>(found - kNames.begin()));
}

}  // namespace

const char* name_of(Isa isa) { return kNames[static_cast<size_t>(isa)]; }

Isa best_isa() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

Isa active_isa() {
  static const Isa isa = capped(best_isa());
  return isa;
}

}  // namespace seamops::cpu
