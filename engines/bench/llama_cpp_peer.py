"""llama.cpp through its C interface, so that none of the Python wrapper's time counts against it."""

import ctypes
import os
import platform
import weakref
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from chatui.engines.bench.contenders import EngineContender
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.engines.core.errors import ChatuiError
from chatui.kernels.layouts import Floats

BATCH = 512


def import_llama_cpp() -> ModuleType:
    try:
        import llama_cpp
    except ImportError as error:
        raise ChatuiError('llama.cpp is not installed. In a clone of chatui, run: pip install ".[bench]"') from error
    needed = "AVX2" if platform.machine() in ("x86_64", "AMD64") else "NEON"
    if f"{needed} = 1" not in llama_cpp.llama_print_system_info().decode():
        raise ChatuiError(f"This llama.cpp was built without {needed}, and is no fair peer. Build it from source.")
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    module: ModuleType = llama_cpp
    return module


class LlamaCppEngine:
    chunk_tokens = BATCH

    def __init__(self, file: Path, ours: EngineInfo, context: int, flash_attention: bool) -> None:
        api = self._api = import_llama_cpp()
        loading = api.llama_model_default_params()
        loading.n_gpu_layers = 0 if ours.device == "cpu" else 9999
        model = api.llama_model_load_from_file(os.fsencode(file), loading)
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = context, BATCH, BATCH
        settings.n_threads = settings.n_threads_batch = ours.threads
        settings.flash_attn_type = int(flash_attention)
        self._context = model and api.llama_init_from_model(model, settings)
        if not self._context:
            raise ChatuiError(f"llama.cpp cannot load {file}. Name another file with --gguf.")
        weakref.finalize(self, _free, api, self._context, model)
        self.weight_bytes = int(api.llama_model_size(model))
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._length = 0

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        tokens = (ctypes.c_int32 * len(ids))(*ids)
        batch = self._api.llama_batch_get_one(tokens, len(ids))
        if wanted == "all":
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if self._api.llama_decode(self._context, batch):
            raise ChatuiError("llama.cpp refused the tokens. Check that --gguf names the same model.")
        self._length += len(ids)
        shape = len(ids) if wanted == "all" else 1, self._vocabulary
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape)

    def rewind(self, length: int) -> int:
        memory = self._api.llama_get_memory(self._context)
        if not self._api.llama_memory_seq_rm(memory, 0, length, -1):
            self._api.llama_memory_clear(memory, True)
            length = 0
        self._length = min(length, self._length)
        return self._length


def llama_cpp_contenders(file: Path, label: str, ours: EngineInfo, context: int) -> list[EngineContender]:
    """With and without flash attention, since either may be the faster."""
    return [
        EngineContender(f"llama.cpp {label}{', flash' if flash else ''}", LlamaCppEngine(file, ours, context, flash))
        for flash in (False, True)
    ]


def _free(api: Any, context: int, model: int) -> None:
    api.llama_free(context)
    api.llama_model_free(model)
