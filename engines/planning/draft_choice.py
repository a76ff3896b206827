"""Which small model should draft for a larger one: one on disk, or else a well-known sibling on the Hub."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from typing import NamedTuple

from chatui.engines.core.errors import ChatuiError
from chatui.engines.planning.local_profile import profile_of
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.profile import Profile
from chatui.engines.sources.catalogue import CatalogueEntry, models_on_disk
from chatui.engines.sources.catalogue.folders import added_folders
from chatui.engines.sources.model_files import files_at
from chatui.engines.text.tokenizer import Tokenizer

LARGEST_SHARE = 0.2
"""Of the bytes that the model reads for a token. A larger drafter seldom pays."""
_VOCABULARY_PADDING = 0.02


class DraftOffer(NamedTuple):
    name: str
    label: str
    download_bytes: int = 0


class _Sibling(NamedTuple):
    family: str  # A pattern in the larger model's name.
    vocabulary: int
    name: str
    download_bytes: float
    step_bytes: float


_SIBLINGS = (
    _Sibling(r"smollm2", 49152, "HuggingFaceTB/SmolLM2-135M-Instruct", 0.27e9, 0.14e9),
    _Sibling(r"qwen3\.[5-9]", 248320, "unsloth/Qwen3.5-0.8B-GGUF:Q4_K_M", 0.53e9, 0.58e9),
    _Sibling(r"qwen3", 151936, "unsloth/Qwen3-0.6B-GGUF:Q4_K_M", 0.40e9, 0.44e9),
    _Sibling(r"qwen2\.5", 151936, "Qwen/Qwen2.5-0.5B-Instruct", 0.99e9, 0.53e9),
    _Sibling(r"llama-?3", 128256, "unsloth/Llama-3.2-1B-Instruct-GGUF:Q4_K_M", 0.81e9, 0.89e9),
    _Sibling(r"gemma-?3", 262144, "unsloth/gemma-3-270m-it", 0.54e9, 0.29e9),
)


def offer_for(name: str, plan: Plan, tokenizer: Tokenizer | None, cache_dir: str | None) -> DraftOffer | None:
    """`tokenizer` is None for a model that is not downloaded yet."""
    if not plan.is_native or plan.profile.has_mtp:
        return None
    if tokenizer and (found := draft_on_disk(plan, tokenizer, cache_dir)):
        return DraftOffer(found.name, found.label)
    for sibling in _SIBLINGS:
        is_related = re.search(sibling.family, name, re.IGNORECASE)
        # A header's leading keys may not give the vocabulary.
        may_share_tokens = tokenizer is None or _is_about(sibling.vocabulary, plan.profile.vocabulary)
        if is_related and may_share_tokens and sibling.step_bytes <= LARGEST_SHARE * plan.step_bytes:
            return DraftOffer(sibling.name, sibling.name.partition("/")[2], int(sibling.download_bytes))
    return None


def draft_on_disk(plan: Plan, tokenizer: Tokenizer, cache_dir: str | None) -> CatalogueEntry | None:
    """The smallest that fits."""
    for entry in _small_models(plan, cache_dir):
        with suppress(ChatuiError):
            if same_tokens(tokenizer, files_at(entry.path).tokenizer):
                return entry
    return None


def same_tokens(ours: Tokenizer, theirs: Tokenizer) -> bool:
    """By a sample, which is enough: a drafter that is wrong costs only time."""
    sample = resources.files("chatui.assets").joinpath("evaluation.txt").read_text(encoding="utf-8")[::4]
    return ours.encode(sample) == theirs.encode(sample)


def _small_models(plan: Plan, cache_dir: str | None) -> Iterator[CatalogueEntry]:
    for entry in sorted(models_on_disk(added_folders()), key=lambda entry: entry.size):
        if entry.complete and not entry.fault and entry.size < plan.step_bytes:
            with suppress(ChatuiError):
                if _fits(profile_of(entry.path, cache_dir), plan):
                    yield entry


def _fits(draft: Profile, plan: Plan) -> bool:
    if draft.engine != "native" or not _is_about(draft.vocabulary, plan.profile.vocabulary):
        return False
    return draft.sizes[draft.stored_quant or "int8"].float16.per_token <= LARGEST_SHARE * plan.step_bytes


def _is_about(vocabulary: int, other: int) -> bool:
    return abs(vocabulary - other) <= _VOCABULARY_PADDING * other
