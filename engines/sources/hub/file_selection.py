"""Which of a repository's files make up one model."""

import fnmatch
from collections.abc import Callable, Collection

from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.gguf.files import choose_gguf, gguf_models, projectors_for, shard_names, tag_of
from chatui.engines.sources import adapters
from chatui.engines.sources.folder import WEIGHT_FILES
from chatui.engines.sources.hub.names import HubName
from chatui.engines.sources.training_runs import latest_name

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "preprocessor_config.json",
    "processor_config.json",
)
_OLDER_TOKENIZER_FILES = ("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken", "tekken.json")


def needed_files(
    model: HubName, names: Collection[str], shards_in: Callable[[str], list[str]], with_code: bool = False
) -> list[str]:
    """One format of the weights, and what describes them. Weights come last, so a model with them all is whole.

    `shards_in` gives the files that an index names.
    """
    if not model.tag:
        if "config.json" in names and (weights := _plain_weights(model, names, shards_in)):
            code = _matching(names, "*.py") if with_code else []
            return [*small_files(names), *code, *weights]
        adapter = [name for name in adapters.WEIGHT_FILES if name in names]
        if adapter and adapters.SETTINGS_FILE in names:
            return [*small_files(names), adapters.SETTINGS_FILE, adapter[0]]
    if first := choose_gguf(names, model.tag):
        if missing := [name for name in shard_names(first) if name not in names]:
            raise ChatuiError(f"{model.repo} lacks {missing[0]}, a part of that model. Choose another file.")
        return [*projectors_for(first, names)[:1], *shard_names(first)]
    if model.tag:
        tags = ", ".join(tag_for(name, names) for name in gguf_models(names))
        advice = f"It has {tags}." if tags else f"It has no GGUF files: leave out :{model.tag}."
        raise ChatuiError(f"{model.repo} has no GGUF file for {model.tag}. {advice}")
    if checkpoint := latest_name(name for name in names if "/" not in name):
        if not with_code:
            raise ChatuiError(f"{model.repo} runs only with its own code. If you trust it, add --trust-remote-code.")
        return [*dict.fromkeys([*small_files(names), *_matching(names, "*.py", "*.json")]), checkpoint]
    raise ChatuiError(f"{model.repo} has no config.json with safetensors or PyTorch weights, and no GGUF. Try another.")


def small_files(names: Collection[str]) -> list[str]:
    """The config, the tokenizer and the chat template."""
    if "tokenizer.json" in names:
        return _matching(names, *_SMALL_FILES)
    return _matching(names, *_SMALL_FILES, *_OLDER_TOKENIZER_FILES)


def tag_for(name: str, names: Collection[str]) -> str:
    """The shortest way to name one GGUF file among these."""
    tag = tag_of(name)
    return tag if sum(tag_of(other) == tag for other in gguf_models(names)) == 1 else name


def _matching(names: Collection[str], *patterns: str) -> list[str]:
    return sorted(name for name in names if "/" not in name and any(fnmatch.fnmatchcase(name, one) for one in patterns))


def _plain_weights(model: HubName, names: Collection[str], shards_in: Callable[[str], list[str]]) -> list[str]:
    for single in WEIGHT_FILES:
        if single in names:
            return [single]
        if (index := f"{single}.index.json") in names:
            shards = shards_in(index)
            if missing := [name for name in shards if name not in names]:
                raise ChatuiError(f"{model.repo} lacks {missing[0]}, a part of that model. Try another.")
            return [index, *shards]
    return []
