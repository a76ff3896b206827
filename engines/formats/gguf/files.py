"""GGUF files by their names: their shards, and which of a repository's files to load."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# The best quality for the size comes first, then the larger ones. Any other tag comes last.
PREFERRED = (
    "Q4_K_M",
    "Q4_K_S",
    "Q4_K_XL",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_0",
    "Q5_K_M",
    "Q5_K_S",
    "Q6_K",
    "Q8_0",
    "BF16",
    "F16",
)
_PREFERRED_PROJECTORS = ("F16", "BF16", "F32", "Q8_0")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z\d]+)*|BF16|FP?16|FP?32|MXFP4\w*|NVFP4)(?![A-Z\d])")
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)(\._|(mtp|eagle3|dflash|dspark)-)|imatrix[^-]*\.gguf", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Ollama's files have no extension."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    return False


def shard_names(name: str) -> list[str]:
    """All the files of the model that `name` is a file of."""
    if (shard := _SHARD.fullmatch(name)) is None:
        return [name]
    return [f"{shard[1]}-{number:05}-of-{shard[2]}{shard[3]}" for number in range(1, int(shard[2]) + 1)] or [name]


def shards(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each chat model among these files."""
    models = (name for name in names if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name))
    return sorted({shard_names(name)[0] for name in models})


def is_projector(name: str) -> bool:
    file = name.rpartition("/")[2].lower()
    return "mmproj" in file and file.endswith(".gguf") and not file.startswith("._")


def projectors_for(model: str, names: Iterable[str]) -> list[str]:
    """The mmproj files that may be this model's, the likeliest first. One that names another model is not."""

    def subject(name: str) -> str:
        file = _TAG.sub("", name.rpartition("/")[2].upper())
        return re.sub(r"MMPROJ|MODEL|\.GGUF$|[\W_]", "", file)

    def rank(name: str) -> tuple[int, int, str]:
        tags = (*_PREFERRED_PROJECTORS, tag_of(name))
        return -len(subject(name)), tags.index(tag_of(name)), name

    return sorted((name for name in names if is_projector(name) and subject(name) in subject(model)), key=rank)


def tag_of(name: str) -> str:
    """Such as `Q4_K_M`; the file's name if that shows no quantization."""
    tags = _TAG.findall(name.upper())
    return tags[-1] if tags else name


def choose_gguf(names: Iterable[str], tag: str | None = None) -> str | None:
    """`tag` is a quantization or a file's name, in any letter case."""
    models = sorted(gguf_models(names), key=len)
    if tag is None:
        rank = {tag: index for index, tag in enumerate(PREFERRED)}
        return min(models, key=lambda name: rank.get(tag_of(name).removeprefix("UD-"), len(rank)), default=None)
    wanted = shard_names(tag)[0].upper()
    exact = [name for name in models if wanted in (name.upper(), name.upper().rpartition("/")[2], tag_of(name))]
    return next(iter(exact + [name for name in models if tag_of(name) == f"UD-{wanted}"]), None)


def whole_ggufs(folder: Path) -> list[str]:
    """The models in a folder or its subfolders that lack no shard."""
    names = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*.gguf") for path in folder.glob(pattern)]
    return [name for name in gguf_models(names) if all(path.exists() for path in shards(folder / name))]


def gguf_in(folder: Path, tag: str | None = None) -> Path | None:
    chosen = choose_gguf(whole_ggufs(folder), tag)
    return folder / chosen if chosen else None
