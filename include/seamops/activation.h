/* Gated activations. docs/activations.md has the full contract; core.h the calling convention. */
#ifndef SEAMOPS_ACTIVATION_H
#define SEAMOPS_ACTIVATION_H

#include "seamops/quantization.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  SEAMOPS_ACTIVATION_SILU = 0,
  SEAMOPS_ACTIVATION_GELU = 1,
  SEAMOPS_ACTIVATION_GELU_TANH = 2,
  SEAMOPS_ACTIVATION_RELU2 = 3,
  SEAMOPS_ACTIVATION_SIGMOID = 4
};

enum { SEAMOPS_SPLIT_HALVES = 0, SEAMOPS_SPLIT_INTERLEAVED = 1, SEAMOPS_SPLIT_NONE = 2 };

/* ---- act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset) ---- */

typedef struct seamops_gated_activation_args {
  size_t struct_size;
  const seamops_tensor* x; /* [..., 2I]; or the gate alone, [..., I], with x_up or with no split */
  const seamops_tensor* x_up; /* optional */
  int32_t activation;
  int32_t split;
  double alpha; /* 1; silu is g * sigmoid(alpha * g) */
  double limit; /* -1, for none */
  double up_offset;
  const seamops_tensor*
      bias; /* optional, added to x: as wide as x, or with row_expert a row for each expert */
  const seamops_tensor* row_expert; /* optional, one for each row; a negative one skips the row */
  seamops_quantization quantization;
  const seamops_tensor* out; /* [..., I] */
  const seamops_tensor* out_scales;
} seamops_gated_activation_args;

SEAMOPS_API void seamops_gated_activation_init(seamops_gated_activation_args* args,
                                               size_t struct_size);

SEAMOPS_API seamops_status
seamops_gated_activation_workspace_size(const seamops_gated_activation_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_gated_activation(const seamops_gated_activation_args* args,
                                                    void* workspace, size_t workspace_bytes,
                                                    void* stream, seamops_fault_record* faults);

/* ---- Its gradients ---- */

typedef struct seamops_gated_activation_backward_args {
  size_t struct_size;
  const seamops_tensor* grad; /* of out */
  const seamops_tensor* x;
  const seamops_tensor* x_up;
  int32_t activation;
  int32_t split;
  double alpha;
  double limit;
  double up_offset;
  const seamops_tensor* bias;
  const seamops_tensor* row_expert;
  const seamops_tensor* grad_x;    /* may be exactly x */
  const seamops_tensor* grad_x_up; /* with x_up, and only then; may be exactly x_up */
  const seamops_tensor* grad_bias; /* optional */
} seamops_gated_activation_backward_args;

SEAMOPS_API void seamops_gated_activation_backward_init(
    seamops_gated_activation_backward_args* args, size_t struct_size);

SEAMOPS_API seamops_status seamops_gated_activation_backward_workspace_size(
    const seamops_gated_activation_backward_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_gated_activation_backward(
    const seamops_gated_activation_backward_args* args, void* workspace, size_t workspace_bytes,
    void* stream, seamops_fault_record* faults);

#ifdef __cplusplus
}
#endif

#endif
