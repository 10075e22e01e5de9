/* Jagged tensors. docs/jagged.md has the full contract; core.h the calling convention.
 *
 * With n levels of offsets, a dense tensor is [B, L1, ..., Ln, D] and its values are [N, D], or
 * both are without D. The output's shape gives N, or the lengths L. */
#ifndef SEAMOPS_JAGGED_H
#define SEAMOPS_JAGGED_H

#include "seamops/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { SEAMOPS_OP_NONE = 0, SEAMOPS_OP_ADD = 1, SEAMOPS_OP_MUL = 2 };

/* ---- Gathers the rows that the offsets name ---- */

typedef struct seamops_dense_to_jagged_args {
  size_t struct_size;
  const seamops_tensor* dense;
  const seamops_tensor* offsets;   /* [B + 1] */
  const seamops_tensor* offsets_1; /* the further levels, as far as there are any */
  const seamops_tensor* offsets_2;
  const seamops_tensor* offsets_3;
  const seamops_tensor* offsets_4;
  int32_t op;
  const seamops_tensor* other;  /* like out, with op */
  const seamops_tensor* weight; /* like dense, which it multiplies first; not with op */
  const seamops_tensor* out;    /* the values */
} seamops_dense_to_jagged_args;

SEAMOPS_API void seamops_dense_to_jagged_init(seamops_dense_to_jagged_args* args,
                                              size_t struct_size);

SEAMOPS_API seamops_status
seamops_dense_to_jagged_workspace_size(const seamops_dense_to_jagged_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_dense_to_jagged(const seamops_dense_to_jagged_args* args,
                                                   void* workspace, size_t workspace_bytes,
                                                   void* stream, seamops_fault_record* faults);

/* ---- Pads or cuts each sequence to the same length ---- */

typedef struct seamops_jagged_to_dense_args {
  size_t struct_size;
  const seamops_tensor* values;
  const seamops_tensor* offsets;   /* [B + 1] */
  const seamops_tensor* offsets_1; /* the further levels, as far as there are any */
  const seamops_tensor* offsets_2;
  const seamops_tensor* offsets_3;
  const seamops_tensor* offsets_4;
  double padding_value;
  int64_t padding_integer; /* SEAMOPS_ABSENT; replaces padding_value, for integers past 2^53 */
  int32_t op;
  const seamops_tensor* other;  /* like out, with op */
  const seamops_tensor* weight; /* like values, which it multiplies first; not with op */
  const seamops_tensor* out;    /* the dense tensor */
} seamops_jagged_to_dense_args;

SEAMOPS_API void seamops_jagged_to_dense_init(seamops_jagged_to_dense_args* args,
                                              size_t struct_size);

SEAMOPS_API seamops_status
seamops_jagged_to_dense_workspace_size(const seamops_jagged_to_dense_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_jagged_to_dense(const seamops_jagged_to_dense_args* args,
                                                   void* workspace, size_t workspace_bytes,
                                                   void* stream, seamops_fault_record* faults);

/* ---- The running sum along the last axis, with a leading 0 ---- */

typedef struct seamops_lengths_to_offsets_args {
  size_t struct_size;
  const seamops_tensor* lengths; /* [..., B] */
  const seamops_tensor* out;     /* [..., B + 1] */
} seamops_lengths_to_offsets_args;

SEAMOPS_API void seamops_lengths_to_offsets_init(seamops_lengths_to_offsets_args* args,
                                                 size_t struct_size);

SEAMOPS_API seamops_status seamops_lengths_to_offsets_workspace_size(
    const seamops_lengths_to_offsets_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_lengths_to_offsets(const seamops_lengths_to_offsets_args* args,
                                                      void* workspace, size_t workspace_bytes,
                                                      void* stream, seamops_fault_record* faults);

#ifdef __cplusplus
}
#endif

#endif
