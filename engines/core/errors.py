"""The one family of errors that users see."""


class ChatuiError(Exception):
    """An error that the user can act on. Its text is plain, and names the cause and what to try."""


class ContextOverflow(ChatuiError):
    """The prompt leaves no room for a reply. For a huge text, `tokens` is an estimate."""

    def __init__(self, text: str, tokens: int, context: int) -> None:
        super().__init__(text)
        self.tokens, self.context = tokens, context


class Cancelled(Exception):
    """The user stopped a download or a load."""


def summary(error: BaseException) -> str:
    """The first line of a library's message, to quote in one of ours."""
    return "".join(str(error).strip().splitlines()[:1]).rstrip(".") or type(error).__name__
