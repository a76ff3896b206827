"""`chatui run`: one reply, streamed to stdout."""

from __future__ import annotations

import json
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from chatui.app.cli import completion
from chatui.app.cli.options import flag, generating_options, given, loading_options
from chatui.app.cli.reply_output import ReplyOutput
from chatui.app.cli.reporter import Reporter
from chatui.app.cli.startup import without_gc
from chatui.app.config import LayeredSettings, layer, read_config
from chatui.app.logs import stderr_to_log
from chatui.engines.core.contract import EngineInfo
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
@loading_options
@generating_options
def run_command(model: str | None, prompt: str | None, as_json: bool, save: bool, **flags: Any) -> None:
    """Print one reply. MODEL is a Hub id or a path; without it, the last one used."""
    settings = layer(read_config(), given(flags))
    name = model or settings.values.get("model") or _last_model()
    message = _read_message(prompt)
    with stderr_to_log() as stderr:
        reporter = Reporter(stderr)
        _hint_at_escapes(flags["stop"], reporter)
        try:
            _answer(name, message, settings, reporter, as_json=as_json, save=save)
        finally:
            reporter.wipe()


def _answer(
    name: str, message: str, settings: LayeredSettings, reporter: Reporter, *, as_json: bool, save: bool
) -> None:
    began = time.perf_counter()
    with without_gc():
        from chatui.engines.loader import load

    system = (Message("system", settings.system),) if settings.system else ()
    request = settings.request((*system, Message("user", message)))
    with load(name, settings.load_options(), Monitor(reporter)) as model:
        load_s = time.perf_counter() - began
        control, info = Control(settings.sampling(model.defaults)), model.info
        output = ReplyOutput(
            reporter, lambda: setattr(control, "cancelled", True), may_reclassify=model.may_reclassify(request)
        )
        with _cancel_on_signals(control) as signals:
            events, broken = _stream(model.generate(request, control), output, with_text=not as_json)
    reply = next(event for event in events if isinstance(event, Reply))
    if as_json:
        tokens = [event for event in events if isinstance(event, Token)] if request.top_logprobs else []
        output.print(json.dumps(_as_json(reply, tokens, info, load_s)) + "\n")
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
    if isinstance(output.failure, BrokenPipeError):  # The reader closed the pipe, as `head` does.
        raise click.exceptions.Exit(1)
    if output.failure:
        raise ChatuiError(f"Cannot write the reply: {output.failure.strerror}. Send it to another place.")
    if reply.finish_reason == "cancelled":
        raise click.exceptions.Exit(128 + (signals[0] if signals else signal.SIGINT))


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


@contextmanager
def _cancel_on_signals(control: Control) -> Iterator[list[int]]:
    """The first signal ends the reply and keeps its text. A second one ends the program. Yields those that came."""
    received: list[int] = []
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: handler for number in endings if (handler := signal.getsignal(number)) != signal.SIG_IGN}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def cancel(number: int, _frame: object) -> None:
        control.cancelled = True
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, cancel)
    try:
        yield received
    finally:
        restore()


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


def _as_json(reply: Reply, tokens: list[Token], info: EngineInfo, load_s: float) -> dict[str, object]:
    return {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "finish_reason": reply.finish_reason,
        "seed": reply.seed,
        "prompt_token_ids": reply.prompt_token_ids,
        "token_ids": reply.token_ids,
        "top_logprobs": [token.top_logprobs for token in tokens],
        "engine": info.engine,
        "device": info.device,
        "kernels": info.kernels,
        "quant": info.quant,
        "weight_bytes": info.weight_bytes,
        "timings": {"load_s": load_s, "prefill_s": reply.prefill_s, "decode_s": reply.decode_s},
    }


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
