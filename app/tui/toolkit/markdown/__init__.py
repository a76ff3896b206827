"""Markdown laid out as rows."""
