"""The files of a model folder as transformers saves it."""

import fnmatch
from collections.abc import Collection, Mapping
from pathlib import Path

from chatui.engines.core.files import damaged, read_json_object

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
TOKENIZER_OR_CONFIG = (*TOKENIZER_FILES, "tokenizer_config.json")  # A tokenizer that is all code has only its config.


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights; a shard may be missing."""
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.exists():
            names = [path.name for path in folder.iterdir()]
            return [folder / shard for shard in indexed_shards(read_json_object(index), index, names)]
    return sorted(folder.glob("*.safetensors")) or [folder / WEIGHT_FILES[0]]


def indexed_shards(index: Mapping[str, object], origin: Path, names: Collection[str]) -> list[str]:
    """`names` are the files beside the index. A converter may copy an index along, and shard the weights anew."""
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise damaged(origin, "it has no weight_map")
    named = sorted({str(shard) for shard in shards.values()})
    others = sorted(fnmatch.filter(names, "model-*-of-*.safetensors"))
    are_whole = others and all(name.endswith(f"-of-{len(others):05}.safetensors") for name in others)
    return others if are_whole and set(named).isdisjoint(names) else named


def missing_files(folder: Path) -> list[str]:
    return [path.name for path in (folder / "config.json", *weight_files(folder)) if not path.exists()]


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_OR_CONFIG)


def is_complete(folder: Path) -> bool:
    return has_tokenizer(folder) and not missing_files(folder)
