"""What is measured."""

import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from chatui.app.benchmark.rig import LAST_WORD, Rig, code
from chatui.app.benchmark.terminal import Terminal
from chatui.engines.core.errors import ChatuiError

_ROUNDS = 9
_DECODE = ("--max-tokens", "200", "--context", "2560")
_ENDED = "by the token limit"
_CLEAR_LINE = "\x15"


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    note: str = ""


def _start(rig: Rig) -> Iterator[Figure]:
    times = []
    for _ in range(5):
        with rig.start() as terminal:
            times.append(terminal.expect("rite a message"))
    yield Figure("First frame", 1000 * statistics.median(times), "ms", "median of 5 launches")
    with rig.app() as terminal:
        process = psutil.Process(terminal.process.pid)
        before = sum(process.cpu_times()[:2])
        terminal.wait(5)
        yield Figure("Idle", 100 * (sum(process.cpu_times()[:2]) - before) / 5, "% of a core", "over 5 s")


def _key_delay(terminal: Terminal, name: str) -> Figure:
    delays = []
    for number in range(100):
        terminal.send(key := chr(0x3400 + number))  # Nothing else on screen has these characters.
        delays.append(terminal.expect(key))
        terminal.wait(0.02 + number % 7 * 0.005)
    terminal.send(_CLEAR_LINE)
    return Figure(name, 1000 * statistics.quantiles(delays, n=20)[-1], "ms", "95th percentile of 100 keys")


def _keys(rig: Rig) -> Iterator[Figure]:
    rig.save_long_chat()
    with rig.app() as terminal:
        yield _key_delay(terminal, "Key, empty chat")
        terminal.send("\x0f")
        terminal.expect("earch all chats")
        terminal.send("\r")
        yield Figure("Open 1,000 messages", 1000 * terminal.expect(LAST_WORD), "ms", "500 hold code blocks")
        yield _key_delay(terminal, "Key, 1,000 messages")
    with rig.app("--context", "2560", open_until=LAST_WORD) as terminal:
        terminal.send("Go on.\r")
        terminal.expect("tok/s")
        yield _key_delay(terminal, "Key, while a reply streams")


def _search(rig: Rig) -> Iterator[Figure]:
    for _ in range(1000):
        rig.save([rig.prose(50 if number % 2 else 10) for number in range(100)])
    delays = []
    with rig.app() as terminal:
        terminal.send("\x0f")
        terminal.expect("earch all chats")
        for query in (" ".join(rig.words[first : first + 3]) for first in (0, 3, 40, 400)):
            for length in range(1, len(query) + 1):
                if query[length - 1] != " ":
                    terminal.send(_CLEAR_LINE)
                    terminal.wait(0.1)
                    # The search ignores the sign, which is drawn in the same frame as the results.
                    terminal.send(f"\x1b[200~{query[:length]} ¤\x1b[201~")
                    delays.append(terminal.expect("¤"))
    note = f"the slowest of {len(delays)} queries, from key to screen"
    yield Figure("Search 100,000 messages", 1000 * max(delays), "ms", note)


def _share_of_run(rig: Rig, name: str, prepare: Callable[[], None], opened: str, keys: str) -> Iterator[Figure]:
    pairs = []
    for _ in range(_ROUNDS):
        prepare()
        with rig.app(*_DECODE, open_until=opened) as terminal:
            terminal.send(keys)
            terminal.expect(_ENDED)
        made = rig.last_reply().generation
        assert made
        pairs.append((made.tokens_per_s, rig.run_speed(made.prompt_tokens + made.tokens - 200, *_DECODE)))
    shares = sorted(100 * ours / theirs for ours, theirs in pairs)
    ours, theirs = (statistics.median(speeds) for speeds in zip(*pairs, strict=True))
    note = f"median of {_ROUNDS} turns, {shares[0]:.0f} to {shares[-1]:.0f}%; {ours:.0f} and {theirs:.0f} tok/s"
    yield Figure(name, statistics.median(shares), "% of chatui run", note)


def _decode(rig: Rig) -> Iterator[Figure]:
    return _share_of_run(rig, "Decode, new chat", lambda: None, "", "Tell me a long story.\r")


def _decode_code(rig: Rig) -> Iterator[Figure]:
    def prepare() -> None:
        rig.save(["Write a long program.", f"```python\n{code(299)}{LAST_WORD} = 1\n"])

    return _share_of_run(rig, "Decode, 300-line code block", prepare, LAST_WORD, "/continue\r")


def _decode_long(rig: Rig) -> Iterator[Figure]:
    return _share_of_run(rig, "Decode, after 1,000 messages", rig.save_long_chat, LAST_WORD, "Go on.\r")


def _resume(rig: Rig) -> Iterator[Figure]:
    rig.save([*(rig.prose(90) for _ in range(19)), LAST_WORD])
    flags = ("--max-tokens", "1", "--temperature", "0")
    with rig.app(*flags, open_until=LAST_WORD) as terminal:
        terminal.send("Hello.\r")
        terminal.expect(_ENDED)
    with rig.store() as store:  # Its mark would be on screen already when the next reply is awaited.
        chat = store.load(store.chats()[0].id)
        chat.branch()[-1].generation = None
        store.save(chat, chat.branch()[-1:])
    shutil.copytree(rig.home / "data", rig.home / "before")
    times, replies = [], []
    for _ in ("resumed", "afresh"):
        with rig.app(*flags, open_until="Hello.") as terminal:
            terminal.send("Go on.\r")
            times.append(terminal.expect(_ENDED))
            terminal.send("/set max-tokens 31\r/continue\r")
            terminal.expect("32 tokens")
        replies.append(rig.last_reply())
        for folder in ("data", "cache/states"):
            shutil.rmtree(rig.home / folder, ignore_errors=True)
        shutil.copytree(rig.home / "before", rig.home / "data")
    if replies[0].content != replies[1].content:
        raise ChatuiError("The resumed chat gave another reply than the one that was read afresh.")
    assert replies[0].generation
    note = f"{times[0]:.2f} s against {times[1]:.2f} s for {replies[0].generation.prompt_tokens:,} tokens"
    note += ", sent 0.3 s after opening; same reply"
    yield Figure("Resume after a restart", times[1] / times[0], "× sooner", note)


PARTS: dict[str, Callable[[Rig], Iterator[Figure]]] = {
    "start": _start,
    "keys": _keys,
    "search": _search,
    "decode": _decode,
    "code": _decode_code,
    "long": _decode_long,
    "resume": _resume,
}


def measure_app(model: str, flags: Sequence[str], parts: Sequence[str], cache: Path) -> Iterator[Figure]:
    """`flags` are loading flags as on the command line. Of the user's own files, only packed models are used."""
    with tempfile.TemporaryDirectory(prefix="chatui-bench-") as home:
        rig = Rig(Path(home), model, flags)
        (rig.home / "cache").mkdir()
        for folder in cache.glob("*"):
            if folder.name != "states":
                (rig.home / "cache" / folder.name).symlink_to(folder.absolute())
        rig.run_speed(1, "--max-tokens", "2")  # The first load packs the weights.
        for part in parts:
            shutil.rmtree(rig.home / "data", ignore_errors=True)
            yield from PARTS[part](rig)
