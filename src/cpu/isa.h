// The CPU instruction sets that kernels are compiled for, and the choice among them.
//
// A file named *_cpu.cpp is compiled once for each. It specialises a function template on `kIsa`
// (see vector.h), and its caller picks the specialisation through with_active_isa.
#pragma once

#include <cstdint>
#include <type_traits>

namespace seamops::cpu {

enum class Isa : uint8_t { baseline, avx2, avx512 };

const char* name_of(Isa isa);

// The widest that this build has and this processor runs.
Isa best_isa();

// The same, capped by the environment variable SEAMOPS_CPU_ISA as it was at the first call.
Isa active_isa();

template <class Body>
void with_active_isa(Body body) {
  switch (active_isa()) {
#ifdef __x86_64__
    case Isa::avx512: return body(std::integral_constant<Isa, Isa::avx512>{});
    case Isa::avx2: return body(std::integral_constant<Isa, Isa::avx2>{});
#endif
    default: return body(std::integral_constant<Isa, Isa::baseline>{});
  }
}

}  // namespace seamops::cpu
