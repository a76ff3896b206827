"""`chatui run`: one reply, streamed to stdout, or a batch of them."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from chatui.app.cli import completion
from chatui.app.cli.options import flag, generating_options, given, loading_options
from chatui.app.cli.reply_output import ReplyOutput, Turn, reply_as_json
from chatui.app.cli.reporter import Reporter
from chatui.app.cli.signals import cancel_on_signals
from chatui.app.cli.startup import without_gc
from chatui.app.config import LayeredSettings, layer, read_config
from chatui.app.logs import stderr_to_log
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Reply
from chatui.engines.core.files import decode_text
from chatui.engines.core.messages import Control, Message, Request
from chatui.engines.core.model import Ability, Model
from chatui.engines.core.option_spec import OptionSpec
from chatui.engines.core.progress import Monitor
from chatui.engines.core.validation import PromptText

if TYPE_CHECKING:  # The store is imported only after the reply, for a quicker first token.
    from chatui.app.attachments.excerpts import Excerpt
    from chatui.app.store.chat import Chat
    from chatui.app.store.records import Ending
    from chatui.app.tools.toolbox import Toolbox

MAX_PIPED_BYTES = 16_000_000


@click.command("run")
@click.argument("model", required=False, shell_complete=completion.models)
@click.argument("text", metavar="[PROMPT]", required=False)
@flag(OptionSpec("prompt", None, PromptText(), "The message. Piped input is added after it."), "-p")
@click.option(
    "--attach",
    multiple=True,
    metavar="PATH",
    shell_complete=completion.files,
    help="A text, PDF, docx or picture file, FILE:FIRST-LAST for lines, a folder or a glob. Repeatable.",
)
@click.option(
    "--excerpt",
    type=click.Choice(["start", "passages"]),
    help="What to take of attached text that is too long: its start, or the passages that best match the message.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of streaming.")
@click.option("--save", is_flag=True, help="Keep the exchange as a chat.")
@click.option("-c", "--continue", "continues", is_flag=True, help="Go on with the latest saved chat, and save it.")
@click.option("--chat", "chat_id", metavar="ID", shell_complete=completion.chats, help="The same for this chat.")
@click.option("--preset", metavar="NAME", help="Use a system prompt and sampling that the app saved.")
@click.option(
    "--batch",
    type=click.Path(allow_dash=True, readable=False),
    metavar="FILE",
    help="Answer each line, a prompt or a JSON object, with a line of JSON. - is stdin.",
)
@loading_options
@generating_options
def run_command(
    model: str | None,
    text: str | None,
    prompt: str | None,
    attach: tuple[str, ...],
    excerpt: Excerpt | None,
    as_json: bool,
    save: bool,
    continues: bool,
    chat_id: str | None,
    preset: str | None,
    batch: str | None,
    **flags: Any,
) -> None:
    """Print one reply. MODEL is a Hub id, a path or a part of a local model's name; without it, the last one used."""
    if text is not None and prompt is not None:
        raise click.UsageError("Give the message either as an argument or with -p, not both.")
    if continues and chat_id is not None:
        raise click.UsageError("Give either --continue or --chat.")
    if text is not None:
        prompt = text
    if continues:
        chat_id = "last"
    if prompt is None and batch is None and model and _is_a_sentence(model):
        model, prompt = None, model
    if batch is not None and (prompt is not None or save or chat_id is not None):
        raise click.UsageError("--batch goes with neither -p nor --save. For a shared instruction, use --system.")
    if batch is not None and (attach or flags["mcp"]):
        raise click.UsageError("--batch takes neither --attach nor --mcp. Run such prompts one at a time.")
    chosen, earlier = given(flags), None
    if preset is not None or chat_id is not None:
        from chatui.app.cli import run_chat

        chosen, earlier = run_chat.from_the_store(chosen, preset, chat_id)
    settings = layer(read_config(), chosen)
    name = model or (earlier and earlier.model) or settings.values.get("model") or _last_model()
    message = _read_message(prompt) if batch is None else ""
    with stderr_to_log() as stderr:
        reporter = Reporter(stderr)
        _hint_at_escapes(flags["stop"], reporter)
        try:
            if batch is None:
                question = _Question(message, attach, excerpt, earlier)
                _answer(name, question, settings, reporter, as_json=as_json, save=save or earlier is not None)
            else:
                _answer_batch(name, batch, settings, reporter)
        finally:
            reporter.wipe()


