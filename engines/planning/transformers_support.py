"""Whether the transformers engine runs a config. The picker and the loader both ask here, so they agree.

Nothing here imports transformers, which takes seconds and brings torch with it.
"""

import ast
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from chatui.engines.formats.prequantized import quantization_method

# The auto classes whose models continue a text, the simplest first, and the tables of their model types.
AUTO_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
}
_ALTERNATIVE = "open the original model with --quant int4, or a GGUF file of it"
# Each method's usual name, and the packages that transformers needs for it.
_METHODS = {
    "gptq": ("GPTQ", ("gptqmodel", "optimum")),
    "awq": ("AWQ", ("gptqmodel",)),
    "bitsandbytes": ("bitsandbytes", ("bitsandbytes",)),
    "compressed-tensors": ("compressed-tensors", ("compressed_tensors",)),
    "hqq": ("HQQ", ("hqq",)),
    "torchao": ("torchao", ("torchao",)),
}


def auto_class(config: Mapping[str, Any], trust_remote_code: bool) -> str | None:
    """The name of the class that loads the model, if one does."""
    own = config.get("auto_map")
    if trust_remote_code and isinstance(own, dict) and (name := next(filter(own.__contains__, AUTO_CLASSES), None)):
        return name
    kind = str(config.get("model_type"))
    if known := next((name for name, table in AUTO_CLASSES.items() if kind in _auto_tables()[table]), None):
        return known
    return "AutoModelForCausalLM" if trust_remote_code and own else None  # Its code may register itself.


def refusal(config: Mapping[str, Any], trust_remote_code: bool) -> str | None:
    """If it does not run: what follows the model's name in a message."""
    if (method := quantization_method(config)) and (lack := _lack_for(method)):
        return lack
    if auto_class(config, trust_remote_code):
        return None
    if auto_class(config, trust_remote_code=True):
        return "needs its own Python code to run. If you trust it, use --trust-remote-code."
    from importlib.metadata import version  # A native load does not wait for it.

    kind, library = f"{config.get('model_type')!r:.60}", f"transformers {version('transformers')}"
    if any(str(config.get("model_type")) in types for types in _auto_tables().values()):
        return f"is of the type {kind}, which {library} knows, but not as one that continues a text. Try another."
    return (
        f"is of the type {kind}, which {library} does not know. "
        "Check its config.json, upgrade transformers, or name the model's code with --code."
    )


def _lack_for(method: str) -> str | None:
    if method == "mlx":
        return f"is quantized for MLX, which transformers does not read. Use --engine mlx, or {_ALTERNATIVE}."
    label, packages = _METHODS.get(method, (f"{method:.40}", ()))
    if missing := [package for package in packages if find_spec(package) is None]:
        needs = f"which needs `pip install {' '.join(missing)}`"
        return f"is quantized with {label}, {needs}. Install that, or {_ALTERNATIVE}."
    # transformers would skip a method that it does not know, and read the codes as weights.
    if not any(known.startswith(method) for known in _tables_in("quantizers/auto.py")["AUTO_QUANTIZER_MAPPING"]):
        return f"is quantized with {label}, which transformers does not know. Instead, {_ALTERNATIVE}."
    return None


def _auto_tables() -> dict[str, set[str]]:
    return _tables_in("models/auto/modeling_auto.py")


@cache
def _tables_in(file: str) -> dict[str, set[str]]:
    """The strings in each top-level assignment of one of transformers' files."""
    package = find_spec("transformers")
    assert package and package.origin
    tables = {}
    for statement in ast.parse((Path(package.origin).parent / file).read_bytes()).body:
        if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
            constants = (node.value for node in ast.walk(statement.value) if isinstance(node, ast.Constant))
            tables[target.id] = {value for value in constants if isinstance(value, str)}
    return tables
