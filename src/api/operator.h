// The steps that every operator's C functions take. An operator supplies a type with
//
//   Args, kSignature, kFaultRules
//   workspace_bytes(Arguments<Args>&)        if it needs any; looks only at what that depends on
//   kWorkspaceIsOptional                     if it only saves time; a call without it gets null
//   check(Arguments<Args>&)                  refuses bad arguments and returns a plan
//   run_on_cpu(plan, workspace)
//   run_on_gpu(plan, workspace, stream, FaultSink)
#pragma once

#include <optional>

#include "api/boundary.h"
#include "api/fault_record.h"
#include "api/traced_call.h"
#include "core/arguments.h"
#include "runtime/range.h"
#include "seamops/runtime/device.h"
#include "seamops/runtime/stream.h"

namespace seamops::api {

void expect_workspace(const void* workspace, size_t given_bytes, size_t needed_bytes);
void* workspace_if_usable(void* workspace, size_t given_bytes, size_t needed_bytes);

// Checks the record, and raises an earlier call's fault unless a graph is being captured.
FaultSink ready_fault_sink(seamops_fault_record* record, const FaultRule* rules,
                           const runtime::Stream& stream);

template <class Op>
size_t workspace_bytes_of([[maybe_unused]] Arguments<typename Op::Args>& args) {
  if constexpr (requires { Op::workspace_bytes(args); }) {
    return Op::workspace_bytes(args);
  } else {
    return 0;
  }
}

template <class Op>
seamops_status workspace_size(const typename Op::Args* given, size_t* bytes) {
  const seamops_status status = guarded(Op::kSignature.name, [&] {
    if (bytes == nullptr) refuse("bytes is NULL, expected a place for the result");
    Arguments args(Op::kSignature, given);
    *bytes = workspace_bytes_of<Op>(args);
  });
  // A call that is refused here never gets further.
  if (status == SEAMOPS_OK || !trace::is_on()) return status;
  return TracedCall(Op::kSignature, given, nullptr).finish(status);
}

template <class Op>
seamops_status run(const typename Op::Args* given, void* workspace, size_t workspace_bytes,
                   [[maybe_unused]] void* stream_handle,
                   [[maybe_unused]] seamops_fault_record* faults) {
  static_assert(Op::kSignature.covers_struct(), "the field list differs from the C struct");
  const runtime::Range range(Op::kSignature.name);
  return guarded(Op::kSignature.name, [&] {
    Arguments args(Op::kSignature, given);
    const auto plan = Op::check(args);
    if constexpr (requires { Op::kWorkspaceIsOptional; }) {
      workspace = workspace_if_usable(workspace, workspace_bytes, workspace_bytes_of<Op>(args));
    } else {
      expect_workspace(workspace, workspace_bytes, workspace_bytes_of<Op>(args));
    }
    if (args.device() == SEAMOPS_CPU) {
      Op::run_on_cpu(plan, workspace);
    } else if constexpr (runtime::kHasGpu) {
      const auto stream = runtime::Stream::external(
          static_cast<runtime::NativeStream>(stream_handle), args.device());
      // A guard asks the driver twice, so it is made only to switch device, or to raise the error
      // for a machine with no GPU.
      std::optional<runtime::DeviceGuard> guard;
      if (runtime::device_count() == 0 || runtime::current_device() != args.device())
        guard.emplace(args.device());
      Op::run_on_gpu(plan, workspace, stream, ready_fault_sink(faults, Op::kFaultRules, stream));
    } else {
      raise_no_gpu_back_end();
    }
  });
}

template <class Op>
seamops_status call(const typename Op::Args* given, void* workspace, size_t workspace_bytes,
                    void* stream, seamops_fault_record* faults) {
  if (!trace::is_on()) [[likely]]
    return run<Op>(given, workspace, workspace_bytes, stream, faults);

  TracedCall traced(Op::kSignature, given, stream);
  const auto check = [&] {
    Arguments args(Op::kSignature, given);
    Op::check(args);
  };
  if (traced.saves_data() && guarded(Op::kSignature.name, check) == SEAMOPS_OK)
    traced.save_inputs();
  return traced.finish(run<Op>(given, workspace, workspace_bytes, stream, faults));
}

}  // namespace seamops::api

// Defines the three C functions of the operator `name`.
#define SEAMOPS_DEFINE_OPERATOR(name, Op)                                            \
  void seamops_##name##_init(seamops_##name##_args* args, size_t struct_size) {      \
    seamops::set_defaults(Op::kSignature, args, struct_size);                        \
  }                                                                                  \
  seamops_status seamops_##name##_workspace_size(const seamops_##name##_args* args,  \
                                                 size_t* bytes) {                    \
    return seamops::api::workspace_size<Op>(args, bytes);                            \
  }                                                                                  \
  seamops_status seamops_##name(const seamops_##name##_args* args, void* workspace,  \
                                size_t workspace_bytes, void* stream,                \
                                seamops_fault_record* faults) {                      \
    return seamops::api::call<Op>(args, workspace, workspace_bytes, stream, faults); \
  }
