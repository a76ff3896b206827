"""The loading and sampling options. Those of one request are in `messages.py`, and the app's in `app/config.py`."""

from dataclasses import dataclass

from chatui.engines.core.option_spec import PanelRow, option, specs_of, validate_fields
from chatui.engines.core.validation import DeviceName, Name, Number, OneOf, Switch

USUAL_CONTEXT = 8192
"""Where a model's own is unknown. The planner lowers the weights' precision before it plans a shorter one."""
SMALLEST_CONTEXT = 1024
"""A context is shortened no further than this to fit the memory."""
LONGEST_CONTEXT = 10_000_000
DEFAULT_PARALLEL = 8
TEMPLATES = (
    "chatml",
    "llama3",
    "mistral",
    "gemma",
    "gemma4",
    "phi3",
    "granite",
    "olmo",
    "harmony",
    "glm",
    "bitnet",
    "plain",
)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Choices that take a reload to change. `None` and "auto" leave the choice to chatui."""

    device: str = option("auto", DeviceName(), "Where the model runs.", PanelRow("model", "Device", order=3))
    quant: str = option(
        "auto",
        OneOf("auto", "none", "int8", "int4"),
        "How the weights are stored.",
        PanelRow("model", "Quantization", "Fewer bits are faster and smaller.", order=1),
    )
    bf16: bool | None = option(
        None,
        Switch(negatable=True),
        "Keep what is not quantized in 16 bits, or in float32.",
        PanelRow("model", "bf16", "16 bits for all that is not quantized, else 32.", order=2),
    )
    threads: int | None = option(
        None,
        Number(1, 1024, whole=True),
        "Compute threads. Default: the cores that are free to use.",
        PanelRow("model", "Threads", "CPU threads; empty for one to a core.", order=5),
    )
    context: int | None = option(
        None,
        Number(16, LONGEST_CONTEXT, whole=True),
        "Context length in tokens. Default: the model's own, as far as memory allows.",
        PanelRow("model", "Context", "How many tokens the model can hold; empty for auto.", order=4),
    )
    kv_cache: str = option(
        "auto",
        OneOf("auto", "float", "int8"),
        "How the KV cache is stored. Default: int8 only if the context would not fit otherwise.",
        PanelRow("model", "KV cache", "int8 holds a longer chat in the same memory.", order=6),
    )
    parallel: int | None = option(
        None,
        Number(1, 64, whole=True),
        f"The most replies that run at once. Default: {DEFAULT_PARALLEL} on the native engine.",
        PanelRow("model", "Parallel", "The most replies that run at once; empty for auto.", order=7),
    )
    draft: str | None = option(
        None,
        Name("MODEL|auto|none", ("auto", "none")),
        "A small model with the same tokenizer, which guesses ahead: the same reply, sooner. auto takes one that is "
        "on disk. Default: the model's own MTP head, if it has one.",
        PanelRow(
            "model", "Draft model", "A small model that guesses ahead, auto or none.", unset="model's own", order=8
        ),
    )
    engine: str = option(
        "auto",
        OneOf("auto", "native", "transformers", "mlx", "llama.cpp", "checkpoint", "remote"),
        "What runs the model.",
        PanelRow("model", "Engine"),
    )
    template: str | None = option(
        None,
        Name("NAME|FILE", TEMPLATES),
        f"Chat template: {', '.join(TEMPLATES)} or a Jinja file.",
        PanelRow(
            "prompt", "Template", "How messages become a prompt: a name or a Jinja file.", unset="model's own", order=3
        ),
    )
    gpu_layers: int | None = option(
        None, Number(0, 10_000, whole=True), "Layers on the GPU; the CPU runs the rest. Default: all that fit."
    )
    cpu_experts: int | None = option(
        None,
        Number(0, 10_000, whole=True),
        "Layers whose experts stay on the CPU, with all else on the CUDA GPU. Default: as few as must.",
    )
    ignore_memory: bool = option(
        False,
        Switch(),
        "Load a model even if it seems too large for the free memory.",
        PanelRow("model", "Ignore fit", "Loads a model that seems too large for the free memory."),
    )
    compile: bool = option(
        False, Switch(negatable=True), "Use torch.compile in the transformers and checkpoint engines: a slower start."
    )
    code: str | None = option(
        None, Name("FILE[:CLASS]"), "The Python file or package that defines a checkpoint's model. It will run."
    )
    tokenizer: str | None = option(
        None, Name("bytes|FILE|HUB_ID|CLASS"), "Use this tokenizer instead of the model's own."
    )
    config: str | None = option(None, Name("FILE|JSON"), "The settings that a checkpoint's model is built with.")
    base: str | None = option(None, Name("MODEL"), "The model that a LoRA adapter was trained on.")
    trust_remote_code: bool = option(False, Switch(), "Allow Python code that comes with the model to run.")
    cache_dir: str | None = option(None, Name("FOLDER"), "Folder for packed models and other caches.")

    def __post_init__(self) -> None:
        validate_fields(self, specs_of(LoadOptions).values())


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Choices that the generation loop reads again for every token."""

    temperature: float = option(
        0.7,
        Number(0, 5),
        "Higher is more varied; 0 takes the likeliest token.",
        PanelRow("sampling", "Temperature", slider=(0, 2, 0.05)),
    )
    top_p: float = option(
        1.0,
        Number(0, 1),
        "Keeps the likeliest tokens up to this total chance.",
        PanelRow("sampling", "Top-p", slider=(0, 1, 0.01)),
    )
    top_k: int = option(
        0,
        Number(0, 1_000_000, whole=True),
        "Keeps this many of the likeliest tokens; 0 is off.",
        PanelRow("sampling", "Top-k", slider=(0, 100, 1), zero="off"),
    )
    min_p: float = option(
        0.0,
        Number(0, 1),
        "Drops tokens below this share of the best one's chance.",
        PanelRow("sampling", "Min-p", slider=(0, 0.5, 0.01)),
    )
    repetition_penalty: float = option(
        1.0,
        Number(0.1, 5),
        "Above 1, used tokens become less likely.",
        PanelRow("sampling", "Repetition", slider=(1, 2, 0.01)),
    )
    max_tokens: int | None = option(
        None,
        Number(1, 10_000_000, whole=True),
        "The most tokens in one reply.",
        PanelRow("sampling", "Token limit", unset="none"),
    )
    seed: int | None = option(
        None,
        Number(0, 2**63 - 1, whole=True),
        "The same seed gives the same reply.",
        PanelRow("sampling", "Seed", unset="random"),
    )
    presence_penalty: float = option(
        0.0,
        Number(-2, 2),
        "Lowers each token that the reply has used.",
        PanelRow("more", "Presence", slider=(0, 2, 0.05)),
    )
    frequency_penalty: float = option(
        0.0,
        Number(-2, 2),
        "Lowers each token by how often it was used.",
        PanelRow("more", "Frequency", slider=(0, 2, 0.05)),
    )
    dry_multiplier: float = option(
        0.0,
        Number(0, 5),
        "Lowers tokens that would repeat a phrase; 0 is off.",
        PanelRow("more", "DRY", slider=(0, 2, 0.05)),
    )
    dry_base: float = option(
        1.75,
        Number(1, 4),
        "How fast DRY grows with the phrase's length.",
        PanelRow("more", "DRY base", slider=(1, 4, 0.05)),
    )
    dry_allowed_length: int = option(
        2,
        Number(1, 20, whole=True),
        "Shorter repeats than this are free.",
        PanelRow("more", "DRY length", slider=(1, 20, 1)),
    )

    def __post_init__(self) -> None:
        validate_fields(self, specs_of(Sampling).values())