class _Question(NamedTuple):
    text: str
    attach: tuple[str, ...]
    excerpt: Excerpt | None
    earlier: Chat | None


def _is_a_sentence(argument: str) -> bool:
    """Only a path can be a model and have a space in it."""
    looks_like_a_path = argument.startswith(("/", "./", "../", "~")) or os.path.lexists(argument)
    return len(argument.split()) > 1 and not looks_like_a_path


def _answer(
    name: str, question: _Question, settings: LayeredSettings, reporter: Reporter, *, as_json: bool, save: bool
) -> None:
    system = (Message("system", settings.system),) if settings.system else ()
    request = settings.request((*system, Message("user", question.text)))
    with ExitStack() as stack:
        chat = toolbox = None
        if question.attach or question.earlier or settings.values.get("mcp"):
            from chatui.app.cli import run_chat

            attachments = run_chat.read_attachments(question.attach, reporter)
            chat = run_chat.with_prompt(question.earlier, settings.system, question.text, attachments)
            toolbox = stack.enter_context(closing(run_chat.open_toolbox(settings)))
        model, load_s = _timed_load(name, settings, reporter)
        stack.enter_context(model)
        if chat and toolbox:
            run_chat.fit_attachments(chat, model, question.excerpt, reporter)
            run_chat.wait_for_servers(toolbox, reporter)
        control, info = Control(settings.sampling(model.defaults)), model.info
        cancel = partial(setattr, control, "cancelled", True)
        output = ReplyOutput(reporter, cancel, may_reclassify=model.may_reclassify(request))
        signals = stack.enter_context(cancel_on_signals(cancel))
        turn = Turn(model, control, output, with_text=not as_json)
        if chat and toolbox:
            _converse(chat, toolbox, replace(request, messages=system), turn, reporter)
        else:
            turn.run(request)
    reply = turn.reply
    if as_json:
        result = reply_as_json(reply, turn.tokens if request.top_logprobs else [], info, load_s)
        calls = [call for message in run_chat.latest_replies(chat) for call in message.calls] if chat else []
        result["tool_calls"] = [
            {"name": one.name, "arguments": one.arguments, "result": one.for_model} for one in calls
        ]
        output.print(json.dumps(result) + "\n")
    if reply.context_full and Ability.LOCAL in model.abilities:
        reporter.notice(f"The reply filled the context of {info.context:,} tokens. Raise it with --context.")
    reporter.write(f"{_summary(reply, model, load_s, turn.ending)}\n")
    if save and not chat:
        from chatui.app.cli import run_chat

        chat = run_chat.with_prompt(None, settings.system, question.text)
        run_chat.add_reply(chat, reply, model.name, control.sampling, turn.ending)
    _remember(model.name, chat if save else None, reporter)
    if turn.error:
        raise turn.error
    output.raise_failure()
    if reply.finish_reason == "cancelled" or (signals and reply.tool_calls):
        raise click.exceptions.Exit(128 + (signals[0] if signals else signal.SIGINT))


def _converse(chat: Chat, toolbox: Toolbox, start: Request, turn: Turn, reporter: Reporter) -> None:
    """Replies and their calls take turns, until a reply has none. `start` has the system prompt and the settings."""
    from chatui.app.cli import run_chat
    from chatui.app.store.chat import for_model

    try:
        while True:
            messages = (*start.messages, *for_model(chat.branch()))
            turn.run(replace(start, messages=messages, tools=() if start.raw else toolbox.tools))
            run_chat.add_reply(chat, turn.reply, turn.model.name, turn.control.sampling, turn.ending)
            if turn.ending != "stop" or not turn.reply.tool_calls:
                return
            run_chat.run_calls(chat, toolbox, turn.model.info.context, turn.control, reporter)
            if turn.control.cancelled:
                return
    except ChatuiError as error:
        if not run_chat.latest_replies(chat):
            raise
        turn.error = error  # Calls have run, so their record is still printed and saved.


