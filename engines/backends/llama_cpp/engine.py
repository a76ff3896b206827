"""A llama.cpp context behind the engine contract."""

import ctypes
from typing import Any

import numpy as np

from chatui.engines.backends.llama_cpp.library import library, load_model, take_error
from chatui.engines.backends.rewinding import RewindingEngine
from chatui.engines.core.contract import EngineInfo, Wanted
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.hardware.cores_and_memory import compute_threads
from chatui.engines.planning.plan import Plan
from chatui.engines.sources.model_files import ModelFiles
from chatui.kernels.layouts import Floats

_ALL_LAYERS = -1
_CPU_CHUNK_TOKENS = 128


class LlamaCppEngine(RewindingEngine[Any]):
    def __init__(self, files: ModelFiles, plan: Plan, options: LoadOptions, monitor: Monitor) -> None:
        api, threads = library(), compute_threads(options.threads)
        self._api, self._model = api, _load_weights(files, plan, monitor)
        if not plan.gpu:
            self.chunk_tokens = _CPU_CHUNK_TOKENS
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = plan.context, self.chunk_tokens, self.chunk_tokens
        settings.n_threads = settings.n_threads_batch = threads
        settings.swa_full = True  # So that sliding-window layers can be cut too.
        settings.offload_kqv = settings.op_offload = plan.gpu is not None
        self._context = api.llama_init_from_model(self._model, settings)
        if not self._context:
            api.llama_model_free(self._model)
            raise ChatuiError(f"llama.cpp cannot make its KV cache ({take_error()}). Try a smaller --context.")
        self._memory = api.llama_get_memory(self._context)
        self.info = EngineInfo(
            engine="llama.cpp",
            device=(f"{plan.gpu.name}+cpu" if plan.place == "split" else plan.gpu.name) if plan.gpu else "cpu",
            kernels="ggml",
            quant=plan.quant,
            bf16=True,
            weight_bytes=int(api.llama_model_size(self._model)),
            context=plan.context,
            vocab_size=int(api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))),
            threads=threads,
        )
        super().__init__(api.llama_model_is_recurrent(self._model) or api.llama_model_is_hybrid(self._model))

    def close(self) -> None:
        super().close()
        context, self._context = self._context, None
        if context:
            self._api.llama_free(context)
            self._api.llama_model_free(self._model)

    def run(self, ids: list[int], wanted: Wanted) -> Floats:
        rows = {"none": 0, "last": 1, "all": len(ids)}[wanted]
        tokens = (ctypes.c_int32 * len(ids))(*ids)
        batch = self._api.llama_batch_get_one(tokens, len(ids))
        batch.logits = (ctypes.c_int8 * len(ids))(*[0] * (len(ids) - rows), *[1] * rows)
        if self._api.llama_decode(self._context, batch):
            raise ChatuiError(f"llama.cpp failed ({take_error()}). Try a smaller --context, or fewer --gpu-layers.")
        if not rows:
            return np.empty((0, self.info.vocab_size), np.float32)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), (rows, self.info.vocab_size)).copy()

    def cut(self, length: int) -> bool:
        return not self._needs_snapshots and bool(self._api.llama_memory_seq_rm(self._memory, 0, length, -1))

    def snapshot(self) -> Any:
        api, part = self._api, self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        state = (ctypes.c_uint8 * api.llama_state_seq_get_size_ext(self._context, 0, part))()
        api.llama_state_seq_get_data_ext(self._context, state, len(state), 0, part)
        return state

    def restore(self, length: int, snapshot: Any) -> None:
        api, part = self._api, self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        is_restored = api.llama_state_seq_set_data_ext(self._context, snapshot, len(snapshot), 0, part)
        if not (is_restored and api.llama_memory_seq_rm(self._memory, 0, length, -1)):
            raise ChatuiError(f"llama.cpp cannot go back in this chat ({take_error()}). Load the model again.")

    def clear(self) -> None:
        self._api.llama_memory_clear(self._memory, True)


def _load_weights(files: ModelFiles, plan: Plan, monitor: Monitor) -> Any:
    def progress(share: float) -> bool:
        try:
            monitor.report(Progress("Loading", round(100 * share), 100))
        except (Cancelled, KeyboardInterrupt):  # Nothing may be raised through C.
            return False
        return True

    # It counts the head as a layer.
    layers = 0 if plan.gpu is None else _ALL_LAYERS if plan.gpu_layers is None else plan.gpu_layers + 1
    if model := load_model(files.path, progress, n_gpu_layers=layers):
        return model
    raise Cancelled
