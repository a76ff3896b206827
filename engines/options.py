"""What a caller chooses: how a model is loaded, and how its tokens are drawn."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Choices that take a reload to change. `None` and "auto" leave the choice to chatui."""

    device: str = "auto"
    quant: str = "auto"
    bf16: bool | None = None
    threads: int | None = None
    context: int | None = None
    engine: str = "auto"
    template: str | None = None
    trust_remote_code: bool = False
    cache_dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Choices that the generation loop reads again for every token."""

    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = None
