"""Chats as files: Markdown, HTML and JSON out, JSON in."""
