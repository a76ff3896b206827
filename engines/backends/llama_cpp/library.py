"""llama.cpp through its C interface, which llama-cpp-python builds and binds."""

import os
from collections import deque
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.hardware.llama_cpp_gpu import INSTALL_COMMAND, why_unusable

_ERROR_LEVEL = 4  # From ggml_log_level in ggml.h.
_errors: deque[str] = deque(maxlen=3)


@cache
def library() -> Any:
    try:
        import llama_cpp
    except (ImportError, OSError, RuntimeError) as error:
        cause = why_unusable() or f"llama.cpp cannot be imported ({summary(error)}). Run `{INSTALL_COMMAND}`"
        raise ChatuiError(f"{cause}.") from error
    llama_cpp.llama_log_set(_log_callback(llama_cpp), None)
    llama_cpp.llama_backend_init()
    return llama_cpp


@cache  # C keeps only a pointer to it.
def _log_callback(llama_cpp: Any) -> Any:
    def keep_errors(level: int, text: bytes, _: object) -> None:
        if level == _ERROR_LEVEL:
            _errors.append(text.decode(errors="replace").strip())

    return llama_cpp.llama_log_callback(keep_errors)


def take_error() -> str:
    """The first of its latest errors, which is the cause of the others."""
    cause = _errors[0].partition(": ")[2][:300] if _errors else ""
    _errors.clear()
    return cause or "it gave no reason"


def load_model(file: Path, progress: Callable[[float], bool] = lambda share: True, **settings: object) -> Any:
    """None if `progress` has returned False. `settings` are fields of `llama_model_params`."""
    api, parameters, went_on = library(), library().llama_model_default_params(), [True]

    def report(share: float, _: object) -> bool:
        went_on[0] = progress(share)
        return went_on[0]

    for name, value in settings.items():
        setattr(parameters, name, value)
    parameters.progress_callback = api.llama_progress_callback(report)
    _errors.clear()
    model = api.llama_model_load_from_file(os.fsencode(file), parameters)
    if not model and went_on[0]:
        raise ChatuiError(
            f"llama.cpp cannot load {file} ({take_error()}). Upgrade llama-cpp-python, or try another file."
        )
    return model
