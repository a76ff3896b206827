"""Round-to-nearest int8 quantization, which needs no calibration."""

import numpy as np

from chatui.kernels.layouts import BLOCK, Affine, Dense, round_up, widen

WEIGHTS_AT_ONCE = 1 << 17  # Few enough to stay in the CPU's cache.


def round_to_int8(matrix: Dense) -> Affine:
    width = round_up(matrix.columns, BLOCK)
    codes = np.empty((matrix.rows, width), np.uint8)
    scales = np.empty((matrix.rows, width // BLOCK), np.float16)
    step = max(1, WEIGHTS_AT_ONCE // width)
    for start in range(0, matrix.rows, step):
        rows = slice(start, start + step)
        weights = np.pad(widen(matrix.values[rows]), ((0, 0), (0, width - matrix.columns)))
        # Transposed so that each block is a column, since numpy reduces long rows much faster than short ones.
        blocks = np.ascontiguousarray(weights.reshape(-1, BLOCK).T)
        # A weight that is not finite spoils its scale, and so shows in the logits.
        with np.errstate(invalid="ignore", over="ignore"):
            scale = np.maximum(np.abs(blocks).max(axis=0) / 127, 2**-24).astype(np.float16)
            levels = np.rint(blocks / scale.astype(np.float32)).clip(-127, 127)
            codes[rows] = (levels + 128).astype(np.uint8).T.reshape(-1, width)
        scales[rows] = scale.reshape(-1, width // BLOCK)
    return Affine.pack(codes[:, : matrix.columns], scales, bits=8, group=BLOCK)
