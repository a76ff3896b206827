"""Downloads one file's content into the Hub cache. huggingface_hub's own download starts anew after every break."""

import math
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO, TypeGuard
from urllib.parse import urlsplit

import filelock
import httpx2
from huggingface_hub import HfFileMetadata, constants, errors, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor, Progress
from chatui.engines.sources.hub import client
from chatui.engines.sources.hub.cache import (
    NAME_SUFFIX,
    PARTIAL_SUFFIX,
    hub_cache_folder,
    partial_files,
    remove_partial,
    repo_folder,
)

LONGEST_RANGE = 10 * 10**9  # The Hub's servers refuse to send more than 50 GB at once.
RETRY_S = 1.0
_CHUNK_BYTES = 1 << 18
_TRIES_WITHOUT_PROGRESS = 4
_POLL_S = 0.1


def fetch_blob(repo_id: str, name: str, report: Callable[[int], None], monitor: Monitor) -> None:
    """`report` gets the bytes that are here so far."""
    tries, furthest = 0, 0

    def count(received: int) -> None:
        nonlocal tries, furthest
        if received > furthest:
            tries, furthest = 0, received
        report(received)

    while True:
        try:
            return _attempt(repo_id, name, count, monitor)
        except (httpx2.TransportError, errors.HfHubHTTPError) as error:
            tries += 1
            asked = client.retry_after(error)
            is_final = isinstance(error, errors.HfHubHTTPError) and error.response.status_code < 500 and asked is None
            if is_final or tries == _TRIES_WITHOUT_PROGRESS:
                raise
            if asked:
                monitor.report(Progress(f"Waiting {math.ceil(asked)} s, as the Hub asks"))
            _wait(asked or RETRY_S, monitor)


def _attempt(repo_id: str, name: str, report: Callable[[int], None], monitor: Monitor) -> None:
    url = hf_hub_url(repo_id, name)
    file = get_hf_file_metadata(url, timeout=client.ANSWER_TIMEOUT_S)
    if not (_is_safe_name(file.etag) and _is_safe_name(file.commit_hash)) or file.size is None:
        raise ChatuiError(f"The server does not describe {name} as the Hub does. Check HF_ENDPOINT.")
    repo = repo_folder(repo_id)
    # A blob is named after its ETag, so a partial one never continues with another version of the file.
    blob = repo / "blobs" / file.etag
    partial = blob.with_suffix(PARTIAL_SUFFIX)
    with _locked(hub_cache_folder() / ".locks" / repo.name / f"{file.etag}.lock", monitor):
        if blob.exists():
            return
        if (earlier := partial_files(repo).get(name, partial)) != partial:
            remove_partial(earlier)
        # With these, the picker lists the unfinished file, and so can go on with it or delete it.
        for folder in (blob.parent, repo / "snapshots" / file.commit_hash):
            folder.mkdir(parents=True, exist_ok=True)
        blob.with_suffix(NAME_SUFFIX).write_text(name, encoding="utf-8")
        # The Hub may send us on to a signed address, which must not see the user's token.
        headers = build_hf_headers(token=None if urlsplit(file.location).netloc == urlsplit(url).netloc else False)
        with partial.open("ab") as output:
            _fill(output, file, file.size, headers, report)
        partial.replace(blob)
        remove_partial(partial)


def _is_safe_name(name: str | None) -> TypeGuard[str]:
    """The ETag and the commit hash become file names, so they must not hold a path."""
    return bool(re.fullmatch(r"[\w-]+", name or ""))


def _fill(
    output: BinaryIO, file: HfFileMetadata, size: int, headers: dict[str, str], report: Callable[[int], None]
) -> None:
    while (start := output.tell()) < size:
        report(start)
        end = start + LONGEST_RANGE - 1 if size - start > LONGEST_RANGE else ""
        asked = headers | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-{end}"} if start or end else {})
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", file.location, headers=asked, timeout=timeout, follow_redirects=True) as reply:
            if reply.is_error:
                reply.read()
            hf_raise_for_status(reply)
            if reply.status_code != httpx2.codes.PARTIAL_CONTENT:  # A mirror may ignore the range.
                output.truncate(0)
                output.seek(0)
            for chunk in reply.iter_bytes(_CHUNK_BYTES):
                output.write(chunk)
                report(output.tell())
        if output.tell() <= start:
            raise httpx2.ReadError("The server sent nothing new.")
    if output.tell() > size:
        output.truncate(0)
        raise httpx2.ReadError("The server sent more than the file holds.")


def _locked(path: Path, monitor: Monitor) -> AbstractContextManager[object]:
    """This is huggingface_hub's own lock for the blob, so that no two programs write it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    while True:
        with suppress(filelock.Timeout):
            return lock.acquire(timeout=_POLL_S)
        monitor.report(Progress("Waiting for another program that downloads the same file"))


def _wait(seconds: float, monitor: Monitor) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        monitor.check()
        time.sleep(min(left, _POLL_S))
