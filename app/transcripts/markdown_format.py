"""The branch in view as Markdown. Each message's text is written as it is."""

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.store.chat import Chat
from chatui.app.store.records import fenced


def write(chat: Chat) -> str:
    parts = [f"# {one_line(chat.title)}"]
    if chat.system:
        parts += ["## System", chat.system]
    for message in chat.branch():
        parts.append(f"## {message.speaker}")
        if message.reasoning:
            parts.append("\n".join(f"> {line}" for line in ["**Reasoning**", "", *message.reasoning.split("\n")]))
        parts += [f"Picture:\n{fenced(one.name)}" for one in message.attachments if one.picture]
        if message.prompt_text or not message.calls:
            parts.append(message.prompt_text + _missing_fence(message.content))
        for call in message.calls:
            parts += [f"**Tool call** ({call.outcome})", fenced(f"{call.name} {call.arguments_text}")]
            parts += [fenced(call.result)] if call.result else []
        if message.generation and (ending := formatting.ENDINGS[message.generation.ending]):
            parts.append(f"*({ending})*")
    return "\n\n".join(parts) + "\n"


def _missing_fence(text: str) -> str:
    """What closes a code block that a cut reply left open, and which would swallow the messages after it."""
    from chatui.app.markdown import parser

    last = parser.parse(text + "\n\nend")[-1]
    return f"\n{last.markup}" if last.type == "fence" else ""
