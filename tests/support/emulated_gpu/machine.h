/* What a kernel that was translated from PTX runs on: memory, number types, tensor cores and the order of threads. */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t Bits;
typedef enum { AT_WARP_SYNC, AT_BARRIER, FINISHED } Stop;
typedef struct { int index, resume_at, exchanges; Stop stop; Bits *registers; } Thread;
typedef struct { Bits begin, end; } Range;
typedef struct { Bits words[32]; float a[16][16], b[16][8]; } Exchange;
typedef struct {
    unsigned grid[3], threads, shared_bytes, range_count;
    const Range *ranges;
    const Bits *parameters;
} Launch;

static Launch launch;
static unsigned block[3];
static char shared[228 << 10], fault[200];
static jmp_buf on_fault;
static Exchange exchanges[2]; /* A lane may fill the next before the others have read the last. */
#define LANE (thread->index % 32)
#define EXCHANGE (exchanges + thread->exchanges % 2)
#define STOP(why, label) do { thread->resume_at = label; return why; case label:; } while (0)

static inline float from_f32(Bits bits) { return (union { uint32_t u; float f; }){.u = bits}.f; }
static inline Bits to_f32(float value) { return (union { uint32_t u; float f; }){.f = value}.u; }
static inline float from_bf16(Bits bits) { return from_f32(bits << 16); }
static inline Bits to_bf16(float x) { return isnan(x) ? 0x7FFF : (to_f32(x) + 0x7FFF + (to_f32(x) >> 16 & 1)) >> 16; }
static inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }

