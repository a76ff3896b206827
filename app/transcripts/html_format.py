"""The branch in view as one HTML page, which loads nothing and runs nothing."""

import base64
import time
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any

import pygments
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.token import Text

from chatui.app import formatting
from chatui.app.markdown import language_of, list_marker, parser
from chatui.app.markdown.highlighting import highlight
from chatui.app.safe_text import one_line, visible
from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment, ChatMessage

_PAGE = """<!doctype html>
<html>
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="chatui">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<header><h1>{title}</h1><p>{date}</p></header>
{messages}
</body>
</html>
"""


def write(chat: Chat) -> str:
    system = [_folded("System prompt", chat.system)] if chat.system else []
    return _PAGE.format(
        title=escape(one_line(chat.title)),
        date=time.strftime("%d %B %Y", time.localtime(chat.created)),
        style=files("chatui.assets").joinpath("transcript.css").read_text(encoding="utf-8"),
        messages="\n".join(system + [_message(message) for message in chat.branch()]),
    )


def _text(text: str) -> str:
    return escape(visible(text))


def _folded(summary: str, text: str) -> str:
    return f'<details><summary>{_text(summary)}</summary><div class="plain">{_text(text)}</div></details>'


def _attachment(attachment: Attachment) -> str:
    if not attachment.picture:
        return _folded(attachment.label, attachment.text)
    picture = attachment.as_picture()
    source = f"data:{picture.media_type};base64,{base64.b64encode(picture.data).decode()}"
    return f'<img src="{source}" alt="{_text(attachment.name)}">'


def _message(message: ChatMessage) -> str:
    notes: Sequence[str] = ()
    if generation := message.generation:
        notes = [*generation.figures, formatting.ENDINGS[generation.ending]]
    note = _text(" · ".join(filter(None, notes)))
    parts = [f'<h2 class="speaker">{_text(message.speaker)} <small>{note}</small></h2>']
    parts += map(_attachment, message.attachments)
    if message.reasoning:
        parts.append(_folded("Reasoning", message.reasoning))
    if message.role == "user":
        parts.append(f'<div class="plain" dir="auto">{_text(message.content)}</div>')
    else:
        parts.append(_Renderer().render(parser.parse(visible(message.content)), parser.options, {}))
    for call in message.calls:
        parts.append(_folded(f"{call.name} ({call.outcome})", f"{call.arguments_text}\n\n{call.result}"))
    return f'<article class="{message.role}">\n' + "\n".join(parts) + "\n</article>"


class _Renderer(RendererHTML):
    """Each method writes the tokens of the type that it is named for."""

    def maths(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        return f'<span class="maths">{escape(tokens[index].content)}</span>'

    def maths_source(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        return f'<code class="maths">{escape(tokens[index].content)}</code>'

    def list_item_open(self, tokens: Sequence[Token], index: int, *_: Any) -> str:
        """A browser would number the items by itself."""
        item, is_empty = tokens[index], tokens[index + 1].type == "list_item_close"
        return f'<li><span class="marker">{escape(list_marker(item.info, item.markup, is_empty=is_empty))} </span>'

    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        info = tokens[idx].info.strip()
        lines, _ = highlight(tokens[idx].content, language_of(info))
        code = pygments.format([token for line in lines for token in (*line, (Text, "\n"))], HtmlFormatter(nowrap=True))
        caption = f'<div class="info">{escape(info)}</div>\n' if info else ""
        return f"{caption}<pre><code>{code}</code></pre>\n"
