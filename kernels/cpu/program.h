// A program is a recorded step: a run of records, each a Header and then the fields of its operation.
// Every field is 8 bytes wide. `ops.py` writes them in the order given here, after checking every shape.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

enum {
  PANEL = 16,         // Rows that are stored side by side, so that a product needs no horizontal sum.
  BLOCK = 32,         // Columns whose activations share one int8 scale.
  PAGE_TOKENS = 128,  // Positions in a page of the KV cache, as in `cache_spec.py`.
  MAX_HEAD_SIZE = 576,
  MAX_FIT_COLUMNS = 2048,
  MAX_DECODE_TOKENS = 12, // A token and its drafts, as in `kernels/ops.py`.
};

// Each operation's opcode, kernel and record. Python gets the opcodes and the records' sizes from `module.c`.
#define EACH_OPERATION(X) \
  X(EMBED, embed, Embed) \
  X(NORM, norm, Norm) \
  X(LINEAR, linear, Linear) \
  X(ROTATE, rotate, Rotate) \
  X(STORE, store, Store) \
  X(ATTEND, attend, Attend) \
  X(ACTIVATE, activate, Activate) \
  X(GATE, gate, Gate) \
  X(CLAMPED_SWIGLU, clamped_swiglu, ClampedSwiglu) \
  X(COPY_HEADS, copy_heads, CopyHeads) \
  X(ADD, add, Elementwise) \
  X(SCALE, scale, Elementwise) \
  X(SOFTCAP, softcap, Elementwise) \
  X(GATHER, gather, Gather) \
  X(ROUTE, route, Route) \
  X(EXPERT_LINEAR, expert_linear, ExpertLinear) \
  X(ADD_EXPERT_BIAS, add_expert_bias, ExpertBias) \
  X(COMBINE, combine, Combine) \
  X(CONVOLVE, convolve, Convolve) \
  X(DELTA_RULE, delta_rule, DeltaRule) \
  X(SELECTIVE_SCAN, selective_scan, SelectiveScan) \
  X(FIT_COLUMNS, fit_columns, FitColumns) \
  X(READ_THROUGH, read_through, ReadThrough)

#define AS_OPCODE(opcode, kernel, Record) opcode,
typedef enum { EACH_OPERATION(AS_OPCODE) OPERATION_COUNT } Operation;

typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8, AFFINE, TABLE } Format;
typedef enum { SILU, GELU, RELU2, SIGMOID, IDENTITY } Activation;

typedef struct { int64_t operation, bytes; } Header;

// One row per token. A stride of 0 gives every token the same row.
typedef struct { float *data; int64_t stride, width; } Rows;

// Dense:  values[panel][column][PANEL].
// Packed: values[panel][block][bit plane][PANEL][4], scales[panel][group][scale, offset?][PANEL]; see `layouts.py`.
typedef struct {
  int64_t format, rows, columns;
  const uint8_t *values;
  int64_t bits, level_bits, group, blocks; // A level is what a code stands for, plus half its range.
  const uint16_t *scales; // NULL when all are 1.
  int64_t has_offsets, rounds_per_token, rotation;
  // For each code in a nibble, 16 bytes that give its centroid as a level, by the nibble's value.
  const uint8_t *centroids;
  const int32_t *column_order; // The input that each column multiplies, for each expert. NULL if they are in order.
  double multiplier;
} Matrix;

// The address of each page of a KV cache, or of each slot of a recurrent state. It grows between steps.
typedef struct { uint8_t *const *blocks; } MemoryPool;

// `kv_cache.h` describes a page.
typedef struct {
  int64_t format, heads, head_size, window, hadamard_size;
  int64_t page_table; // Which of a chunk's tables it uses.
  const MemoryPool *pages;
} Cache;

