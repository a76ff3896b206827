"""Reading what `torch.save` wrote, without running any code from it."""

import argparse
import pickle
import re
import threading
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.files import damaged
from chatui.engines.formats.safetensors import unreadable

WEIGHT_KEYS = ("model_state_dict", "model", "state_dict", "model_state", "module", "net", "weights")
_ALLOW_LIST = threading.Lock()  # torch keeps one list for the whole process.


class Record:
    """Stands in for an object of any class that torch does not allow, such as a config. It only holds attributes."""

    def __init__(self, *_: object) -> None:
        raise pickle.UnpicklingError("it asks to call a function")


def _path_text(*parts: object) -> str:
    return "/".join(map(str, parts))


def read_pickle(path: Path) -> Mapping[str, Any]:
    """The file's top-level dictionary. Its tensors are mapped, and cost no memory until they are read."""
    try:
        with path.open("rb") as file:
            start = file.read(2)
        is_zip = start == b"PK"
        if not is_zip and not start.startswith(pickle.PROTO):
            raise damaged(path, "it is not a file that torch.save wrote" if start else "it is empty")
        if is_zip and not zipfile.is_zipfile(path):
            raise damaged(path, "it is cut short, or still being written")
        with _ALLOW_LIST, warnings.catch_warnings(action="ignore"):
            unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
            with torch.serialization.safe_globals(_safe_globals(unsafe_names)):
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except ChatuiError:
        raise
    except pickle.UnpicklingError as error:
        raise _refused(path, error) from error
    except PermissionError as error:
        raise unreadable(path, error) from error
    except Exception as error:  # A damaged pickle can make nearly anything fail.
        raise damaged(path, summary(error)[:200]) from error
    if not isinstance(content, Mapping):
        raise _not_weights(path)
    return content


def weights_in(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The state dict, bare or under a key."""
    for candidate in (*(content.get(key) for key in WEIGHT_KEYS), content):
        if isinstance(candidate, Mapping) and _is_state_dict(candidate):
            return {name: value for name, value in candidate.items() if isinstance(name, str)}
    raise _not_weights(path)


def _is_state_dict(entries: Mapping[Any, Any]) -> bool:
    return any(
        isinstance(name, str) and isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 0
        for name, value in entries.items()
    )


def _safe_globals(unsafe_names: list[str]) -> list[Any]:
    """Harmless stand-ins for the numpy numbers, paths and config objects that trainers store beside the weights."""
    numpy_makers: dict[str, Any] = {
        "scalar": np.float64(0).__reduce__()[0],
        "_reconstruct": np.zeros(0).__reduce__()[0],
    }
    allowed: dict[str, Any] = {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed |= {f"{module}.{name}": maker for name, maker in numpy_makers.items()}
    allowed["argparse.Namespace"] = argparse.Namespace
    allowed["types.SimpleNamespace"] = argparse.Namespace
    for name in unsafe_names:
        is_path = re.fullmatch(r"pathlib[\w.]*Path", name)
        allowed.setdefault(name, _path_text if is_path else type("Record", (Record,), {}))
    numeric_dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    return [*((value, name) for name, value in allowed.items()), *numeric_dtypes]


def _refused(path: Path, error: Exception) -> ChatuiError:
    cause = str(error.__context__ or error)
    if "Unsupported operand" in cause:
        return ChatuiError(
            f"{path} is damaged, or was saved with a pickle protocol that torch cannot read safely. "
            "Save it again with torch.save and its default protocol."
        )
    named = re.search(r"GLOBAL (\S+)", cause)
    return ChatuiError(
        f"{path} holds more than tensors and plain values{f' ({named[1]})' if named else ''}, and reading it would "
        "run code, which chatui never does. Save only model.state_dict() and plain values."
    )


def _not_weights(path: Path) -> ChatuiError:
    return ChatuiError(
        f"{path} holds no state dict, neither bare nor under {', '.join(WEIGHT_KEYS[:3])}. "
        "Save it with torch.save(model.state_dict(), path), not as a whole model."
    )
