/* The attention prologue from C, with no PyTorch: two tokens go into a paged cache on the CPU.
 *
 *   cc prologue.c -I<prefix>/include -L<prefix>/lib -lseamops -lm
 *
 * For a GPU, give its index and its memory, a stream, and a seamops_fault_record. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "seamops/attention.h"

enum { TOKENS = 2, Q_HEADS = 2, KV_HEADS = 1, WIDTH = 8, BLOCKS = 2, BLOCK_SIZE = 4, ROWS = 16 };
enum { HEADS = Q_HEADS + 2 * KV_HEADS };

#define TENSOR(array, dtype, ...)                                                   \
  seamops_contiguous(array, SEAMOPS_CPU, dtype,                                     \
                     (int32_t)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), \
                     (int64_t[]){__VA_ARGS__})

static float qkv[TOKENS][HEADS][WIDTH];
static float cos_sin[ROWS][WIDTH];
static float q[TOKENS][Q_HEADS][WIDTH];
static float k_cache[BLOCKS][BLOCK_SIZE][KV_HEADS][WIDTH];
static float v_cache[BLOCKS][BLOCK_SIZE][KV_HEADS][WIDTH];
static int32_t positions[TOKENS] = {0, 3};
static int32_t slots[TOKENS] = {2, 5};

static void fill_inputs(void) {
  for (int t = 0; t < TOKENS; ++t) {
    for (int head = 0; head < HEADS; ++head) qkv[t][head][0] = 1;
  }
  for (int row = 0; row < ROWS; ++row) {
    for (int pair = 0; pair < WIDTH / 2; ++pair) {
      const float angle = (float)row * powf(10000, -2.0F * (float)pair / WIDTH);
      cos_sin[row][pair] = cosf(angle);
      cos_sin[row][WIDTH / 2 + pair] = sinf(angle);
    }
  }
}

static seamops_status run_prologue(void) {
  const seamops_tensor qkv_tensor = TENSOR(qkv, SEAMOPS_FLOAT32, TOKENS, HEADS, WIDTH);
  const seamops_tensor table = TENSOR(cos_sin, SEAMOPS_FLOAT32, ROWS, WIDTH);
  const seamops_tensor q_tensor = TENSOR(q, SEAMOPS_FLOAT32, TOKENS, Q_HEADS, WIDTH);
  const seamops_tensor keys = TENSOR(k_cache, SEAMOPS_FLOAT32, BLOCKS, BLOCK_SIZE, KV_HEADS, WIDTH);
  const seamops_tensor values =
      TENSOR(v_cache, SEAMOPS_FLOAT32, BLOCKS, BLOCK_SIZE, KV_HEADS, WIDTH);
  const seamops_tensor position_tensor = TENSOR(positions, SEAMOPS_INT32, TOKENS);
  const seamops_tensor slot_tensor = TENSOR(slots, SEAMOPS_INT32, TOKENS);

  seamops_qkv_norm_rope_cache_args args;
  seamops_qkv_norm_rope_cache_init(&args, sizeof args);
  args.qkv = &qkv_tensor;
  args.cos_sin = &table;
  args.k_cache = &keys;
  args.v_cache = &values;
  args.slot_mapping = &slot_tensor;
  args.positions = &position_tensor;
  args.q_out = &q_tensor;

  size_t bytes = 0;
  seamops_status status = seamops_qkv_norm_rope_cache_workspace_size(&args, &bytes);
  if (status != SEAMOPS_OK) return status;
  void* workspace = malloc(bytes);
  status = seamops_qkv_norm_rope_cache(&args, workspace, bytes, NULL, NULL);
  free(workspace);
  return status;
}

int main(void) {
  fill_inputs();
  if (run_prologue() != SEAMOPS_OK) {
    fprintf(stderr, "%s\n", seamops_last_error());
    return EXIT_FAILURE;
  }
  const float* key = k_cache[5 / BLOCK_SIZE][5 % BLOCK_SIZE][0];
  printf("Slot 5 holds (1, 0) turned by 3 radians: (%.4f, %.4f)\n", key[0], key[WIDTH / 2]);
  if (key[0] != cos_sin[3][0] || key[WIDTH / 2] != cos_sin[3][WIDTH / 2]) return EXIT_FAILURE;

  slots[1] = BLOCKS * BLOCK_SIZE;
  if (run_prologue() != SEAMOPS_FAULT) return EXIT_FAILURE;
  printf("A slot past the cache is refused: %s\n", seamops_last_error());
  return EXIT_SUCCESS;
}
