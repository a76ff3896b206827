"""Where a sweep's replies go: side by side, two by two, or stacked."""

from collections.abc import Sequence

_NARROWEST_COLUMN = 28  # Three then fit beside the settings panel.
_NARROWEST_IN_GRID = 42
_FOCUS_WEIGHT = 2


def column_count(replies: int, width: int) -> int:
    if width >= replies * _NARROWEST_COLUMN:
        return replies
    return 2 if replies == 4 and width >= 2 * _NARROWEST_IN_GRID else 1


def share_height(height: int, needs: Sequence[int], focused: int) -> list[int]:
    """Even shares, unless some reply needs more than that. The one in focus then counts double."""
    weights = [1] * len(needs)
    if needs[focused] > height // len(needs):
        weights[focused] = _FOCUS_WEIGHT
    shares = [max(height * weight // sum(weights), 1) for weight in weights]
    shares[focused] = max(shares[focused] + height - sum(shares), 1)
    return shares
