"""Saved chats and everything else that chatui remembers, in one SQLite file."""

from chatui.app.store.store import Store

__all__ = ["Store"]
