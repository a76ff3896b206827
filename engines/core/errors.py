"""The one family of errors that users see."""


class ChatuiError(Exception):
    """An error that the user can act on. Its text is plain, and names the cause and what to try."""


class Cancelled(Exception):
    """The user stopped a download or a load."""


def summary(error: BaseException) -> str:
    """The first line of a library's message, to quote in one of ours."""
    return "".join(str(error).strip().splitlines()[:1]).rstrip(".") or type(error).__name__