def _answer_batch(name: str, path: str, settings: LayeredSettings, reporter: Reporter) -> None:
    from chatui.app.cli.batch import Batch
    from chatui.app.cli.batch_file import BatchFile

    if settings.values.get("mcp"):
        reporter.notice("A batch runs without the config file's MCP servers.")
    with closing(BatchFile(path)) as file:
        model, load_s = _timed_load(name, settings, reporter)
        batch = Batch(file, model, settings, reporter, load_s)
        with model, cancel_on_signals(batch.cancel) as signals:
            batch.run()
            reporter.write(f"{batch.figures()}; load {load_s:.2f} s\n")
    _remember(model.name, None, reporter)
    batch.output.raise_failure()
    if batch.read_error:
        raise batch.read_error
    if signals or batch.failed:
        raise click.exceptions.Exit(128 + signals[0] if signals else 1)


def _timed_load(name: str, settings: LayeredSettings, reporter: Reporter) -> tuple[Model, float]:
    began = time.perf_counter()
    with without_gc():
        from chatui.engines.loader import load

    return load(name, settings.load_options(), Monitor(reporter)), time.perf_counter() - began


def _hint_at_escapes(stops: tuple[str, ...], reporter: Reporter) -> None:
    for stop in stops:
        if escape := re.search(r"\\[nrt]", stop):
            reporter.notice(
                f"--stop reads no escapes, so {escape[0]} is a backslash and a letter. "
                f"For the character itself, let the shell write it: --stop $'{escape[0]}'"
            )


def _read_message(prompt: str | None) -> str:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise ChatuiError(f"The piped input is larger than {MAX_PIPED_BYTES // 10**6} MB. Send a part of it.")
    piped = decode_text(data, "The piped input").rstrip("\n")
    if not (prompt or piped):
        raise click.UsageError("Give a message with -p TEXT, or pipe one in.")
    return "\n\n".join(part for part in (prompt, piped) if part)


def _summary(reply: Reply, model: Model, load_s: float, ending: Ending) -> str:
    from chatui.app import formatting

    count, info = reply.counts.tokens, model.info
    # The first token comes from the prompt's logits, and an end token takes a step without being counted.
    steps = count if reply.finish_reason == "stop" else count - 1
    speed = f" at {formatting.speed(steps / reply.decode_s)}" if steps > 0 else ""
    cut = f" ({formatting.ENDINGS[ending]})" if ending != "stop" else ""
    how = f" {info.kernels}, quant {info.quant}" if Ability.LOCAL in model.abilities else ""
    return (
        f"{formatting.count(count, 'token')}{speed}{cut}; "
        f"prompt {reply.counts.prompt_tokens:,} in {reply.prefill_s:.2f} s; load {load_s:.2f} s; "
        f"{info.engine} {info.device}{how}; seed {reply.seed}"
    )


def _last_model() -> str:
    from chatui.app.store import Store

    with Store.open(Reporter(sys.stderr).notice) as store:
        name = store.preferences.last_run_model
    if not name:
        raise click.UsageError("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct: none has been used yet.")
    return name


def _remember(model: str, chat: Chat | None, reporter: Reporter) -> None:
    from chatui.app.store import Store

    try:
        with Store.open(reporter.notice) as store:
            if chat:
                store.save(chat)
                reporter.write(f"Saved as chat {chat.id}.\n")
            store.preferences.last_run_model = model
            if store.backlog:
                reporter.notice(f"Could not remember the model. {store.backlog.fault}")
    except ChatuiError as error:
        if chat:
            raise ChatuiError(f"The chat is not saved. {error}") from error
        reporter.notice(f"Could not remember the model. {error}")
