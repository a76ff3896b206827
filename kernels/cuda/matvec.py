"""A matrix times one vector, which is nearly all of a decode step.

A program takes whole rows, so nothing is summed across programs. In a packed matrix a thread takes four rows of a
block: each plane is one 16-byte load, and each activation that it widens serves four weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.launch import Launch, jit, power_of_two, tiles
from chatui.kernels.cuda.matrices import CudaMatrix, Format
from chatui.kernels.cuda.unpack import look_up
from chatui.kernels.layouts import BLOCK, PANEL

# A code masked out of its word is, read as a float, the subnormal code * 2^(its lowest bit - 149). The GPU multiplies
# those at full speed, so a weight costs one AND and one FMA, with no shift or conversion. The activations are scaled
# by 2^LIFT, which makes the products normal numbers and so loses nothing.
LIFT = tl.constexpr(80)
WARPS_PER_SM = 24  # Enough loads in flight to cover the latency of memory.
# Left to itself, the assembler saves registers by loading each plane just before its use, so the waits add up.
PACKED_REGISTERS = 64


@dataclass(frozen=True)
class MatvecTiling:
    rows: int
    depth: int  # The columns that a program takes at once.
    warps: int
    loads_quads: bool  # Whether four activations come in one load.


@jit
def _activation(
    x: tl.tensor, block: tl.tensor, COLUMN: tl.constexpr, FORMAT: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """That column of each block."""
    if TILING.loads_quads:
        quad = tl.load(x.to(tl.pointer_type(tl.int64)) + block * 8 + COLUMN // 4, block < FORMAT.columns // 32, 0)
        pair = (quad >> 32 * (COLUMN % 4 // 2)).to(tl.int32)
        if x.dtype.element_ty == tl.bfloat16:
            value = (pair & -65536 if COLUMN % 2 else pair << 16).to(tl.float32, bitcast=True)
        else:
            value = (pair >> 16 * (COLUMN % 2)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = tl.load(x + block * 32 + COLUMN, block * 32 + COLUMN < FORMAT.columns, 0).to(tl.float32)
    return value


@jit
def _quad(planes: tl.tensor, inside: tl.tensor, QUAD: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """A word with a code in each byte. Only codes that are stored in two parts are moved to the bytes' low ends."""
    LOW: tl.constexpr = FORMAT.low_bits
    HIGH: tl.constexpr = FORMAT.bits - LOW
    if HIGH > 0:
        low = tl.load(planes + QUAD * LOW // 8 * 16, inside, 0) >> QUAD * LOW % 8
        high = tl.load(planes + (LOW + QUAD * HIGH // 8) * 16, inside, 0) >> QUAD * HIGH % 8
        word = low & 0x01010101 * ((1 << LOW) - 1) | high << LOW & 0x03030303 << LOW
    else:
        word = tl.load(planes + QUAD * LOW // 8 * 16, inside, 0)
    return word


@jit
def _term(
    word: tl.tensor, value: tl.tensor, centroids: tl.tensor, COLUMN: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """value * centroid, or value * code * 2^(LIFT - 149)."""
    BIT: tl.constexpr = COLUMN % 4 * 8 + (0 if FORMAT.bits > FORMAT.low_bits else COLUMN // 4 * FORMAT.bits % 8)
    MASK: tl.constexpr = (1 << FORMAT.bits) - 1
    if FORMAT.has_table and FORMAT.bits > 1:
        term = look_up(centroids, word >> BIT, FORMAT.bits) * value
    else:
        code = word >> BIT // 16 * 16 & MASK << BIT % 16
        term = code.to(tl.float32, bitcast=True) * (value * 2.0 ** (LIFT - BIT % 16))
    return term


@jit
def _packed_rows(
    x: tl.tensor, matrix: tl.tuple, first: tl.tensor, FORMAT: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    BLOCKS: tl.constexpr = TILING.depth // 32
    RUN: tl.constexpr = 16 if FORMAT.group == 16 else 32  # The columns of a block that share their factors.
    weights, factors, centroids, _ = matrix
    lane = tl.arange(0, 16)[None, :]
    weights += first * (FORMAT.width // 32 * FORMAT.bits)
    factors += first * (FORMAT.width // FORMAT.group * FORMAT.factors)
    if FORMAT.has_table:  # Used for one bit alone: two centroids are evenly spaced, whatever they are.
        lowest = tl.load(centroids)
        spacing = (tl.load(centroids + 1) - lowest) * 2.0 ** (149 - LIFT)
    else:
        lowest = -1.0 * (1 << FORMAT.bits - 1)
        spacing = 2.0 ** (149 - LIFT)
    sums = tl.zeros((BLOCKS, 16), tl.float32)
    for start in range(0, FORMAT.width // 32, BLOCKS):
        block = start + tl.arange(0, BLOCKS)[:, None]
        inside = block < FORMAT.width // 32
        planes = weights + block * (FORMAT.bits * 16) + lane
        for run in tl.static_range(0, 32, RUN):
            total = tl.zeros((BLOCKS, 16), tl.float32)
            x_total = tl.zeros((BLOCKS, 1), tl.float32)
            for quad in tl.static_range(run // 4, (run + RUN) // 4):
                word = _quad(planes, inside, quad, FORMAT)
                for column in tl.static_range(quad * 4, quad * 4 + 4):
                    value = _activation(x, block, column, FORMAT, TILING)
                    total += _term(word, value, centroids, column, FORMAT)
                    x_total += value
            if not FORMAT.has_table or FORMAT.bits == 1:
                total = total * spacing + x_total * lowest
            group = factors + (block * 32 + run) // FORMAT.group * (FORMAT.factors * 16) + lane
            if FORMAT.factors >= 1:
                total *= tl.load(group, inside, 0).to(tl.float32)
            if FORMAT.factors == 2:
                total += tl.load(group + 16, inside, 0).to(tl.float32) * x_total
            sums += total
    return tl.sum(sums, 0)


@jit
def _dense_rows(
    x: tl.tensor, weights: tl.tensor, wanted: tl.tensor, COLUMNS: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    row = tl.arange(0, TILING.rows)[:, None]
    DEPTH: tl.constexpr = TILING.depth
    sums = tl.zeros((row.shape[0], DEPTH), tl.float32)
    for start in range(0, COLUMNS, TILING.depth):
        column = start + tl.arange(0, TILING.depth)[None, :]
        inside = column < COLUMNS
        values = tl.load(weights + row * COLUMNS + column, inside & (row < wanted), 0, eviction_policy="evict_first")
        sums += values.to(tl.float32) * tl.load(x + column, inside, 0).to(tl.float32)
    return tl.sum(sums, 1)


@jit
def _multiply_rows(
    out: tl.tensor,
    x: tl.tensor,
    matrix: tl.tuple,
    first: tl.tensor,
    wanted: tl.tensor,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """out[i] = x · row (first + i), for each i of the tile that is below `wanted`."""
    if FORMAT.bits == 0:
        sums = _dense_rows(x, matrix[0] + first.to(tl.int64) * FORMAT.columns, wanted, FORMAT.columns, TILING)
    else:
        sums = _packed_rows(x, matrix, first.to(tl.int64), FORMAT, TILING)
    row = tl.arange(0, TILING.rows)
    tl.store(out + row, sums * matrix[3], row < wanted)


@jit
def matvec_kernel(
    x: tl.tensor, outs: tl.tuple, matrices: tl.tuple, HEIGHTS: tl.constexpr, FORMAT: tl.constexpr, TILING: tl.constexpr
) -> None:
    """The programs are dealt to several matrices in turn, so that k and v do not each get a half-empty GPU."""
    first = tl.program_id(0) * TILING.rows
    beyond = first
    out, matrix, wanted = outs[0], matrices[0], HEIGHTS[0] - first
    for index in tl.static_range(1, len(outs)):
        beyond -= (HEIGHTS[index - 1] + TILING.rows - 1) // TILING.rows * TILING.rows
        if beyond >= 0:
            out, matrix, first, wanted = outs[index], matrices[index], beyond, HEIGHTS[index] - beyond
    _multiply_rows(out + first, x, matrix, first, wanted, FORMAT, TILING)


@jit
def expert_matvec_kernel(
    out: tl.tensor,
    x: tl.tensor,
    choice: tl.tensor,
    strides: tl.tuple,
    matrix: tl.tuple,
    HEIGHT: tl.constexpr,
    X_STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    first, rank, token = tl.program_id(0) * TILING.rows, tl.program_id(1), tl.program_id(2)
    out += token * strides[0] + rank * HEIGHT
    x += token * strides[1] + rank * X_STEP
    expert = tl.load(choice + token * strides[2] + rank).to(tl.int32)
    _multiply_rows(out + first, x, matrix, expert * HEIGHT + first, HEIGHT - first, FORMAT, TILING)


def matvec(x: Tensor, projections: Sequence[tuple[Tensor, CudaMatrix]], sm_count: int) -> Launch:
    """The first row of `x` times matrices of one format."""
    outs, matrices = zip(*projections, strict=True)
    form, heights = matrices[0].format, tuple(matrix.rows for matrix in matrices)
    tiling = _tiling(x, form, sum(heights), sm_count)
    grid = (sum(tiles(height, tiling.rows) for height in heights),)
    parts = tuple(matrix.parts for matrix in matrices)
    return Launch(matvec_kernel, grid, x, outs, parts, heights, form, tiling, **_options(form, tiling))


def expert_matvec(
    out: Tensor, x: Tensor, matrix: CudaMatrix, choice: Tensor, experts: int, sm_count: int, count: int
) -> Launch:
    height, chosen, form = matrix.rows // experts, choice.shape[1] // 2, matrix.format
    tiling = _tiling(x, form, height * chosen, sm_count)
    buffers = out, x, choice, (out.stride(0), x.stride(0), choice.stride(0))
    constants = height, 0 if x.shape[1] == form.columns else form.columns, form, tiling
    grid = tiles(height, tiling.rows), chosen, count
    return Launch(expert_matvec_kernel, grid, *buffers, matrix.parts, *constants, **_options(form, tiling))


def _options(form: Format, tiling: MatvecTiling) -> dict[str, int | None]:
    return {"num_warps": tiling.warps, "maxnreg": PACKED_REGISTERS if form.bits else None}


def _tiling(x: Tensor, form: Format, height: int, sm_count: int) -> MatvecTiling:
    """The fewer the rows, the more warps share each."""
    if form.bits:
        rows, columns_per_warp = PANEL, 8 * BLOCK
    else:
        rows = 4 if height >= 16 * sm_count else 2
        columns_per_warp = 512 // x.element_size()
    to_fill_gpu = power_of_two(tiles(sm_count * WARPS_PER_SM, tiles(height, rows)), least=4, most=16)
    warps = min(to_fill_gpu, power_of_two(tiles(form.columns, columns_per_warp)))
    return MatvecTiling(rows, warps * columns_per_warp, warps, _can_load_quads(x, form))


def _can_load_quads(x: Tensor, form: Format) -> bool:
    is_packed, has_16_bits = form.bits > 0, x.element_size() == 2
    rows_are_aligned = x.data_ptr() % 8 == 0 and x.stride(0) % 4 == 0
    return is_packed and has_16_bits and rows_are_aligned and form.columns % BLOCK == 0
