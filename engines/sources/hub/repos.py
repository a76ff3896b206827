"""Searching the Hub and reading a repository's metadata, before any download."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chatui.engines.core.files import damaged
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.folder import indexed_shards
from chatui.engines.sources.hub import client
from chatui.engines.sources.hub.client import call_hub
from chatui.engines.sources.hub.file_selection import needed_files
from chatui.engines.sources.hub.names import HubName

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

MAX_RESULTS = 20
_JSON_BYTES = 1 << 26  # The index of a large mixture of experts has megabytes.
# GGUF repositories often name no task, and many chat models also read images.
_CHAT_TASKS = ("text-generation", "image-text-to-text", "any-to-any")


@dataclass(frozen=True)
class Repo:
    """A search leaves `files` empty. A size or a count that the Hub does not tell is 0."""

    id: str
    downloads: int = 0
    licence: str = ""
    gated: bool = False
    is_gguf: bool = False
    parameters: int = 0
    has_gguf_template: bool | None = None
    commit: str = ""
    files: dict[str, int] = field(default_factory=dict)


def search(query: str, monitor: Monitor) -> list[Repo]:
    """Models that can chat, the most downloaded first."""

    def ask() -> list[Repo]:
        from huggingface_hub import HfApi, ModelInfo, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        # `list_models` has no time limit, and on a failed connection it retries for half a minute, each time closing
        # the session that a running download uses.
        fields = ["downloads", "gated", "tags", "pipeline_tag", "safetensors"]
        response = get_session().get(
            f"{HfApi().endpoint}/api/models",
            params={"search": query, "sort": "downloads", "limit": 3 * MAX_RESULTS, "expand": fields},
            headers=build_hf_headers(),
            timeout=client.ANSWER_TIMEOUT_S,
        )
        hf_raise_for_status(response)
        found = [ModelInfo(**item) for item in response.json()]  # type: ignore[no-untyped-call]
        return [_repo(info.id, info) for info in found if _can_chat(info)][:MAX_RESULTS]

    return call_hub("", ask, monitor)


def look_up(repo_id: str, monitor: Monitor) -> Repo:
    def ask() -> Repo:
        from huggingface_hub import HfApi

        return _repo(repo_id, HfApi().model_info(repo_id, files_metadata=True, timeout=client.ANSWER_TIMEOUT_S))

    return call_hub(repo_id, ask, monitor)


def with_sizes(repo: Repo, names: list[str], monitor: Monitor) -> Repo:
    """Mirrors of the Hub may list files without their sizes."""

    def ask(name: str) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        return get_hf_file_metadata(hf_hub_url(repo.id, name), timeout=client.ANSWER_TIMEOUT_S).size or 0

    unsized = [name for name in names if not repo.files[name]]
    if not unsized:
        return repo
    sizes = call_hub(repo.id, lambda: {name: ask(name) for name in unsized}, monitor, wait_forever=True)
    return replace(repo, files=repo.files | sizes)


def plan_download(model: HubName, repo: Repo, with_code: bool, monitor: Monitor) -> tuple[Repo, list[str]]:
    """The files that the model needs, and the repository with their sizes."""

    def shards_in(index: str) -> list[str]:
        return indexed_shards(read_json(repo.id, index, monitor), Path(repo.id, index), repo.files)

    names = needed_files(model, repo.files, shards_in, with_code)
    return with_sizes(repo, names, monitor), names


def read_json(repo_id: str, name: str, monitor: Monitor) -> dict[str, Any]:
    try:
        return dict(json.loads(read_start(repo_id, name, _JSON_BYTES, monitor)))
    except (ValueError, TypeError, RecursionError):
        raise damaged(Path(repo_id, name), "it is not a JSON object") from None


def read_start(repo_id: str, name: str, size: int, monitor: Monitor) -> bytes:
    """The first bytes of a file. Nothing enters the cache, where it would look like an unfinished download."""

    def ask() -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        headers, data = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}, bytearray()
        with get_session().stream(
            "GET", hf_hub_url(repo_id, name), headers=headers, follow_redirects=True, timeout=client.ANSWER_TIMEOUT_S
        ) as response:
            if response.is_error:
                response.read()
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= size:  # A mirror may ignore the range.
                    break
        return bytes(data[:size])

    is_large = name.endswith(".index.json")  # The time limit for an answer is too short for it.
    return call_hub(repo_id, ask, monitor, wait_forever=is_large)


def _can_chat(info: ModelInfo) -> bool:
    tags = info.tags or ()
    is_gguf = "gguf" in tags
    return info.pipeline_tag in _CHAT_TASKS if info.pipeline_tag else is_gguf


def _repo(repo_id: str, info: ModelInfo) -> Repo:
    tags, gguf = [str(tag) for tag in info.tags or ()], info.gguf or {}
    return Repo(
        id=repo_id,
        downloads=info.downloads or 0,
        licence=next((tag.removeprefix("license:") for tag in tags if tag.startswith("license:")), ""),
        gated=bool(info.gated),
        is_gguf="gguf" in tags,
        parameters=info.safetensors.total if info.safetensors else gguf.get("total") or 0,
        has_gguf_template=bool(gguf.get("chat_template")) if gguf else None,
        commit=info.sha or "",
        files={file.rfilename: file.size or 0 for file in info.siblings or ()},
    )
