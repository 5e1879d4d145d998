// What an export generates: the model's functions for each variant, and its description.

#pragma once

#include "precast.h"

typedef struct {
  void *data;
  int64_t shape[2];
} pc_tensor;

// Returns the address of its result in the workspace. It needs a deep stack, and checks no index.
typedef void *pc_function(const pc_tensor *inputs, const char *weights, char *workspace);

// The inputs of `step`. Each cache group then adds its pool, and either its slots and page table or its two states.
enum { PC_TOKENS, PC_POSITIONS, PC_QUERY_STARTS, PC_KV_LENGTHS, PC_OUTPUT_ROWS, PC_POOLS };
enum { PC_INPUTS_A_GROUP = 3 };

typedef struct {
  size_t workspace_bytes;
  pc_function *step, *head, *log_softmax, *sample;
  pc_function *encode;
} pc_program;

typedef struct {
  const char *name;
  const char *const *features;  // Ends with NULL.
  const pc_program *program;
} pc_variant;

typedef struct {
  bool recurrent;
  size_t page_bytes;
  size_t window;  // 0 for none.
} pc_group;

typedef struct {
  size_t start, size;
  bool on_disk;  // Whether it is a table so large, and so sparsely read, that only the rows in use are fetched.
} pc_extent;

typedef struct {
  const char *name, *quantization, *label;
  const pc_variant *variants;  // Fastest first.
  size_t variant_count;

  // The file of weights has a header, any text tables, and the tensors. The digest covers the first two.
  size_t tables_start, tensors_start, file_bytes;
  uint64_t digest;
  const char *file_format;
  const pc_extent *extents;
  size_t extent_count;

  size_t context, step_tokens, page_tokens;
  size_t dimensions;
  size_t vocabulary;  // The head may have further rows, for which the tokenizer has no token.
  const pc_group *groups;
  size_t group_count;

  const int32_t *stop_tokens, *suppressed_tokens;
  size_t stop_token_count, suppressed_token_count;
  precast_sampling sampling;
} pc_description;

extern const pc_description pc_export;
