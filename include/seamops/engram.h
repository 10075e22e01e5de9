/* Engram embedding tables. docs/engram.md has the full contract; core.h the calling convention.
 *
 * With ids on a GPU, a table, its scales and its optimiser state may be in pinned host memory. */
#ifndef SEAMOPS_ENGRAM_H
#define SEAMOPS_ENGRAM_H

#include "seamops/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The table rows for the n-grams that end at each token ---- */

typedef struct seamops_ngram_hash_args {
  size_t struct_size;
  const seamops_tensor* tokens;      /* [B, S], or [T] with offsets */
  const seamops_tensor* multipliers; /* int64 [N] */
  const seamops_tensor* table_sizes; /* int64 [N - 1, heads] */
  int64_t pad_id;
  const seamops_tensor* token_map; /* [vocabulary], or NULL */
  const seamops_tensor* offsets;   /* [B + 1], or NULL */
  const seamops_tensor* history;   /* [B, N - 1], oldest first, or NULL */
  const seamops_tensor* out;       /* int64 [..., (N - 1) * heads] */
} seamops_ngram_hash_args;

SEAMOPS_API void seamops_ngram_hash_init(seamops_ngram_hash_args* args, size_t struct_size);

SEAMOPS_API seamops_status seamops_ngram_hash_workspace_size(const seamops_ngram_hash_args* args,
                                                             size_t* bytes);

SEAMOPS_API seamops_status seamops_ngram_hash(const seamops_ngram_hash_args* args, void* workspace,
                                              size_t workspace_bytes, void* stream,
                                              seamops_fault_record* faults);

/* ---- Gathers rows; a negative id gives zeros ---- */

typedef struct seamops_embedding_fetch_args {
  size_t struct_size;
  const seamops_tensor* table; /* [rows, H] */
  const seamops_tensor* ids;
  const seamops_tensor* scales; /* of an fp8 table: fp32 or e8m0 [rows, G] */
  seamops_dtype out_dtype;      /* if given, out must have it */
  const seamops_tensor* out;    /* [..., H] */
} seamops_embedding_fetch_args;

SEAMOPS_API void seamops_embedding_fetch_init(seamops_embedding_fetch_args* args,
                                              size_t struct_size);

