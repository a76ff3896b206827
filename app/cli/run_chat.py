"""`chatui run` as a chat: its attachments, its rounds of tool calls, and what `--save` keeps.

A plain run imports this only after its reply, for a quicker first token.
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from itertools import takewhile

from msgspec import UNSET

from chatui.app import formatting
from chatui.app.attachments.excerpts import Excerpt, excerpts, overflow
from chatui.app.attachments.mentions import find
from chatui.app.cli.reporter import Reporter
from chatui.app.config import LayeredSettings
from chatui.app.safe_text import one_line
from chatui.app.session.settings import preset_values
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment, Call, ChatMessage, Ending, Generation
from chatui.app.tools.round import TOO_MANY_ROUNDS, ToolRound, is_past_the_limit
from chatui.app.tools.toolbox import Toolbox
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Reply
from chatui.engines.core.messages import Control
from chatui.engines.core.model import Model
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Progress

_POLL_S = 0.02


def read_attachments(names: Sequence[str], reporter: Reporter) -> tuple[Attachment, ...]:
    attachments: dict[str, Attachment] = {}
    for name in names:
        found = find(name)
        if not found.attachments:
            raise ChatuiError(f"--attach {name} names no file. Check the path.")
        if found.notice:
            reporter.notice(found.notice)
        attachments |= {one.name: one for one in found.attachments}
    return tuple(attachments.values())


def from_the_store(
    flags: dict[str, object], preset: str | None, chat_id: str | None
) -> tuple[dict[str, object], Chat | None]:
    """The flags beat the preset, which beats the chat's system prompt."""
    with Store.open(Reporter(sys.stderr).notice) as store:
        chat = None if chat_id is None else store.load(chat_id.strip())
        values = {} if preset is None else preset_values(store.preferences, preset)
    return {**({"system": chat.system} if chat else {}), **values, **flags}, chat


def with_prompt(chat: Chat | None, system: str, text: str, attachments: tuple[Attachment, ...] = ()) -> Chat:
    chat = chat or Chat()
    chat.system = system
    chat.add(ChatMessage(parent=chat.current, role="user", content=text, attachments=attachments))
    return chat


def latest_replies(chat: Chat) -> list[ChatMessage]:
    """Those since the last prompt."""
    return list(takewhile(lambda message: message.role == "assistant", reversed(chat.branch())))[::-1]


def fit_attachments(chat: Chat, model: Model, excerpt: Excerpt | None, reporter: Reporter) -> None:
    message = chat.branch()[-1]
    if not (found := overflow(message.attachments, chat.system + message.content, model)):
        return
    if excerpt is None:
        larger = f"--context {found.needed_context}, " if found.needed_context <= model.longest_context else ""
        raise ChatuiError(
            f"The attached text takes about {found.tokens:,} tokens, and the context of {model.info.context:,} has "
            f"room for {max(found.room, 0):,}. Use {larger}--excerpt start or --excerpt passages."
        )
    message.attachments = excerpts(message.attachments, excerpt, message.content, found.room, model)
    for attachment in message.attachments:
        if attachment.taken:
            reporter.notice(f"Of {attachment.name}, the model gets {attachment.taken}.")


def open_toolbox(settings: LayeredSettings) -> Toolbox:
    return Toolbox(settings.values.get("mcp", ""), tuple(settings.values.get("allow_tool", ())))


def wait_for_servers(toolbox: Toolbox, reporter: Reporter) -> None:
    """A script would take an answer without its tools for one with them, so a server that fails is an error."""
    while not toolbox.is_ready:
        reporter(Progress("Starting the MCP servers"))
        time.sleep(_POLL_S)
    if toolbox.failed:
        raise ChatuiError(" ".join(toolbox.problems))
    for problem in toolbox.problems:
        reporter.notice(problem)
    if unknown := sorted(toolbox.allowed - {tool.name for tool in toolbox.tools}):
        known = one_line(", ".join(tool.name for tool in toolbox.tools), 400) or "none"
        reporter.notice(f"There is no tool {unknown[0]} to allow. The tools are: {known}.")


def add_reply(chat: Chat, reply: Reply, model: str, sampling: Sampling, ending: Ending) -> ChatMessage:
    generation = Generation(
        model=model,
        settings=asdict(sampling) | {"seed": reply.seed},
        ending=ending,
        prompt_tokens=reply.counts.prompt_tokens,
        tokens=reply.counts.tokens,
        prefill_s=reply.prefill_s,
        tokens_per_s=reply.counts.tokens / reply.decode_s if reply.decode_s else 0.0,
        reasoning_tags=reply.reasoning_tags or UNSET,
        prompt_time=reply.prompt_time or UNSET,
    )
    answer = chat.add(ChatMessage(parent=chat.current, role="assistant", generation=generation))
    answer.content, answer.reasoning = reply.text, reply.reasoning
    answer.tool_calls = [*map(Call.of, reply.tool_calls)] or UNSET
    return answer


def run_calls(chat: Chat, toolbox: Toolbox, context: int, control: Control, reporter: Reporter) -> None:
    """Those of the latest reply. Nobody is there to ask, so a tool that was not allowed is refused."""
    branch = chat.branch()
    if is_past_the_limit(branch):
        raise ChatuiError(TOO_MANY_ROUNDS)
    calls = ToolRound(toolbox, branch[-1], context)
    while not calls.is_done and not control.cancelled:
        if asking := calls.asking:
            reporter.notice(f"The call of {asking.name} is refused. To let it run, add --allow-tool {asking.name}.")
            calls.answer("no")
        elif not calls.tick():
            time.sleep(_POLL_S)
    calls.stop()
    for call in branch[-1].calls:
        size = formatting.count(len(call.result), "character")
        reporter.write(f"Tool {one_line(call.name)} {one_line(call.arguments_text, 200)}: {call.outcome}, {size}\n")
