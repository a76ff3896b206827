"""mlx-lm silently ignores the keys of a config that it does not know, so newer ones are given in their older form."""

from collections.abc import Mapping
from typing import Any

_RENAMED = {
    "sliding_window_pattern": "_sliding_window_pattern",
    "num_experts": "num_local_experts",
    "block_dim": "hidden_size",
}


def with_older_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    older = dict(config)
    if isinstance(text := config.get("text_config"), dict):
        older["text_config"] = with_older_keys(text)
    rope = config.get("rope_parameters") or {}
    if local := rope.get("sliding_attention"):
        older["rope_local_base_freq"] = local.get("rope_theta")
    rope = rope.get("full_attention", rope)
    if "rope_theta" in rope:
        kind = rope.get("rope_type", "default")
        older["rope_theta"] = rope["rope_theta"]
        older["rope_scaling"] = None if kind == "default" else {**rope, "type": kind}
    if "partial_rotary_factor" in rope:
        older["partial_rotary_factor"] = rope["partial_rotary_factor"]
    for old, new in _RENAMED.items():
        if old not in config and new in config:
            older[old] = config[new]
    return older