SEAMOPS_API seamops_status
seamops_embedding_fetch_workspace_size(const seamops_embedding_fetch_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_embedding_fetch(const seamops_embedding_fetch_args* args,
                                                   void* workspace, size_t workspace_bytes,
                                                   void* stream, seamops_fault_record* faults);

/* ---- The same, from shards that this process has mapped ---- */

typedef struct seamops_embedding_fetch_shards_args {
  size_t struct_size;
  /* The first shard. All have its strides, its alignment and, but for the last, its size. */
  const seamops_tensor* table;
  const seamops_tensor* ids;
  const seamops_tensor* scales;
  /* int64 [shards, 2]: the addresses of each one's table and scales, which cannot be checked */
  const seamops_tensor* addresses;
  int64_t num_rows; /* of all shards together */
  const seamops_tensor* out;
} seamops_embedding_fetch_shards_args;

SEAMOPS_API void seamops_embedding_fetch_shards_init(seamops_embedding_fetch_shards_args* args,
                                                     size_t struct_size);

SEAMOPS_API seamops_status seamops_embedding_fetch_shards_workspace_size(
    const seamops_embedding_fetch_shards_args* args, size_t* bytes);

SEAMOPS_API seamops_status
seamops_embedding_fetch_shards(const seamops_embedding_fetch_shards_args* args, void* workspace,
                               size_t workspace_bytes, void* stream, seamops_fault_record* faults);

/* ---- Sums the gradients of equal ids ---- */

typedef struct seamops_embedding_grad_args {
  size_t struct_size;
  const seamops_tensor* grad; /* [..., H] */
  const seamops_tensor* ids;  /* n in all */
  int64_t num_rows;
  seamops_dtype out_dtype;         /* if given, grad_rows must have it */
  double scale;                    /* 1; multiplies each sum */
  const seamops_tensor* grad_rows; /* [n, H]; unspecified past count */
  const seamops_tensor* row_ids;   /* int64 [n]: the distinct ids, ascending, then -1 */
  const seamops_tensor* count;     /* int64 [] */
} seamops_embedding_grad_args;

SEAMOPS_API void seamops_embedding_grad_init(seamops_embedding_grad_args* args, size_t struct_size);

SEAMOPS_API seamops_status
seamops_embedding_grad_workspace_size(const seamops_embedding_grad_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_embedding_grad(const seamops_embedding_grad_args* args,
                                                  void* workspace, size_t workspace_bytes,
                                                  void* stream, seamops_fault_record* faults);

/* ---- Removes duplicate ids, and groups the rest by the rank that owns them ---- */

typedef struct seamops_embedding_bucket_args {
  size_t struct_size;
  const seamops_tensor* ids; /* n in all */
  int64_t num_rows;          /* each of W ranks owns ceil(num_rows / W) */
  /* SEAMOPS_ABSENT packs the requests into n slots. Otherwise each owner has this many. */
  int64_t max_ids_per_rank;
  int32_t lenient; /* a bad id, or one too many, is padding and no fault */

  /* All int64. */
  const seamops_tensor* requests; /* [slots]: an id less its owner's first row, or -1 */
  const seamops_tensor* counts;   /* [W]: the requests to each owner */
  /* Like ids: each one's slot, or -1. embedding_fetch by these expands the rows that come back. */
  const seamops_tensor* places;
  /* [slots], or NULL: how many slots before this one are used, or -1 if it is not. embedding_fetch
   * by these spreads the sums that embedding_grad makes by `places` over the slots. */
  const seamops_tensor* sources;
} seamops_embedding_bucket_args;

SEAMOPS_API void seamops_embedding_bucket_init(seamops_embedding_bucket_args* args,
                                               size_t struct_size);

SEAMOPS_API seamops_status
seamops_embedding_bucket_workspace_size(const seamops_embedding_bucket_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_embedding_bucket(const seamops_embedding_bucket_args* args,
                                                    void* workspace, size_t workspace_bytes,
                                                    void* stream, seamops_fault_record* faults);

enum {
  SEAMOPS_UPDATE_SGD = 0,
  SEAMOPS_UPDATE_ROW_WISE_ADAGRAD = 1, /* squares is fp32 [rows] */
  SEAMOPS_UPDATE_SPARSE_ADAM = 2       /* means and squares are fp32 [rows, H] */
};

/* ---- One optimiser step on the rows that embedding_grad gave ---- */

typedef struct seamops_embedding_update_args {
  size_t struct_size;
  const seamops_tensor* table;
  const seamops_tensor* grad_rows; /* fp32 [n, H] */
  const seamops_tensor* row_ids;   /* [n]: ascending, then negative */
  int32_t rule;
  const seamops_tensor* means;
  const seamops_tensor* squares;
  double lr;
  double eps;   /* 1e-8 */
  double beta1; /* 0.9 */
  double beta2; /* 0.999 */
  int64_t step; /* 1 for the first */
  /* SEAMOPS_ABSENT rounds a 16-bit table to nearest. Otherwise rounding is stochastic, and depends
   * on the seed, the step, the column, and the row counted from first_row. */
  int64_t seed;
  int64_t first_row;
} seamops_embedding_update_args;

SEAMOPS_API void seamops_embedding_update_init(seamops_embedding_update_args* args,
                                               size_t struct_size);

SEAMOPS_API seamops_status
seamops_embedding_update_workspace_size(const seamops_embedding_update_args* args, size_t* bytes);

SEAMOPS_API seamops_status seamops_embedding_update(const seamops_embedding_update_args* args,
                                                    void* workspace, size_t workspace_bytes,
                                                    void* stream, seamops_fault_record* faults);

#ifdef __cplusplus
}
#endif

#endif
