// Calls an operator from Python with no trip through PyTorch's dispatcher, whose parsing and boxing
// take longer than a small kernel does. It reads tensors through DLPack's exchange API, and uses
// Python's stable ABI. It takes only plain arguments: for anything else it returns False, and the
// caller goes through the dispatcher, which also words the errors.
#include <ATen/dlpack.h>
#include <Python.h>

#include <algorithm>
#include <array>
#include <exception>
#include <string>

#include "operator.h"

namespace seamops::binding {
namespace {

// The places in the tuple that seamops._direct makes, and keeps alive.
enum Helper {
  kExchangeApi,
  kTensorType,
  kParameterType,
  kIsNegated,
  kDtypeCodes,
  kWatchers,
  kBumpVersions,
  kKeepPinned
};

struct Helpers {
  const DLPackExchangeAPI* exchange;
  std::array<PyObject*, 2> tensor_types;
  PyObject* is_negated;
  PyObject* dtype_codes;
  PyObject* watchers;       // functions that say whether something is watching PyTorch's ops
  PyObject* bump_versions;  // takes a list of tensors
  PyObject* keep_pinned;    // takes the arguments of a GPU call that has tensors in host memory
} helpers;

// Calls it with one argument or none. A failure counts as true.
bool says_so(PyObject* function, PyObject* argument = nullptr) {
  PyObject* const answer = PyObject_CallFunctionObjArgs(function, argument, nullptr);
  const bool truth = answer == nullptr || (answer != Py_False && PyObject_IsTrue(answer) != 0);
  Py_DecRef(answer);
  return truth;
}

seamops_dtype dtype_of(DLDataType type) {
  if (type.code == kDLFloat4_e2m1fn && type.lanes == 2) return SEAMOPS_FLOAT4_E2M1FN_X2;
  switch (type.lanes == 1 ? type.code << 8 | type.bits : 0) {
    case kDLFloat << 8 | 32: return SEAMOPS_FLOAT32;
    case kDLFloat << 8 | 16: return SEAMOPS_FLOAT16;
    case kDLBfloat << 8 | 16: return SEAMOPS_BFLOAT16;
    case kDLFloat8_e4m3fn << 8 | 8: return SEAMOPS_FLOAT8_E4M3FN;
    case kDLFloat8_e5m2 << 8 | 8: return SEAMOPS_FLOAT8_E5M2;
    case kDLFloat8_e4m3fnuz << 8 | 8: return SEAMOPS_FLOAT8_E4M3FNUZ;
    case kDLFloat8_e5m2fnuz << 8 | 8: return SEAMOPS_FLOAT8_E5M2FNUZ;
    case kDLFloat8_e8m0fnu << 8 | 8: return SEAMOPS_FLOAT8_E8M0FNU;
    case kDLInt << 8 | 8: return SEAMOPS_INT8;
    case kDLUInt << 8 | 8: return SEAMOPS_UINT8;
    case kDLInt << 8 | 32: return SEAMOPS_INT32;
    case kDLInt << 8 | 64: return SEAMOPS_INT64;
    default: return SEAMOPS_DTYPE_NONE;
  }
}

class PythonArguments {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the arrays are filled as far as used
  explicit PythonArguments(const Operator& op) {
    op.init(struct_.data(), op.signature.struct_size);
  }

  // Returns false for a value that is not plain, which the dispatcher has to handle.
  bool take(const Field& field, PyObject* value) {
    using enum FieldKind;
    void* const args = struct_.data();
    if (value == Py_None)
      return field.kind != real && field.kind != integer && field.kind != flag &&
             field.kind != choice;
    switch (field.kind) {
      case input:
      case output: return take_tensor(value, field.in<input>(args));
      case real: return take_real(value, field.in<real>(args));
      case integer:
      case optional_integer: return take_integer(value, field.in<integer>(args));
      case flag: field.in<flag>(args) = value == Py_True ? 1 : 0; return PyBool_Check(value);
      case choice: return take_choice(field, value, field.in<choice>(args));
      case dtype: return take_dtype(value, field.in<dtype>(args));
      case integers: return take_integers(value, field.in<integers>(args));
    }
    return false;
  }

