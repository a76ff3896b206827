"""The ways to name a model on the Hugging Face Hub: `ORG/NAME`, `ORG/NAME:Q4_K_M`, or the address of its page."""

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

_PART = r"\w[\w.-]{0,95}"
_ID = re.compile(rf"({_PART}/{_PART}|{_PART}$)(?::(\w[\w./ +-]*))?", re.ASCII)
_PAGE = re.compile(rf"/({_PART}(?:/{_PART})?)(?::([\w.-]+))?(?:/(?:blob|resolve|raw|tree)/[^/]+/(.+)|/.*)?", re.ASCII)
_HOSTS = r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)"
_NOT_MODELS = ("datasets", "spaces", "docs", "blog", "collections", "papers", "models")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".gguf", ".pt", ".pth")


class HubName(NamedTuple):
    repo: str
    tag: str | None = None
    """A GGUF file of the repository: its quantization, or its name."""

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo


def parse_hub_name(text: str) -> HubName | None:
    text = text.strip()
    if (rest := _after_host(text)) is None:
        found = _ID.fullmatch(text)
        return HubName(found[1], found[2]) if found and not found[1].endswith(_FILE_SUFFIXES) else None
    path, _, query = rest.partition("#")[0].partition("?")
    page = _PAGE.fullmatch(unquote(path))
    if page is None or page[1].partition("/")[0] in _NOT_MODELS:
        return None
    file = page[3] or parse_qs(query).get("show_file_info", [""])[0]
    return HubName(page[1], file if file.lower().endswith(".gguf") else page[2])


def is_hub_url(text: str) -> bool:
    return _after_host(text.strip()) is not None


def _after_host(text: str) -> str | None:
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    hosts = f"{_HOSTS}|{re.escape(mirror)}" if mirror else _HOSTS
    found = re.fullmatch(f"(?:{hosts})(/.*)", text, re.IGNORECASE)
    return found[1] if found else None
