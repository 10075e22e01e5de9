#include <iomanip>
#include <sstream>
#include <string>

#include "api/boundary.h"
#include "core/error.h"
#include "cpu/isa.h"
#include "seamops/runtime/device.h"

namespace seamops::api {
namespace {

void write_cpu(std::ostream& out) {
  out << R"({"isa": )" << std::quoted(cpu::name_of(cpu::active_isa())) << R"(, "available": [)";
  for (int isa = 0; isa <= static_cast<int>(cpu::best_isa()); ++isa) {
    out << (isa > 0 ? ", " : "") << std::quoted(cpu::name_of(static_cast<cpu::Isa>(isa)));
  }
  out << "]}";
}

void write_gpu(std::ostream& out) {
  if constexpr (runtime::kHasGpu) {
    const int count = runtime::device_count();
    out << R"({"toolkit": )" << std::quoted(SEAMOPS_GPU_TOOLKIT) << R"(, "architectures": )"
        << std::quoted(SEAMOPS_GPU_ARCHITECTURES) << R"(, "devices": [)";
    for (int index = 0; index < count; ++index) {
      out << (index > 0 ? ", " : "") << std::quoted(runtime::properties(index).name);
    }
    out << R"(], "problem": )"
        << (count > 0 ? "null" : concat(std::quoted(runtime::why_no_devices()))) << '}';
  } else {
    out << "null";
  }
}

std::string describe_build() {
  std::ostringstream out;
  out << R"({"version": )" << std::quoted(SEAMOPS_VERSION) << R"(, "compiler": )"
      << std::quoted(SEAMOPS_COMPILER) << R"(, "backends": ["cpu")";
  if (runtime::kHasGpu) out << ", " << std::quoted(SEAMOPS_GPU_BACKEND);
  out << R"(], "cpu": )";
  write_cpu(out);
  out << R"(, "gpu": )";
  write_gpu(out);
  out << '}';
  return out.str();
}

}  // namespace
}  // namespace seamops::api

seamops_status seamops_info(const char** json) {
  return seamops::api::guarded("info", [&] {
    if (json == nullptr) seamops::refuse("json is NULL, expected a place for the result");
    thread_local std::string text;
    text = seamops::api::describe_build();
    *json = text.c_str();
  });
}