  const void* c_struct() const { return struct_.data(); }
  seamops_device device() const { return device_; }
  bool reaches_host_from_gpu() const { return has_host_tensor_ && device_ != SEAMOPS_CPU; }

 private:
  bool take_tensor(PyObject* value, const seamops_tensor*& field) {
    DLTensor given;
    if (std::ranges::count(helpers.tensor_types, reinterpret_cast<PyObject*>(Py_TYPE(value))) ==
            0 ||
        helpers.exchange->dltensor_from_py_object_no_sync(value, &given) != 0 ||
        given.ndim > SEAMOPS_MAX_RANK) {
      return false;
    }
    const DLDeviceType place = given.device.device_type;
    seamops_tensor& tensor = tensors_[tensor_count_++];
    tensor.data = static_cast<char*>(given.data) + given.byte_offset;
    tensor.device = place == kDLCPU ? SEAMOPS_CPU : given.device.device_id;
    tensor.dtype = dtype_of(given.dtype);
    tensor.rank = given.ndim;
    std::copy_n(given.shape, given.ndim, tensor.shape);
    std::copy_n(given.strides, given.ndim, tensor.strides);
    field = &tensor;
    if (device_ == SEAMOPS_CPU) device_ = tensor.device;
    has_host_tensor_ |= tensor.device == SEAMOPS_CPU;
    // A null address is an empty tensor's, or that of one with no memory behind it.
    const bool is_plain = (place == kDLCPU || place == kDLCUDA || place == kDLROCM) &&
                          given.data != nullptr && tensor.dtype != SEAMOPS_DTYPE_NONE;
    // A view, such as the imaginary part of a conjugate, may be negated only by a flag, which
    // DLPack leaves out.
    return is_plain && !says_so(helpers.is_negated, value);
  }

  static bool take_integer(PyObject* value, int64_t& field) {
    int overflow = 0;
    if (!PyLong_CheckExact(value)) return false;
    field = PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow == 0;
  }

  // A Python int is accepted too, as in `gamma_offset=1`.
  static bool take_real(PyObject* value, double& field) {
    int64_t whole = 0;
    const bool is_whole = take_integer(value, whole);
    field = PyFloat_CheckExact(value) ? PyFloat_AsDouble(value) : static_cast<double>(whole);
    return is_whole || PyFloat_CheckExact(value);
  }

  static bool take_choice(const Field& field, PyObject* value, int32_t& index) {
    const auto is_it = [&](const char* name) {
      return PyUnicode_CompareWithASCIIString(value, name) == 0;
    };
    if (!PyUnicode_CheckExact(value)) return false;
    index =
        static_cast<int32_t>(std::ranges::find_if(field.choices, is_it) - field.choices.begin());
    return index < std::ssize(field.choices);
  }

  static bool take_dtype(PyObject* value, seamops_dtype& field) {
    PyObject* const code = PyDict_GetItem(helpers.dtype_codes, value);
    if (code != nullptr) field = static_cast<seamops_dtype>(PyLong_AsLong(code));
    return code != nullptr;
  }

  bool take_integers(PyObject* value, seamops_integers& field) {
    const bool is_tuple = PyTuple_CheckExact(value);
    if (!is_tuple && !PyList_CheckExact(value)) return false;
    field = {integers_.data() + integer_count_, PyObject_Size(value)};
    if (integer_count_ + field.count > std::ssize(integers_)) return false;
    for (int64_t i = 0; i < field.count; ++i) {
      if (!take_integer(is_tuple ? PyTuple_GetItem(value, i) : PyList_GetItem(value, i),
                        integers_[integer_count_++]))
        return false;
    }
    return true;
  }

