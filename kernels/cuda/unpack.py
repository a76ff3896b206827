"""From packed codes to weights, in registers."""

import triton
import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.inputs import TOKEN, StepInputs, read_field
from chatui.kernels.cuda.launch import Launch, jit, power_of_two, tiles
from chatui.kernels.cuda.matrices import CudaMatrix

INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)
# Each lane of a warp holds a centroid, loaded once however often this stands, and a code's low five bits name a lane.
SHUFFLE = tl.constexpr("""{
    .reg .b32 lane, held; .reg .b64 address;
    mov.u32 lane, %laneid; mad.wide.u32 address, lane, 4, $1; ld.global.nc.b32 held, [address];
    shfl.sync.idx.b32 $0, held, $2, 31, -1;
}""")
LOAD = tl.constexpr("{ .reg .b64 address; mad.wide.u32 address, $2, 4, $1; ld.global.nc.b32 $0, [address]; }")


@jit
def look_up(centroids: tl.tensor, code: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Of the low `BITS` of `code`. For a plain load, Triton may send each address through shared memory."""
    if INTERPRETING:  # It runs no PTX.
        centroid = tl.load(centroids + (code & (1 << BITS) - 1))
    elif BITS <= 4:
        centroid = tl.inline_asm_elementwise(SHUFFLE, "=r,l,r", [centroids.to(tl.int64), code], tl.float32, True, 1)
    else:
        centroid = tl.inline_asm_elementwise(LOAD, "=r,l,r", [centroids.to(tl.int64), code & 255], tl.float32, True, 1)
    return centroid


@jit
def _weight(loaded: tl.tuple, centroids: tl.tensor, COLUMN: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """That column of each word."""
    LOW: tl.constexpr = FORMAT.low_bits
    HIGH: tl.constexpr = FORMAT.bits - LOW
    words, high_words, scales, offsets = loaded
    BIT: tl.constexpr = COLUMN % 4 * 8 + COLUMN // 4 * LOW
    AT: tl.constexpr = 0 if HIGH > 0 or FORMAT.has_table else BIT % 16  # Where the code stays, to save its shift.
    code = words >> BIT - AT & (1 << LOW) - 1 << AT
    if HIGH > 0:
        code |= (high_words >> COLUMN % 4 * 8 + COLUMN // 4 * HIGH & (1 << HIGH) - 1) << LOW
    if not FORMAT.has_table:
        # The code as the mantissa of a power of two: a conversion runs at an eighth of the speed on many GPUs.
        weight = (code | 150 - AT << 23).to(tl.float32, bitcast=True) - (2.0 ** (23 - AT) + (1 << FORMAT.bits - 1))
    elif FORMAT.bits == 1:
        weight = tl.where(code == 0, tl.load(centroids), tl.load(centroids + 1))
    else:
        weight = look_up(centroids, words >> BIT, FORMAT.bits)
    if FORMAT.factors >= 1:
        weight *= scales
    if FORMAT.factors == 2:
        weight += offsets
    return weight


@jit
def _joined_weights(
    loaded: tl.tuple,
    centroids: tl.tensor,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    END: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Columns `FIRST:END:STEP` of each word. A join stays in one thread; a broadcast would take many."""
    if STEP == END:
        weights = _weight(loaded, centroids, FIRST, FORMAT)
    else:
        even = _joined_weights(loaded, centroids, FIRST, 2 * STEP, END, FORMAT)
        weights = tl.join(even, _joined_weights(loaded, centroids, FIRST + STEP, 2 * STEP, END, FORMAT))
    return weights


@jit
def _packed_tile(
    matrix: tl.tuple, row: tl.tensor, start: tl.tensor, FORMAT: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Factors are loaded for each word, so that no thread needs another's."""
    LOW: tl.constexpr = FORMAT.low_bits
    HIGH: tl.constexpr = FORMAT.bits - LOW
    weights, factors, centroids, _ = matrix
    panel, lane = (row // 16).to(tl.int64)[:, None], (row % 16)[:, None]
    word = start // (32 // LOW) + tl.arange(0, DEPTH // 32 * LOW)[None, :]
    inside = word < FORMAT.width // 32 * LOW
    block = weights + (panel * (FORMAT.width // 32) + word // LOW) * (FORMAT.bits * 16) + lane
    group = panel * (FORMAT.width // FORMAT.group) + word // (FORMAT.group * LOW // 32)
    words = tl.load(block + word % LOW * 16, inside, 0)
    high_words, scales, offsets = words, words, words  # Never used unless they are loaded.
    if HIGH > 0:
        first_bit = word % LOW * (8 // LOW * HIGH)  # Of this word's quads, along the high planes.
        high_words = tl.load(block + (LOW + first_bit // 8) * 16, inside, 0) >> first_bit % 8
    if FORMAT.factors >= 1:
        scales = tl.load(factors + group * (FORMAT.factors * 16) + lane, inside, 0).to(tl.float32)
    if FORMAT.factors == 2:
        offsets = tl.load(factors + group * 32 + 16 + lane, inside, 0).to(tl.float32)
    tile = _joined_weights((words, high_words, scales, offsets), centroids, 0, 1, 32 // LOW, FORMAT)
    return tl.reshape(tile, (row.shape[0], DEPTH))


@jit
def weight_tile(
    matrix: tl.tuple, row: tl.tensor, start: tl.tensor, FORMAT: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Columns `start` to `start + DEPTH`, both multiples of 64, of rows that exist; without the multiplier."""
    if FORMAT.bits == 0:
        column = start + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(matrix[0] + row.to(tl.int64)[:, None] * FORMAT.columns + column, column < FORMAT.columns, 0)
    else:
        tile = _packed_tile(matrix, row, start, FORMAT, DEPTH)
    return tile


@jit
def embed_kernel(
    out: tl.tensor,
    out_stride: tl.tensor,
    inputs: tl.tensor,
    matrix: tl.tuple,
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token, start = tl.program_id(0), tl.program_id(1) * DEPTH
    tile = weight_tile(matrix, read_field(inputs, token + tl.arange(0, 1), TOKEN), start, FORMAT, DEPTH)
    column = start + tl.arange(0, DEPTH)[None, :]
    tl.store(out + token * out_stride + column, tile.to(tl.float32) * matrix[3], column < FORMAT.columns)


@jit
def expand_kernel(
    out: tl.tensor, matrix: tl.tuple, first: tl.tensor, FORMAT: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    start, row = tl.program_id(0) * DEPTH, tl.program_id(1) * 32 + tl.arange(0, 32)
    tile = weight_tile(matrix, first * 32 + row, start, FORMAT, DEPTH)
    column = start + tl.arange(0, DEPTH)[None, :]
    tl.store(out + row[:, None] * FORMAT.columns + column, tile * matrix[3], column < FORMAT.columns)


def embed(out: Tensor, inputs: StepInputs, table: CudaMatrix, count: int) -> Launch:
    depth = power_of_two(table.format.columns, least=64, most=1024)
    grid = count, tiles(table.format.columns, depth)
    return Launch(embed_kernel, grid, out, out.stride(0), inputs.array, table.parts, FORMAT=table.format, DEPTH=depth)


def expand(out: Tensor, matrix: CudaMatrix, first: int, rows: int) -> Launch:
    """Writes rows of a packed matrix to `out`, in whole pairs of panels."""
    grid = tiles(matrix.format.columns, 128), tiles(rows, 32)
    return Launch(expand_kernel, grid, out, matrix.parts, first // 32, FORMAT=matrix.format, DEPTH=128)
