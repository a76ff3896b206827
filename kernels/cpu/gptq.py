"""GPTQ's rounding on all cores. C checks nothing, so every shape is checked here."""

from collections.abc import Sequence

import numpy as np

from chatui.kernels.cpu._runtime import MAX_FIT_COLUMNS
from chatui.kernels.cpu.chunks import pack_chunks
from chatui.kernels.cpu.ops import require
from chatui.kernels.cpu.program import Program
from chatui.kernels.cpu.runtime import Runtime
from chatui.kernels.cpu.storage import FLOAT_FORMATS
from chatui.kernels.layouts import BLOCK, PANEL, ROW_MULTIPLE, Affine, Dense, round_up
from chatui.kernels.ops import Chunk
from chatui.kernels.reference.gptq import HessianBlock, trial_levels

TRIALS_AT_ONCE = 8


def fit_affine(
    runtime: Runtime, matrix: Dense, blocks: Sequence[HessianBlock], bits: int, group: int, rotation: int
) -> Affine:
    fitted, program = fitting_program(matrix, blocks, bits, group, rotation)
    runtime.run(b"".join(program.records), pack_chunks(program, [Chunk(1)]))
    return fitted


def fitting_program(
    matrix: Dense, blocks: Sequence[HessianBlock], bits: int, group: int, rotation: int
) -> tuple[Affine, Program]:
    """An empty matrix, and the program that fills it."""
    require(group >= BLOCK, "groups of whole blocks")
    rows, columns, width = matrix.rows, matrix.columns, round_up(matrix.columns, group)
    planes = np.empty((round_up(rows, ROW_MULTIPLE) // PANEL, width // BLOCK, bits, PANEL), np.uint32)
    scales = np.empty((len(planes), width // group, 1, PANEL), np.float16)
    fitted = Affine(
        rows=rows, columns=columns, bits=bits, group=group, planes=planes, factors=scales, rotation=rotation
    )
    source = np.ascontiguousarray(matrix.values), FLOAT_FORMATS[matrix.values.dtype], rows, columns
    program, levels, first = Program(), trial_levels(bits), 0
    require(len(levels) % TRIALS_AT_ONCE == 0, f"scales to try in {TRIALS_AT_ONCE}s")
    for importance, feedback in blocks:
        size = len(importance)
        require(size % max(group, rotation) == 0 and size <= MAX_FIT_COLUMNS, "narrow blocks of whole groups")
        require(feedback is None or feedback.shape == (size, size), "feedback between all of a block's columns")
        square = None if feedback is None else np.ascontiguousarray(feedback, np.float32)
        block = first, size, np.ascontiguousarray(importance, np.float32), square
        program.add("fit_columns", *source, width, bits, group, rotation, planes, scales, levels, len(levels), *block)
        first += size
    require(first == width, "a block for every column")
    return fitted, program