  alignas(8) std::array<char, 16 * kMaxFields> struct_;
  std::array<seamops_tensor, kMaxFields> tensors_;
  std::array<int64_t, 8> integers_;
  int64_t tensor_count_ = 0;
  int64_t integer_count_ = 0;
  seamops_device device_ = SEAMOPS_CPU;
  bool has_host_tensor_ = false;
};

bool take_all(const Operator& op, PyObject* values, PythonArguments& args) {
  for (Py_ssize_t i = 0; i < PyTuple_Size(helpers.watchers); ++i) {
    if (says_so(PyTuple_GetItem(helpers.watchers, i))) return false;
  }
  if (PyTuple_Size(values) != std::ssize(op.signature.fields)) return false;
  Py_ssize_t i = 0;
  return std::ranges::all_of(op.signature.fields, [&](const Field& field) {
    return args.take(field, PyTuple_GetItem(values, i++));
  });
}

// Returns false, with Python's error set, if the function raises.
bool tell(PyObject* function, PyObject* argument) {
  PyObject* const answer = PyObject_CallFunctionObjArgs(function, argument, nullptr);
  Py_DecRef(answer);
  return answer != nullptr;
}

bool bump_versions(const Operator& op, PyObject* values) {
  PyObject* const outputs = PyList_New(0);
  bool succeeded = outputs != nullptr;
  for (Py_ssize_t i = 0; succeeded && i < std::ssize(op.signature.fields); ++i) {
    if (op.signature.fields[i].kind != FieldKind::output) continue;
    PyObject* const value = PyTuple_GetItem(values, i);
    succeeded = value == Py_None || PyList_Append(outputs, value) == 0;
  }
  succeeded = succeeded && tell(helpers.bump_versions, outputs);
  Py_DecRef(outputs);
  return succeeded;
}

// `values` is a tuple with one for each field.
template <bool kBumpsVersions>
PyObject* call(PyObject* self, PyObject* values) {
  const auto& op = *static_cast<const Operator*>(PyLong_AsVoidPtr(self));
  PythonArguments args(op);
  if (!take_all(op, values, args)) {
    PyErr_Clear();
    return PyBool_FromLong(0);
  }
  std::string problem;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    run(op, args.c_struct(), args.device());
  } catch (const std::exception& error) {
    problem = error.what();
  }
  PyEval_RestoreThread(thread);
  if (!problem.empty()) {
    PyErr_SetString(PyExc_RuntimeError, problem.c_str());
    return nullptr;
  }
  if (args.reaches_host_from_gpu() && !tell(helpers.keep_pinned, values)) return nullptr;
  if (kBumpsVersions && !bump_versions(op, values)) return nullptr;
  return PyBool_FromLong(1);
}

}  // namespace
}  // namespace seamops::binding

// The function for the operator `name`, or None if this PyTorch's exchange API is another one.
extern "C" SEAMOPS_API PyObject* seamops_direct_call(const char* name, PyObject* given,
                                                     bool bumps_versions) {
  using namespace seamops::binding;
  const auto* exchange = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(PyTuple_GetItem(given, kExchangeApi), "dlpack_exchange_api"));
  const Operator* const op = find_operator(name);
  if (exchange == nullptr || exchange->header.version.major != DLPACK_MAJOR_VERSION ||
      exchange->dltensor_from_py_object_no_sync == nullptr || op == nullptr) {
    PyErr_Clear();
    return Py_BuildValue("");
  }
  helpers = {exchange,
             {PyTuple_GetItem(given, kTensorType), PyTuple_GetItem(given, kParameterType)},
             PyTuple_GetItem(given, kIsNegated),
             PyTuple_GetItem(given, kDtypeCodes),
             PyTuple_GetItem(given, kWatchers),
             PyTuple_GetItem(given, kBumpVersions),
             PyTuple_GetItem(given, kKeepPinned)};
  static PyMethodDef bumping{"direct_call", call<true>, METH_O, nullptr};
  static PyMethodDef plain{"direct_call", call<false>, METH_O, nullptr};
  return PyCFunction_NewEx(bumps_versions ? &bumping : &plain,
                           PyLong_FromVoidPtr(const_cast<Operator*>(op)), nullptr);
}