static inline float from_f16(Bits bits) {
    float size = from_f32((bits & 0x7FFF) << 13) * 0x1p112f;
    if (size >= 65536) size = size > 65536 ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

static inline Bits to_f16(float x) {
    Bits sign = to_f32(x) >> 16 & 0x8000, size = to_f32(fabsf(x));
    if (!(fabsf(x) < 65520)) return isnan(x) ? 0x7FFF : sign | 0x7C00;
    if (fabsf(x) < 0x1p-14f) return sign | (Bits)rintf(fabsf(x) * 0x1p24f);
    return sign | (((size + 0xFFF + (size >> 13 & 1)) >> 13) - (112 << 10));
}

static inline float from_half(Bits bits, int is_bfloat) { return is_bfloat ? from_bf16(bits) : from_f16(bits); }

static void fail(const char *what, Bits address) {
    snprintf(fault, sizeof fault, "%s at %#lx in block %u, %u, %u", what, address, block[0], block[1], block[2]);
    longjmp(on_fault, 1);
}

static char *global_at(Bits address, unsigned size) {
    if (address & (size - 1)) fail("misaligned address", address);
    for (const Range *range = launch.ranges; range < launch.ranges + launch.range_count; range++)
        if (range->begin <= address && address + size <= range->end) return (char *)address;
    return fail("access outside the kernel's tensors", address), NULL;
}

static char *shared_at(uint32_t address, unsigned size) {
    if (address & (size - 1) || (Bits)address + size > launch.shared_bytes) fail("bad shared address", address);
    return shared + address;
}

static char *param_at(Bits address, unsigned size) { return (char *)launch.parameters + address; }

static void copy_to_shared(uint32_t target, Bits source, unsigned size, unsigned present) {
    memset(shared_at(target, size), 0, size);
    if (present) memcpy(shared + target, global_at(source, size), present);
}

static Bits permute(Bits low, Bits high, unsigned selectors) {
    Bits result = 0;
    for (int index = 0; index < 4; index++, selectors >>= 4) {
        uint8_t byte = (high << 32 | low) >> 8 * (selectors & 7);
        result |= (Bits)(uint8_t)(selectors & 8 ? (int8_t)byte >> 7 : byte) << 8 * index;
    }
    return result;
}

/* One of a lane's two elements of an 8×8 matrix, whose rows' addresses the lanes have exchanged. */
static uint16_t *fragment_at(Thread *thread, int matrix, int half, int is_transposed) {
    int row = LANE / 4, column = LANE % 4 * 2 + half;
    char *start = shared_at(EXCHANGE->words[8 * matrix + (is_transposed ? column : row)], 16);
    return (uint16_t *)start + (is_transposed ? row : column);
}

static void give_a(Thread *thread, int part, Bits pair, int is_bfloat) {
    float *place = &EXCHANGE->a[LANE / 4 + part % 2 * 8][LANE % 4 * 2 + part / 2 * 8];
    place[0] = from_half(pair, is_bfloat), place[1] = from_half(pair >> 16, is_bfloat);
}

static void give_b(Thread *thread, int part, Bits pair, int is_bfloat) {
    for (int half = 0; half < 2; half++)
        EXCHANGE->b[LANE % 4 * 2 + part * 8 + half][LANE / 4] = from_half(pair >> 16 * half, is_bfloat);
}

/* An element of a wgmma operand in shared memory. `outer` is its row in A, or its column in B. */
static float described(Bits descriptor, int outer, int k, int is_transposed, int is_bfloat) {
    uint32_t at = descriptor % 0x4000 * 16, leading = (descriptor >> 16) % 0x4000 * 16;
    uint32_t stride = (descriptor >> 32) % 0x4000 * 16, width = 256 >> (descriptor >> 62);
    if (width == 256) fail("not emulated: an operand without a swizzle", at);
    if (is_transposed) at += outer * 2 / width * leading + outer * 2 % width + k / 8 * stride + k % 8 * width;
    else at += outer / 8 * stride + outer % 8 * width + k * 2;
    return from_half(*(uint16_t *)shared_at(at ^ (at >> 7) % (width / 16) * 16, 2), is_bfloat);
}

static void give_described_a(Thread *thread, Bits descriptor, int is_transposed, int is_bfloat) {
    for (int k = LANE / 16 * 8; k < LANE / 16 * 8 + 8; k++)
        EXCHANGE->a[LANE % 16][k] =
            described(descriptor, thread->index / 32 % 4 * 16 + LANE % 16, k, is_transposed, is_bfloat);
}

/* Adds a row of A times a column of B to a lane's accumulator. B is the exchanged one if there is no descriptor. */
static Bits accumulate(Thread *thread, int part, Bits sum, Bits descriptor, int is_transposed, int is_bfloat) {
    int row = LANE / 4 + part / 2 % 2 * 8, column = part / 4 * 8 + LANE % 4 * 2 + part % 2;
    float total = from_f32(sum);
    for (int k = 0; k < 16; k++)
        total += EXCHANGE->a[row][k] *
                 (descriptor ? described(descriptor, column, k, is_transposed, is_bfloat) : EXCHANGE->b[k][column]);
    return to_f32(total);
}

static Stop resume(Thread *thread);

/* A warp runs on to the next barrier before another starts, so a missing barrier gives a wrong result every time. */
static void run_block(Thread *threads, int backwards) {
    for (int unfinished = 1; unfinished--;)
        for (unsigned turn = 0; turn < launch.threads; turn += 32) {
            Thread *warp = threads + (backwards ? launch.threads - 32 - turn : turn);
            while (warp->stop != FINISHED) {
                for (Thread *thread = warp; thread < warp + 32; thread++) thread->stop = resume(thread);
                for (Thread *thread = warp; thread < warp + 32; thread++)
                    if (thread->stop != warp->stop) fail("a warp did not reach a sync together", thread->index);
                if (warp->stop == AT_BARRIER) unfinished = 1;
                if (warp->stop != AT_WARP_SYNC) break;
            }
        }
}

/* Gives the fault, or NULL. Every other launch takes its blocks in the opposite order. */
const char *run(const Launch *wanted) {
    static Thread threads[1024];
    static Bits registers[1024][REGISTERS];
    static unsigned launches;
    if (setjmp(on_fault)) return fault;
    launch = *wanted, launches++;
    Bits count = (Bits)launch.grid[0] * launch.grid[1] * launch.grid[2];
    for (Bits turn = 0; turn < count; turn++) {
        Bits number = launches % 2 ? count - 1 - turn : turn;
        for (int axis = 0; axis < 3; number /= launch.grid[axis++]) block[axis] = number % launch.grid[axis];
        memset(shared, 0xFF, launch.shared_bytes); /* NaN, in every float type. */
        for (unsigned index = 0; index < launch.threads; index++)
            threads[index] = (Thread){.index = index, .registers = registers[index]};
        run_block(threads, (launches / 2 + turn) % 2);
    }
    return NULL;
}
