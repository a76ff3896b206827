"""llama.cpp through its C interface, so that none of the Python wrapper's time counts against it."""

import ctypes
import platform
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from chatui.engines.backends.llama_cpp.library import library, load_model
from chatui.engines.bench.contenders import EngineContender
from chatui.engines.bench.parallel import Prefixes
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.engines.core.errors import ChatuiError
from chatui.kernels.layouts import Floats

BATCH = 512


def import_llama_cpp() -> ModuleType:
    llama_cpp = library()
    needed = "AVX2" if platform.machine() == "x86_64" else "NEON"
    if f"{needed} = 1" not in llama_cpp.llama_print_system_info().decode():
        raise ChatuiError(f"This llama.cpp was built without {needed}, and is no fair peer. Build it from source.")
    module: ModuleType = llama_cpp
    return module


class LlamaCppModel:
    """The weights, which all of its contexts share."""

    def __init__(self, file: Path, label: str, ours: EngineInfo) -> None:
        api = self.api = import_llama_cpp()
        self.name, self.threads = f"llama.cpp {label}", ours.threads
        self.pointer = load_model(file, n_gpu_layers=0 if ours.device == "cpu" else -1)
        weakref.finalize(self, api.llama_model_free, self.pointer)
        self.weight_bytes = int(api.llama_model_size(self.pointer))
        self.vocab_size = int(api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.pointer)))


class LlamaCppEngine:
    """One context, in which each of `sequences` has room for `context` tokens. `feed` and `rewind` act on the first."""

    chunk_tokens = BATCH

    def __init__(
        self, model: LlamaCppModel, context: int, *, flash: bool = False, sequences: int = 1, unified: bool = False
    ) -> None:
        api = self._api = model.api
        self.name = model.name + (", flash" if flash else "") + (", unified" if unified else "")
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = context * sequences, BATCH, BATCH
        settings.n_seq_max, settings.kv_unified = sequences, unified
        settings.n_threads = settings.n_threads_batch = model.threads
        settings.flash_attn_type = int(flash)
        self._context = api.llama_init_from_model(model.pointer, settings)
        if not self._context:
            raise ChatuiError("llama.cpp cannot make its KV cache. Lower --depth or --parallel.")
        self._batch = api.llama_batch_init(BATCH, 0, 1)
        weakref.finalize(self, _free, model, self._context, self._batch)
        self._memory, self._vocab_size = api.llama_get_memory(self._context), model.vocab_size
        self._length = 0
        self._held: Prefixes = ()

    def feed(self, ids: Sequence[int], wanted: Wanted) -> Floats:
        tokens = (ctypes.c_int32 * len(ids))(*ids)
        batch = self._api.llama_batch_get_one(tokens, len(ids))
        if wanted == "all":
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        self._decode(batch)
        self._length += len(ids)
        return self._logits(len(ids) if wanted == "all" else 1)

    def rewind(self, length: int) -> int:
        if not self._api.llama_memory_seq_rm(self._memory, 0, length, -1):
            self._api.llama_memory_clear(self._memory, True)
            length = 0
        self._length = min(length, self._length)
        return self._length

    def tokens_per_s(self, prefixes: Prefixes, steps: int) -> float:
        self.hold(prefixes)
        tokens = [prefix[-1] for prefix in prefixes]
        began = time.perf_counter()
        for step in range(steps):
            tokens = self.step(tokens, len(prefixes[0]) + step).argmax(axis=1).tolist()
        return steps * len(prefixes) / (time.perf_counter() - began)

    def hold(self, prefixes: Prefixes) -> None:
        """Leave exactly one prefix in each sequence, without processing them again if they are there."""
        if prefixes == self._held and self._api.llama_memory_seq_rm(self._memory, -1, len(prefixes[0]), -1):
            return
        self._api.llama_memory_clear(self._memory, True)
        for sequence, prefix in enumerate(prefixes):
            rows = [(sequence, position, token) for position, token in enumerate(prefix)]
            for start in range(0, len(rows), BATCH):
                self._decode_rows(rows[start : start + BATCH], with_logits=False)
        self._held = prefixes

    def step(self, tokens: Sequence[int], position: int) -> Floats:
        """Append one token to each sequence."""
        self._decode_rows([(sequence, position, token) for sequence, token in enumerate(tokens)], with_logits=True)
        return self._logits(len(tokens))

    def _decode_rows(self, rows: Sequence[tuple[int, int, int]], with_logits: bool) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (sequence, position, token) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, with_logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        self._decode(batch)

    def _decode(self, batch: Any) -> None:
        if self._api.llama_decode(self._context, batch):
            raise ChatuiError("llama.cpp refused the tokens. Check that --gguf names the same model.")

    def _logits(self, rows: int) -> Floats:
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), (rows, self._vocab_size))


def llama_cpp_contenders(model: LlamaCppModel, context: int) -> list[EngineContender]:
    """With and without flash attention, since either may be the faster."""
    engines = [LlamaCppEngine(model, context, flash=flash) for flash in (False, True)]
    return [EngineContender(engine.name, engine) for engine in engines]


def llama_cpp_parallel_contenders(model: LlamaCppModel, context: int, sequences: int) -> list[LlamaCppEngine]:
    """Also with a KV cache for each sequence and with one for all."""
    return [
        LlamaCppEngine(model, context, flash=flash, sequences=sequences, unified=unified)
        for unified in (False, True)
        for flash in (False, True)
    ]


def _free(model: LlamaCppModel, context: int, batch: Any) -> None:
    """It refers to the model, which therefore outlives the context."""
    model.api.llama_batch_free(batch)
    model.api.llama_free(context)
