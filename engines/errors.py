"""The one family of errors that users see."""


class ChatuiError(Exception):
    """A fault that the user can act on. Its text is plain, and names the cause and what to try."""


class Cancelled(Exception):
    """The user stopped a download or a load."""
