"""Cancellable calls to the Hub, with its errors turned into messages for the user."""

import math
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from chatui.engines.core.background import run_in_background, wait_for
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.hub.cache import hub_cache_folder

T = TypeVar("T")
ANSWER_TIMEOUT_S = 10.0
_CLEAN_UP_S = 1.0
_DEFAULT_RETRY_AFTER_S = 60.0


class HubUnreachable(ChatuiError):
    """`cause` is a few words, for where the whole message would not fit."""

    def __init__(self, text: str, cause: str) -> None:
        super().__init__(text)
        self.cause = cause


class NotOnTheHub(ChatuiError):
    pass


def call_hub(repo_id: str, work: Callable[[], T], monitor: Monitor, *, wait_forever: bool = False) -> T:
    """huggingface_hub's calls cannot be interrupted, so `work` runs on another thread. A search has no `repo_id`."""
    if not monitor.may_download:
        raise ChatuiError(f"It needs {repo_id}, which is not on this machine. `chatui pull {repo_id}` downloads that.")
    from huggingface_hub import HfApi  # noqa: F401  Imported here, so that its time does not count in the timeout.

    future = run_in_background(work, "chatui-hub")
    try:
        return wait_for(future, monitor.check, math.inf if wait_forever else ANSWER_TIMEOUT_S)
    except (KeyboardInterrupt, Cancelled):
        monitor.cancel()
        if wait_forever:
            wait([future], _CLEAN_UP_S)  # A download closes its partial file as it ends.
        raise
    except ChatuiError:
        raise
    except Exception as error:
        monitor.check()
        raise _explained(repo_id, error) from error


def retry_after(error: BaseException) -> float | None:
    """The seconds to wait, if the Hub refused for too many requests."""
    from huggingface_hub import errors
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if not isinstance(error, errors.HfHubHTTPError) or error.response.status_code != 429:
        return None
    if limit := parse_ratelimit_headers(error.response.headers):
        return limit.reset_in_seconds
    seconds = error.response.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() and len(seconds) < 7 else _DEFAULT_RETRY_AFTER_S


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
    is_not_found = status == 404 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
    if repo_id and is_not_found:
        return NotOnTheHub(
            f"There is no model named {repo_id} on the Hugging Face Hub, and no such folder. "
            "Check the name; for a private model, log in with `hf auth login`."
        )
    if (seconds := retry_after(error)) is not None:
        text = f"The Hub has had too many requests from here. Try again in {seconds:.0f} s"
        return HubUnreachable(f"{text}; a login with `hf auth login` raises the limit.", "it has had too many requests")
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
            f"{advice}; what has arrived is kept.",
            f"the proxy in {proxy} does not lead there",
        )
    cause = "it does not answer" if "Timeout" in type(error).__name__ else "the connection failed"
    return HubUnreachable(
        f"{repo_id} is not wholly on this machine, and the Hub is out of reach: {cause}. "
        "Check the network and try again; what has arrived is kept.",
        cause,
    )


def _proxy_variable() -> str | None:
    """The name of the variable that sets the Hub's proxy. Its value is never shown: it may hold a password."""
    from urllib.parse import urlsplit
    from urllib.request import getproxies, proxy_bypass

    from huggingface_hub import constants

    hub = urlsplit(constants.ENDPOINT)
    kind = next((kind for kind in (hub.scheme, "all") if kind in getproxies()), None)
    return f"{kind.upper()}_PROXY" if kind and not proxy_bypass(hub.netloc) else None
