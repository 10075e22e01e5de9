#include "operator.h"

#include <iomanip>
#include <sstream>

#include "boxed_arguments.h"
#include "host.h"

namespace seamops::binding {
namespace {

using Kind = torch::stable::detail::StableLibrary::Kind;

std::string schema_of(const Signature& signature) {
  std::ostringstream out;
  out << signature.name << '(' << std::showpoint;
  for (const Field& field : signature.fields) {
    if (&field != signature.fields.data()) out << ", ";
    switch (field.kind) {
      case FieldKind::input: out << "Tensor? " << field.name << "=None"; break;
      case FieldKind::output:
        out << "Tensor(" << field.name << "!)? " << field.name << "=None";
        break;
      case FieldKind::real: out << "float " << field.name << '=' << field.default_value; break;
      case FieldKind::integer:
        out << "SymInt " << field.name << '=' << static_cast<int64_t>(field.default_value);
        break;
      case FieldKind::optional_integer: out << "SymInt? " << field.name << "=None"; break;
      case FieldKind::flag: out << "bool " << field.name << "=False"; break;
      case FieldKind::choice:
        out << "str " << field.name << '=' << std::quoted(field.choices[0]);
        break;
      case FieldKind::dtype: out << "ScalarType? " << field.name << "=None"; break;
      case FieldKind::integers: out << "int[]? " << field.name << "=None"; break;
    }
  }
  out << ") -> ()";
  return out.str();
}

}  // namespace

Registration::Registration(const Signature& signature, BoxedKernel kernel)
    : schema_(Kind::FRAGMENT, "seamops", nullptr, __FILE__, __LINE__),
      cpu_(Kind::IMPL, "seamops", "CPU", __FILE__, __LINE__),
      gpu_(Kind::IMPL, "seamops", "CUDA", __FILE__, __LINE__) {  // ROCm builds use this key too
  schema_.def(schema_of(signature).c_str());
  cpu_.impl(signature.name, kernel);
  gpu_.impl(signature.name, kernel);
}

void run_boxed(const Operator& op, StableIValue* stack) {
  const BoxedArguments args(op, stack);
  const seamops_device device = args.device();
  size_t bytes = 0;
  raise_unless_ok(op.workspace_size(args.c_struct(), &bytes));
  const Workspace workspace(device, bytes);
  const bool on_gpu = device != SEAMOPS_CPU;
  raise_unless_ok(op.call(args.c_struct(), workspace.data(), bytes,
                          on_gpu ? current_stream(device) : nullptr,
                          on_gpu ? fault_record(device) : nullptr));
}

}  // namespace seamops::binding
