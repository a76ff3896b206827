"""What the Mamba-2 hybrids share."""

from chatui.engines.formats.gguf.header import Header
from chatui.engines.models.config import ModelConfig
from chatui.engines.models.families.family import ConfigValues
from chatui.engines.models.specs import MambaSpec

GGUF_KEYS = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
GGUF_TENSORS = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}


def mamba(config: ModelConfig, activation: object) -> MambaSpec:
    """From Granite's keys. A family that has other names for them translates those first."""
    heads, groups = config.count("mamba_n_heads", 128), config.count("mamba_n_groups", 1)
    config.require(heads % groups == 0, "mamba_n_groups", f"a divisor of the {heads} heads")
    if config.get("mamba_d_head", "auto") == "auto":
        head_size = max(config.count("mamba_expand", 2) * config.count("hidden_size") // heads, 1)
    else:
        head_size = config.count("mamba_d_head")
    if activation not in ("silu", "swish"):
        config.refuse("activation", f"{activation} in a Mamba layer")
    # JSON has no infinity, so the usual upper limit comes in several spellings.
    if any(isinstance(limit, int | float) and 0 < limit < 1e30 for limit in config.items("time_step_limit", [])):
        config.refuse("config option", "time_step_limit")
    return MambaSpec(
        heads=heads,
        head_size=head_size,
        state_size=config.count("mamba_d_state", 256),
        groups=groups,
        kernel_size=config.count("mamba_d_conv", 4),
        convolution_bias=config.flag("mamba_conv_bias", True),
        projection_bias=config.flag("mamba_proj_bias"),
    )


def mamba_from_gguf(config: ModelConfig, header: Header) -> ConfigValues:
    return {
        "mamba_d_head": config.count("ssm.inner_size") // config.count("mamba_n_heads"),
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in header.tensors),
    }
