"""`chatui run`: one reply, streamed to stdout."""

import gc
import io
import json
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click

from chatui.app.cli import completion
from chatui.app.cli.options import generating_options, given, loading_options, validate
from chatui.app.cli.reporter import Reporter
from chatui.app.config import Settings, layer, read_config
from chatui.app.logs import stderr_to_log
from chatui.app.safe_text import visible
from chatui.engines.contract import EngineInfo
from chatui.engines.conversation import BrokenReply, Control, Event, Message, Reply, Text, Token
from chatui.engines.errors import Cancelled, ChatuiError
from chatui.engines.files import decode_text
from chatui.engines.monitor import Monitor, Notice, Progress
from chatui.engines.options import Sampling

MAX_PIPED_BYTES = 16_000_000


@click.command("run")
@click.argument("model", required=False, shell_complete=completion.models)
@click.option("-p", "--prompt", metavar="TEXT", callback=validate, help="The message. Piped input is added after it.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of streaming.")
@click.option("--save", is_flag=True, help="Keep the exchange as a chat.")
@loading_options
@generating_options
def run_command(model: str | None, prompt: str | None, as_json: bool, save: bool, **flags: object) -> None:
    """Print one reply. MODEL is a Hub id or a path; without it, the last one used."""
    settings = layer(read_config(), given(flags))
    name = model or settings.values.get("model") or _last_model()
    message = _read_message(prompt)
    with stderr_to_log() as stderr:
        reporter = Reporter(stderr)
        try:
            reply = _answer(name, message, settings, reporter, as_json=as_json, save=save)
        finally:
            reporter.wipe()
    if reply.finish_reason == "cancelled":
        raise Cancelled


def _answer(name: str, message: str, settings: Settings, reporter: Reporter, *, as_json: bool, save: bool) -> Reply:
    began = time.perf_counter()
    # Imports make many objects and no garbage: collecting among them only delays the first token.
    gc.disable()
    from chatui.engines.loading import load

    gc.freeze()
    gc.enable()
    system = (Message("system", settings.system),) if settings.system else ()
    request = settings.request((*system, Message("user", message)))
    with load(name, settings.load_options(), Monitor(reporter)) as model:
        load_s = time.perf_counter() - began
        control, info = Control(settings.sampling(model.defaults)), model.info
        events: list[Event] = []
        broken = None
        try:
            with _cancel_on_interrupt(control):
                events.extend(_show(model.generate(request, control), reporter, with_text=not as_json))
        except BrokenReply as error:
            events.append((broken := error).reply)
    reply = next(event for event in events if isinstance(event, Reply))
    if as_json:
        tokens = [event for event in events if isinstance(event, Token)] if request.top_logprobs else []
        click.echo(json.dumps(_as_json(reply, tokens, info, load_s)))
    if reply.context_full and info.engine != "remote":
        reporter(Notice(f"The reply filled the context of {info.context:,} tokens. Raise it with --context."))
    reporter.write(f"{_figures(reply, info, load_s)}\n")
    _remember(model.name, (settings.system, message, reply, control.sampling) if save else None, reporter)
    if broken:
        raise broken
    return reply


def _read_message(prompt: str | None) -> str:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise ChatuiError(f"The piped input is larger than {MAX_PIPED_BYTES // 10**6} MB. Send a part of it.")
    piped = decode_text(data, "The piped input").rstrip("\n")
    if not (prompt or piped):
        raise click.UsageError("Give a message with -p TEXT, or pipe one in.")
    return "\n\n".join(part for part in (prompt, piped) if part)


@contextmanager
def _cancel_on_interrupt(control: Control) -> Iterator[None]:
    """The first Ctrl+C ends the reply and keeps its text. A second one ends the program."""

    def cancel(*_: object) -> None:
        control.cancelled = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _show(events: Iterable[Event], reporter: Reporter, *, with_text: bool) -> Iterator[Event]:
    """Print the events while passing them on: the answer to stdout, all else to stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    on_terminal = sys.stdout.isatty()

    def write(piece: Text) -> None:
        if piece.is_reasoning:
            reporter.write(piece.text)
        else:
            reporter.wipe()
            sys.stdout.write(visible(piece.text) if on_terminal else piece.text)
            sys.stdout.flush()

    last = None
    try:
        for event in events:
            if isinstance(event, Progress | Notice):
                reporter(event)
            elif isinstance(event, Text) and with_text:
                if last and last.is_reasoning and not event.is_reasoning:
                    reporter.write("\n\n")
                write(last := event)
            yield event
    finally:
        if last and not last.text.endswith("\n"):
            write(Text("\n", last.is_reasoning))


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


def _figures(reply: Reply, info: EngineInfo, load_s: float) -> str:
    from chatui.app import wording

    count = reply.counts.tokens
    # The first token comes from the prompt's logits, and an end token takes a step without being counted.
    steps = count if reply.finish_reason == "stop" else count - 1
    speed = f" at {wording.speed(steps / reply.decode_s)}" if steps > 0 else ""
    ending = wording.ENDINGS["context" if reply.context_full else reply.finish_reason]
    how = "" if info.engine == "remote" else f" {info.kernels}, quant {info.quant}"
    return (
        f"{wording.count(count, 'token')}{speed}{f' ({ending})' if ending else ''}; "
        f"prompt {reply.counts.prompt_tokens:,} in {reply.prefill_s:.2f} s; load {load_s:.2f} s; "
        f"{info.engine} {info.device}{how}; seed {reply.seed}"
    )


def _last_model() -> str:
    from chatui.app.store import Store

    with Store.open() as store:
        for text in store.notices:
            Reporter(sys.stderr)(Notice(text))
        name = store.memory.last_model
    if not name:
        raise click.UsageError("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct: none has been used yet.")
    return name


def _remember(model: str, exchange: tuple[str, str, Reply, Sampling] | None, reporter: Reporter) -> None:
    from chatui.app.store import Store

    try:
        with Store.open(must_last=True) as store:
            for text in store.notices:
                reporter(Notice(text))
            if exchange:
                system, prompt, reply, sampling = exchange
                chat_id = store.save_exchange(system=system, prompt=prompt, reply=reply, model=model, sampling=sampling)
                reporter.write(f"Saved as chat {chat_id}.\n")
            store.memory.last_model = model
    except ChatuiError as error:
        if exchange:
            raise
        reporter(Notice(f"Could not remember the model. {error}"))
