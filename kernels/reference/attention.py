"""Attention of one chunk in torch."""

import torch
from torch import Tensor

MAX_SCORES = 1 << 26
"""At once, so that a long prompt takes a bounded amount of memory."""


def visible_positions(count: int, length: int, window: int, device: torch.device, sees_ahead: bool) -> Tensor:
    """`[count, length]`: what each of the last `count` of `length` positions sees."""
    positions = torch.arange(length, device=device)
    distance = positions[-count:, None] - positions
    in_window = distance < (window or length)
    return in_window if sees_ahead else in_window & (distance >= 0)


def explicit_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int,
    sees_ahead: bool,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """For what SDPA lacks. `queries` are `[KV heads, group, tokens, size]`, the others `[KV heads, length, size]`."""
    heads, group, count, _ = queries.shape
    length, outputs = keys.shape[1], []
    at_once = max(MAX_SCORES // (heads * group * length), 1)
    for first in range(0, count, at_once):
        some = queries[:, :, first : first + at_once]
        tokens = some.shape[2]
        own_end = length - count + first + tokens
        end = length if sees_ahead else own_end
        visible = visible_positions(tokens, own_end, window, queries.device, sees_ahead)
        scores = (some.flatten(1, 2) @ keys[:, :end].mT).unflatten(1, (group, tokens)).float() * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        scores[..., :own_end].masked_fill_(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(heads, group, 1, 1).expand(-1, -1, tokens, -1)], dim=-1)
        weights = scores.softmax(-1)[..., :end].to(values.dtype)
        outputs.append((weights.flatten(1, 2) @ values[:, :end]).unflatten(1, (group, tokens)))
    return torch.cat(outputs, dim=2)
