"""Well-known model shapes with random weights, which time like the real models and need no download."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from chatui.engines.backends.native.engine import NativeEngine
from chatui.engines.backends.native.loader import plan_here, start_engine
from chatui.engines.bench.random_weights import LAYOUTS, STORED_BITS, RandomWeights
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.core.progress import Monitor
from chatui.engines.model import LocalModel
from chatui.engines.models.architecture import read_architecture
from chatui.engines.models.decoder import record_shapes
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.profile_reader import native_profile
from chatui.engines.text.template import named_template
from chatui.engines.text.tokenizer import FastTokenizer


def _llama(
    vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, *, tied: bool
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": tied,
    }


# Each is a `config.json`: `transformers.AutoConfig.for_model(**SHAPES[name])` gives the same model there.
SHAPES = {
    "tiny": _llama(320, 128, 192, 2, 4, 2, tied=False),
    "smollm2-135m": _llama(49152, 576, 1536, 30, 9, 3, tied=True),
    "smollm2-360m": _llama(49152, 960, 2560, 32, 15, 5, tied=True),
    "smollm2-1.7b": _llama(49152, 2048, 8192, 24, 32, 32, tied=True),
    "llama-3.2-1b": _llama(128256, 2048, 8192, 16, 32, 8, tied=True),
    "llama-3.2-3b": _llama(128256, 3072, 8192, 28, 24, 8, tied=True),
    "llama-3-8b": _llama(128256, 4096, 14336, 32, 32, 8, tied=False),
    "llama-3-70b": _llama(128256, 8192, 28672, 80, 64, 8, tied=False),
    "1bw-4b": _llama(128256, 3072, 11264, 24, 24, 8, tied=False),
    "1bw-12b": _llama(128256, 4096, 14336, 48, 32, 8, tied=False),
    "1bw-30b": _llama(128256, 6144, 21504, 60, 48, 8, tied=False),
}


def shape_config(shape: str) -> dict[str, Any]:
    if shape.lower() not in SHAPES:
        raise ChatuiError(f"There is no shape {shape!r}. Choose one of: {', '.join(SHAPES)}.")
    return dict(SHAPES[shape.lower()])


def random_engine(
    shape: str, options: LoadOptions, layout: str | None = None, monitor: Monitor | None = None
) -> NativeEngine:
    """`layout` is one of `LAYOUTS`; without it, `options.quant` decides as it does for a real model."""
    if layout not in (None, *LAYOUTS):
        raise ChatuiError(f"There is no layout {layout!r}. Choose one of: {', '.join(LAYOUTS)}.")
    arch = read_architecture(shape_config(shape), Path(shape))
    tensor_info = record_shapes(arch)
    if layout in STORED_BITS:
        tensor_info.stored_quant, options = layout, replace(options, quant="auto")
        tensor_info.packed_bytes = {
            name: int(rows * columns * STORED_BITS[layout] / 8)
            for name, (rows, columns) in tensor_info.matrices.items()
            if ".layers." in name
        }
    elif layout:
        options = replace(options, quant=layout.replace("dense", "none"))
    monitor = monitor or Monitor()
    options = replace(options, ignore_memory=True, engine="native")
    plan = plan_here(shape, native_profile(arch, tensor_info), options, monitor)

    def make_weights(plan: Plan) -> tuple[RandomWeights, str]:
        layout = "dense" if plan.quant == "none" else plan.quant
        return RandomWeights(layout, plan.bf16), f"{shape}-{plan.quant}"

    return start_engine(shape, arch, make_weights, plan, options, monitor)


def random_model(shape: str, options: LoadOptions, layout: str | None, monitor: Monitor) -> LocalModel:
    """A `random_engine` that can reply. Each token's text is its number."""
    engine = random_engine(shape, options, layout, monitor)
    vocabulary = {str(token): token for token in range(engine.info.vocab_size)}
    return LocalModel(
        name=f"{shape} (random weights)",
        engine=engine,
        engine_reason="",
        tokenizer=FastTokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="0")), {}),
        template=named_template("plain"),
        end_ids=frozenset(),
        defaults=Sampling(),
    )
