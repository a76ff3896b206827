"""The operations on each token's row by itself."""

from typing import Literal

import triton.language as tl
from torch import Tensor

from chatui.kernels.cuda.inputs import GATHERED_ROW, StepInputs, read_field
from chatui.kernels.cuda.launch import Launch, jit, power_of_two, tiles
from chatui.kernels.ops import Activation

Formula = Activation | Literal["add", "scale", "softcap"]


@jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2z).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    return x


@jit
def softcapped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return cap * (2 * tl.sigmoid(2 * x / cap) - 1)


@jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number; halves go to the even neighbour."""
    nearest = tl.floor(x + 0.5)
    return nearest - tl.where(nearest - x == 0.5, nearest.to(tl.int32) & 1, 0)


@jit
def elementwise_kernel(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    strides: tl.tuple,
    number: tl.tensor,
    FORMULA: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    a = tl.load(x + token * strides[1] + column // RUN, inside, 0).to(tl.float32)
    b = tl.load(y + token * strides[2] + column, inside, 0).to(tl.float32)
    if FORMULA == "add":
        result = a + b * number
    elif FORMULA == "scale":
        result = a * number
    elif FORMULA == "softcap":
        result = softcapped(a, number)
    else:
        result = activate(a, FORMULA) * b
    tl.store(out + token * strides[0] + column, result, inside)


@jit
def activate_kernel(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, KIND: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(x + token * strides[1] + column, column < WIDTH, 0).to(tl.float32)
    tl.store(out + token * strides[0] + column, activate(values, KIND), column < WIDTH)


@jit
def clamped_swiglu_kernel(
    out: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    strides: tl.tuple,
    alpha: tl.tensor,
    limit: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gates = tl.load(gate + token * strides[1] + column, column < WIDTH, 0).to(tl.float32)
    ups = tl.load(up + token * strides[2] + column, column < WIDTH, 0).to(tl.float32)
    gates = tl.where(gates > limit, limit, gates)  # Unlike tl.minimum, this keeps a NaN.
    ups = tl.where(ups > limit, limit, tl.where(ups < -limit, -limit, ups))
    tl.store(out + token * strides[0] + column, gates * tl.sigmoid(alpha * gates) * (ups + 1), column < WIDTH)


@jit
def copy_heads_kernel(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, offset: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    token, head, index = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE)
    values = tl.load(x + token * strides[1] + head * strides[3] + index, index < SIZE, 0)
    tl.store(out + token * strides[0] + head * strides[2] + offset + index, values, index < SIZE)


@jit
def norm_kernel(
    out: tl.tensor,
    x: tl.tensor,
    addend: tl.tensor,
    strides: tl.tuple,
    weight: tl.tensor,
    epsilon: tl.tensor,
    factor: tl.tensor,
    ADDS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, index = tl.program_id(0), tl.arange(0, TILE)
    column, inside = tl.program_id(1) * SIZE + index, index < SIZE
    weights = tl.load(weight + tl.program_id(1) * strides[3] + index, inside, 0)
    values = tl.load(x + token * strides[1] + column, inside, 0).to(tl.float32)
    if ADDS:
        values += tl.load(addend + token * strides[2] + column, inside, 0).to(tl.float32) * factor
        tl.store(x + token * strides[1] + column, values, inside)
        values = values.to(x.dtype.element_ty).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon)
    tl.store(out + token * strides[0] + column, values * scale * weights, inside)


@jit
def round_kernel(out: tl.tensor, x: tl.tensor, strides: tl.tuple, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    token, index = tl.program_id(0), tl.arange(0, TILE)
    column, inside = tl.program_id(1) * SIZE + index, index < SIZE
    values = tl.load(x + token * strides[1] + column, inside, 0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values), 0), 1e-5)
    nearest = round_to_even(values * tl.div_rn(127.0, largest))
    tl.store(out + token * strides[0] + column, nearest * (largest / 127), inside)


@jit
def gather_kernel(
    out: tl.tensor, x: tl.tensor, strides: tl.tuple, inputs: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = read_field(inputs, token, GATHERED_ROW)
    if source >= 0:
        values = tl.load(x + source * strides[1] + column, column < WIDTH, 0)
        tl.store(out + token * strides[0] + column, values, column < WIDTH)


def elementwise(formula: Formula, out: Tensor, x: Tensor, y: Tensor, number: float, count: int) -> Launch:
    """out = x + y * number, x * number, softcap(x, number) or activation(x) * y"""
    width = out.shape[1]
    tile = power_of_two(width, least=128, most=1024)
    arguments = out, x, y, _strides(out, x, y), float(number), formula, width, width // x.shape[1], tile
    return Launch(elementwise_kernel, (count, tiles(width, tile)), *arguments)


def activation(out: Tensor, x: Tensor, kind: Activation, count: int) -> Launch:
    width = out.shape[1]
    tile = power_of_two(width, least=128, most=1024)
    return Launch(activate_kernel, (count, tiles(width, tile)), out, x, _strides(out, x), kind, width, tile)


def clamped_swiglu(out: Tensor, gate: Tensor, up: Tensor, alpha: float, limit: float, count: int) -> Launch:
    width = out.shape[1]
    tile = power_of_two(width, least=128, most=1024)
    arguments = out, gate, up, _strides(out, gate, up), float(alpha), float(limit), width, tile
    return Launch(clamped_swiglu_kernel, (count, tiles(width, tile)), *arguments)


def copy_heads(out: Tensor, x: Tensor, heads: int, offset: int, count: int) -> Launch:
    out_size, x_size = out.shape[1] // heads, x.shape[1] // heads
    size, strides = min(out_size - offset, x_size), (*_strides(out, x), out_size, x_size)
    tile = power_of_two(size, least=32)
    return Launch(copy_heads_kernel, (count, heads), out, x, strides, offset, size, tile, num_warps=1)


def norm(
    out: Tensor, x: Tensor, weight: Tensor, epsilon: float, addend: Tensor | None, factor: float, count: int
) -> Launch:
    """With an addend, x += addend * factor comes first."""
    size, other = weight.shape[-1], x if addend is None else addend
    tile = power_of_two(size, least=32)
    strides = _strides(out, x, other, weight)
    arguments = out, x, other, strides, weight, float(epsilon), float(factor), addend is not None
    warps = power_of_two(tile // 256, most=16)
    return Launch(norm_kernel, (count, x.shape[1] // size), *arguments, size, tile, num_warps=warps)


def round_to_int8(out: Tensor, x: Tensor, size: int, count: int) -> Launch:
    """The values that each run of `size` columns has after a trip through int8."""
    tile = power_of_two(size, least=32)
    grid, warps = (count, x.shape[1] // size), power_of_two(tile // 256, most=16)
    return Launch(round_kernel, grid, out, x, _strides(out, x), size, tile, num_warps=warps)


def gather(out: Tensor, x: Tensor, inputs: StepInputs, count: int) -> Launch:
    width = out.shape[1]
    tile = power_of_two(width, least=128, most=1024)
    grid = min(count, len(out)), tiles(width, tile)
    return Launch(gather_kernel, grid, out, x, _strides(out, x), inputs.array, width, tile)


def _strides(*buffers: Tensor) -> tuple[int, ...]:
    """A constant is one row for all tokens."""
    return tuple(buffer.stride(0) if buffer.dim() == 2 else 0 for buffer in buffers)
