"""What transformers needs to run a checkpoint that another tool quantized."""

from importlib.util import find_spec

from chatui.engines.core.errors import ChatuiError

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


def check_method(method: str, name: str) -> None:
    """Refuses a method that cannot run here, and says what is needed."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    if method == "mlx":
        raise ChatuiError(
            f"{name} is quantized for MLX, which only mlx-lm runs, on Apple silicon. Serve it with mlx_lm.server "
            f"and open http://localhost:8080/v1, or {_ALTERNATIVE}."
        )
    label, packages = _METHODS.get(method, (method, ()))
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ChatuiError(
            f"{name} is quantized with {label}, which needs `pip install {' '.join(missing)}`. "
            f"Install that, or {_ALTERNATIVE}."
        )
    # transformers would skip a method that it does not know, and read the codes as weights.
    if not any(known.startswith(method) for known in AUTO_QUANTIZER_MAPPING):
        raise ChatuiError(
            f"{name} is quantized with {label}, which transformers does not know. Instead, {_ALTERNATIVE}."
        )
