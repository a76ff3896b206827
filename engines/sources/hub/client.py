"""Calls to the Hub that can be given up at any moment, and whose faults have plain words."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.hub.cache import hub_cache_folder

T = TypeVar("T")
ANSWER_TIMEOUT_S = 10.0
_POLL_S = 0.05


class HubUnreachable(ChatuiError):
    """`cause` is a few words, for where the whole message would not fit."""

    def __init__(self, text: str, cause: str) -> None:
        super().__init__(text)
        self.cause = cause


def call_hub(subject: str, work: Callable[[], T], monitor: Monitor, *, patient: bool = False) -> T:
    """The client's own waits cannot be interrupted, so `work` runs on another thread. `subject` is a repository."""
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # A Xet download cannot be cancelled through a public call.
    from huggingface_hub import HfApi  # noqa: F401  The import is not to count as waiting for the Hub.

    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="chatui-hub", daemon=True).start()
    deadline = time.monotonic() + ANSWER_TIMEOUT_S
    try:
        while not wait([result], _POLL_S).done:
            monitor.check()
            if not patient and time.monotonic() > deadline:
                raise TimeoutError
        return result.result()
    except (KeyboardInterrupt, Cancelled):
        monitor.cancel()
        wait([result], 1 if patient else 0)  # A download removes its partial file as it ends.
        raise
    except ChatuiError:
        raise
    except Exception as error:
        monitor.check()
        raise _explained(subject, error) from error


def _explained(repo_id: str, error: BaseException) -> ChatuiError:
    from huggingface_hub import errors, get_token

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{repo_id}"
        return ChatuiError(
            f"Your account has no access to {repo_id} yet. Accept its terms at {page}."
            if get_token()
            else f"{repo_id} is a gated model. Log in with `hf auth login` or set HF_TOKEN, then try again."
        )
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if repo_id and (isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404):
        return ChatuiError(
            f"There is no model named {repo_id} on the Hugging Face Hub, and no such folder. "
            "Check the name; for a private model, log in with `hf auth login`."
        )
    if status:
        advice = "Check the name, and your login with `hf auth whoami`" if status in (401, 403) else "Try again later"
        return HubUnreachable(f"The Hub answered HTTP {status} for {repo_id}. {advice}.", f"it answered HTTP {status}")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        folder = hub_cache_folder()
        return ChatuiError(
            f"Cannot save {repo_id} in {folder}: {error.strerror}. Point HF_HUB_CACHE at another folder."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        text = f"{repo_id} is not on this machine, and HF_HUB_OFFLINE is set. Unset it to download the model."
        return HubUnreachable(text, "HF_HUB_OFFLINE is set")
    if proxy := _proxy_variable():
        is_unknown = isinstance(error, ValueError) and "proxy" in str(error).lower()
        advice = "It must start with http://, https://, socks5:// or socks5h://" if is_unknown else "Check that proxy"
        return HubUnreachable(
            f"{repo_id} is not wholly on this machine, and the Hub is out of reach through the proxy in {proxy}. "
            f"{advice}; finished files are kept.",
            f"the proxy in {proxy} does not lead there",
        )
    cause = "it does not answer" if "Timeout" in type(error).__name__ else "the connection failed"
    return HubUnreachable(
        f"{repo_id} is not wholly on this machine, and the Hub is out of reach: {cause}. "
        "Check the network and try again; finished files are kept.",
        cause,
    )


def _proxy_variable() -> str | None:
    """Its name alone, since its value may hold a password."""
    from urllib.parse import urlsplit
    from urllib.request import getproxies, proxy_bypass

    from huggingface_hub import constants

    hub = urlsplit(constants.ENDPOINT)
    kind = next((kind for kind in (hub.scheme, "all") if kind in getproxies()), None)
    return f"{kind.upper()}_PROXY" if kind and not proxy_bypass(hub.netloc) else None
