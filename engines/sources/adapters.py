"""The files of a PEFT adapter, and whether its settings describe one that can be merged into its base model."""

from pathlib import Path
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_json_object

SETTINGS_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADVICE = "Merge it with peft's merge_and_unload(), and open the result."
_UNDERSTOOD = {
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"),
    *("inference_mode", "init_lora_weights", "auto_mapping", "eva_config", "runtime_config"),
}
# These move a part of the base weights into the adapter, which is then wrong on the base as it was published.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


def is_adapter(folder: Path) -> bool:
    """A folder that also holds a whole model is that model."""
    return (folder / SETTINGS_FILE).exists() and not any(folder.glob("model*.safetensors"))


def adapter_files(folder: Path) -> list[Path]:
    """The settings, then the weights."""
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if weights is None:
        raise ChatuiError(f"{folder} is not a complete adapter: it lacks {WEIGHT_FILES[0]}. Check the path.")
    return [folder / SETTINGS_FILE, weights]


def read_settings(folder: Path) -> dict[str, Any]:
    settings = read_json_object(folder / SETTINGS_FILE)
    if (kind := str(settings.get("peft_type") or "LORA").strip().upper()) != "LORA":
        raise ChatuiError(f"{folder} is a {kind} adapter, and chatui opens only LoRA adapters. {ADVICE}")
    unknown = [
        key
        for key, value in settings.items()
        if key not in _UNDERSTOOD and value and isinstance(value, bool | dict | list)
    ]
    if str(start := settings.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        unknown.append(f"init_lora_weights={start}")
    if unknown:
        raise ChatuiError(f"The adapter {folder} uses {', '.join(unknown)}, which chatui cannot apply. {ADVICE}")
    return settings
