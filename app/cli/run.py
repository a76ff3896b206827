"""`chatui run`: one reply, streamed to stdout, or a batch of them."""

from __future__ import annotations

import json
import re
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from chatui.app.cli import completion
from chatui.app.cli.options import flag, generating_options, given, loading_options
from chatui.app.cli.reply_output import ReplyOutput, reply_as_json
from chatui.app.cli.reporter import Reporter
from chatui.app.cli.signals import cancel_on_signals
from chatui.app.cli.startup import without_gc
from chatui.app.config import LayeredSettings, layer, read_config
from chatui.app.logs import stderr_to_log
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import BrokenReply, Event, Reclassified, Reply, Text, Token
from chatui.engines.core.files import decode_text
from chatui.engines.core.messages import Control, Message
from chatui.engines.core.model import Ability, Model
from chatui.engines.core.option_spec import OptionSpec
from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Monitor
from chatui.engines.core.validation import PromptText

if TYPE_CHECKING:  # The store is imported only after the reply, for a quicker first token.
    from chatui.app.store.chat import Chat
    from chatui.app.store.records import Ending

MAX_PIPED_BYTES = 16_000_000


@click.command("run")
@click.argument("model", required=False, shell_complete=completion.models)
@flag(OptionSpec("prompt", None, PromptText(), "The message. Piped input is added after it."), "-p")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of streaming.")
@click.option("--save", is_flag=True, help="Keep the exchange as a chat.")
@click.option(
    "--batch",
    type=click.Path(allow_dash=True, readable=False),
    metavar="FILE",
    help="Answer each line, a prompt or a JSON object, with a line of JSON. - is stdin.",
)
@loading_options
@generating_options
def run_command(
    model: str | None, prompt: str | None, as_json: bool, save: bool, batch: str | None, **flags: Any
) -> None:
    """Print one reply. MODEL is a Hub id or a path; without it, the last one used."""
    if batch is not None and (prompt is not None or save):
        raise click.UsageError("--batch goes with neither -p nor --save. For a shared instruction, use --system.")
    settings = layer(read_config(), given(flags))
    name = model or settings.values.get("model") or _last_model()
    message = _read_message(prompt) if batch is None else ""
    with stderr_to_log() as stderr:
        reporter = Reporter(stderr)
        _hint_at_escapes(flags["stop"], reporter)
        try:
            if batch is None:
                _answer(name, message, settings, reporter, as_json=as_json, save=save)
            else:
                _answer_batch(name, batch, settings, reporter)
        finally:
            reporter.wipe()


def _answer(
    name: str, message: str, settings: LayeredSettings, reporter: Reporter, *, as_json: bool, save: bool
) -> None:
    system = (Message("system", settings.system),) if settings.system else ()
    request = settings.request((*system, Message("user", message)))
    model, load_s = _timed_load(name, settings, reporter)
    with model:
        control, info = Control(settings.sampling(model.defaults)), model.info
        cancel = partial(setattr, control, "cancelled", True)
        output = ReplyOutput(reporter, cancel, may_reclassify=model.may_reclassify(request))
        with cancel_on_signals(cancel) as signals:
            events, broken = _stream(model.generate(request, control), output, with_text=not as_json)
    reply = next(event for event in events if isinstance(event, Reply))
    if as_json:
        tokens = [event for event in events if isinstance(event, Token)] if request.top_logprobs else []
        output.print(json.dumps(reply_as_json(reply, tokens, info, load_s)) + "\n")
    if reply.context_full and Ability.LOCAL in model.abilities:
        reporter.notice(f"The reply filled the context of {info.context:,} tokens. Raise it with --context.")
    ending: Ending = "context" if reply.context_full else reply.finish_reason
    if broken:
        ending = "error"
    reporter.write(f"{_summary(reply, model, load_s, ending)}\n")
    chat = _as_chat(settings.system, message, reply, model.name, control.sampling, ending) if save else None
    _remember(model.name, chat, reporter)
    if broken:
        raise broken
    output.raise_failure()
    if reply.finish_reason == "cancelled":
        raise click.exceptions.Exit(128 + (signals[0] if signals else signal.SIGINT))


def _answer_batch(name: str, path: str, settings: LayeredSettings, reporter: Reporter) -> None:
    from chatui.app.cli.batch import Batch
    from chatui.app.cli.batch_file import BatchFile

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


def _stream(events: Iterable[Event], output: ReplyOutput, *, with_text: bool) -> tuple[list[Event], BrokenReply | None]:
    """Show the events as they come, and return them with the error that cut them short, if any."""
    seen = []
    try:
        for event in events:
            seen.append(event)
            if with_text or not isinstance(event, Text | Reclassified):
                output.show(event)
    except BrokenReply as error:
        return [*seen, error.reply], error
    finally:
        output.end_line()
    return seen, None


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
        name = store.preferences.last_model
    if not name:
        raise click.UsageError("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct: none has been used yet.")
    return name


def _as_chat(system: str, prompt: str, reply: Reply, model: str, sampling: Sampling, ending: Ending) -> Chat:
    from msgspec import UNSET

    from chatui.app.store.chat import Chat
    from chatui.app.store.records import ChatMessage, Generation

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
    chat = Chat(system=system)
    question = chat.add(ChatMessage(role="user", content=prompt))
    answer = chat.add(ChatMessage(parent=question.id, role="assistant", generation=generation))
    answer.content, answer.reasoning = reply.text, reply.reasoning
    return chat


def _remember(model: str, chat: Chat | None, reporter: Reporter) -> None:
    from chatui.app.store import Store

    try:
        with Store.open(reporter.notice) as store:
            if chat:
                store.save(chat)
                reporter.write(f"Saved as chat {chat.id}.\n")
            store.preferences.last_model = model
            if store.backlog:
                reporter.notice(f"Could not remember the model. {store.backlog.fault}")
    except ChatuiError as error:
        if chat:
            raise ChatuiError(f"The chat is not saved. {error}") from error
        reporter.notice(f"Could not remember the model. {error}")