typedef struct { Rows out; const int32_t *ids; Matrix table; } Embed;
typedef struct { Rows out, x; const float *weight; int64_t size, weight_stride; double epsilon; } Norm;
typedef struct { Rows out; Matrix matrix; } Projection;
typedef struct { Rows x; int64_t count; Projection projections[]; } Linear; // All take the same rounded inputs.
typedef struct { Rows x, rope_table; int64_t head_size; } Rotate;
typedef struct { Cache cache; Rows keys, values; } Store;
typedef struct { Rows out, queries; Cache cache; double scale, softcap; const float *sinks; } Attend;
typedef struct { Rows out, x; int64_t activation; } Activate;
typedef struct { Rows out, gate, up; int64_t activation; } Gate;
typedef struct { Rows out, gate, up; double alpha, limit; } ClampedSwiglu;
typedef struct { Rows out, x; int64_t heads, offset; } CopyHeads;
typedef struct { Rows out, x; double factor; } Elementwise;
typedef struct { Rows out, x; } Gather;
// A choice is k expert numbers, then k weights.
typedef struct { Rows choice, logits; int64_t normalize; const float *sigmoid_bias; } Route;
typedef struct { Rows out, x, choice; Matrix matrix; int64_t experts; } ExpertLinear;
typedef struct { Rows out, choice; const float *bias; int64_t experts; } ExpertBias;
typedef struct { Rows out, x, choice; } Combine;
typedef struct {
  Rows out, x, taps;
  const float *bias;
  const MemoryPool *history;
  int64_t tap_count, activation;
} Convolve;
typedef struct {
  Rows out, queries, keys, values, decay, beta_logits;
  const float *rate, *decay_bias;
  const MemoryPool *state;
  int64_t key_heads;
} DeltaRule;
typedef struct {
  Rows out, x, b, c, time_step;
  const float *rate, *step_bias, *skip;
  const MemoryPool *state;
  int64_t groups;
} SelectiveScan;
// `size` columns from `first` on, of row-major `weights`. `width` includes the padding, which counts as zeros.
typedef struct {
  const uint8_t *weights;
  int64_t format, rows, columns, width, bits, group, rotation;
  uint8_t *planes;
  uint16_t *scales;
  const float *trial_levels;
  int64_t trial_count, first, size;
  const float *importance;
  const float *feedback; // NULL for none.
} FitColumns;
typedef struct { const uint8_t *data; int64_t bytes; } ReadThrough;

// The rows that one sequence has in a step.
typedef struct {
  int64_t first_row, tokens, position, state_slot, outputs, drafts, draft_slots[MAX_DECODE_TOKENS - 1];
  int64_t sees_ahead[2]; // In a layer with full attention, and in one with a sliding window.
} Chunk;

typedef struct {
  Pool *pool;
  void *scratch;
  size_t scratch_bytes;
  int64_t count; // The step's tokens.
  const Chunk *chunks;
  int64_t chunk_count;
  // First origins[page table][chunk]. Entry i of that chunk's table is then page_tables[origin + i].
  const int64_t *page_tables;
} Runtime;

// A kernel returns false when it is out of memory.
typedef bool (*Kernel)(Runtime *runtime, const void *record);
typedef struct {
  const char *name;
  Kernel kernels[OPERATION_COUNT];
} InstructionSet;

// The sets that this CPU can run, best first; NULL after the last.
const InstructionSet *instruction_set(int index);

// Memory that lasts until the next call; NULL when there is none.
void *runtime_scratch(Runtime *runtime, size_t bytes);

// Says what the next programs run on: at least one chunk.
void set_step(Runtime *runtime, const Chunk *chunks, int64_t chunk_count, const int64_t *page_tables);

// Adds each operation's time to `seconds[operation]`, unless that is NULL.
bool run_program(Runtime *runtime, const InstructionSet *set, const uint8_t *program, size_t bytes, double *seconds);

#if defined(__x86_64__) && (defined(__clang__) ? __clang_major__ >= 14 : __GNUC__ >= 11)
#define HAS_AVX_VNNI 1
#endif
#if defined(__aarch64__) && (defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 10)
#define HAS_I8MM 1
#endif
