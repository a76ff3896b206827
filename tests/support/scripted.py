"""A stand-in engine that says what a test tells it to, behind the real Model, prompts, sampler and loop."""

import sys
import threading
from dataclasses import replace

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from chatui.engines.core.contract import CachedSequence, EngineInfo
from chatui.engines.core.events import Text
from chatui.engines.core.messages import Control, Message, Request
from chatui.engines.core.options import Sampling
from chatui.engines.model import LocalModel
from chatui.engines.text.template import ChatTemplate, named_template
from chatui.engines.text.tokenizer import FastTokenizer

# Ids below 256 are bytes.
START, TURN_START, END = 256, 257, 258
VOCAB_SIZE = 259
GATE_TIMEOUT_S = 60


def byte_backend():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    return backend


def logits_for(scores, vocab_size=VOCAB_SIZE):
    """Logits from {token id or ASCII character: score}; every other token is out of reach."""
    logits = np.full(vocab_size, -1e4, np.float32)
    for token, score in scores.items():
        logits[ord(token) if isinstance(token, str) else token] = score
    return logits


class ScriptedEngine:
    """Plays one script per reply, then the end token; the last script repeats.

    A script is a text (one token per byte), or a list of texts, token ids, logits arrays and exceptions to raise.
    With `gated`, every `feed` (a prefill chunk or a token) waits for `allow`.
    """

    draft_tokens = 0

    def __init__(self, *scripts, context=4096, gated=False, chunk_tokens=4096, vocab_size=VOCAB_SIZE):
        self.info = EngineInfo(
            engine="scripted",
            device="cpu",
            kernels="none",
            quant="none",
            bf16=False,
            weight_bytes=1_000_000,
            context=context,
            vocab_size=vocab_size,
            threads=1,
        )
        self.chunk_tokens = chunk_tokens
        self.scripts = list(scripts) or [""]
        self.ids = []
        self.feeds = []
        self.closed = False
        self._steps = None
        self._gated = gated
        self._permits = threading.Semaphore(0)

    def allow(self, feeds=1):
        self._permits.release(feeds)

    def allow_one_more(self):
        """Unlike `allow`, repeating it stores up no permits."""
        self._permits.acquire(blocking=False)
        self._permits.release()

    def allow_all(self):
        self._gated = False
        self._permits.release()

    def feed(self, ids, wanted):
        self._wait()
        return self._append(ids, {"none": 0, "last": 1, "all": len(ids)}[wanted])

    def _wait(self):
        if self._gated and not self._permits.acquire(timeout=GATE_TIMEOUT_S):
            raise TimeoutError("The test never let the scripted engine go on.")

    def _append(self, ids, count):
        self.ids.extend(ids)
        self.feeds.append(list(ids))
        assert len(self.ids) <= self.info.context
        rows = [self.logits_after(self.ids[: len(self.ids) - back]) for back in reversed(range(count))]
        return np.array(rows, np.float32).reshape(count, self.info.vocab_size)

    def logits_after(self, ids):
        if self._steps is None:
            self._steps = _steps(self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0])
        step = next(self._steps, END)
        if isinstance(step, BaseException):
            raise step
        return logits_for({step: 0}, self.info.vocab_size) if isinstance(step, int) else step

    def rewind(self, length):
        del self.ids[length:]
        self._steps = None  # Without drafts, the loop rewinds only when a reply begins.
        return len(self.ids)

    def close(self):
        self.closed = True


def _steps(script):
    for part in [script] if isinstance(script, str) else script:
        yield from part.encode() if isinstance(part, str) else [part]


class BatchingEngine(ScriptedEngine):
    """Runs `parallel` sequences in a step. Replies take the scripts in the order in which their prompts end.

    With `gated`, every step waits for `allow`. It holds at most `room` tokens, and counts a byte for each.
    """

    long_rope_after = sys.maxsize
    prompt_tail = 0
    prefix_budget = 1_000_000

    def __init__(self, *scripts, parallel=8, room=sys.maxsize, **details):
        super().__init__(*scripts, **details)
        self.info = replace(self.info, parallel=parallel)
        self.room = room
        self.steps = []  # For each step, the ids of each feed.
        self.sequences = {}  # With each one's script.
        self._reserved = {}

    def new_sequence(self, long_rope=False):
        return self.fork(CachedSequence(), 0)

    def reusable(self, sequence, length):
        return length

    def fork(self, sequence, length):
        forked = CachedSequence(sequence.ids[:length])
        self.sequences[forked] = None
        return forked

    def truncate(self, sequence, length):
        del sequence.ids[length:]

    def free(self, sequence):
        del self.sequences[sequence]
        self._reserved.pop(sequence, None)

    def drop_snapshot(self, sequence):
        return False

    def held_bytes(self, sequences):
        return sum(len(sequence.ids) for sequence in sequences)

    def reserve(self, sequence, tokens, drafts=0):
        if self.held_bytes(self.sequences) + sum(self._reserved.values()) + tokens > self.room:
            return False
        self._reserved[sequence] = tokens
        return True

    def step(self, feeds):
        assert len(feeds) <= self.info.parallel and sum(len(feed.ids) for feed in feeds) <= self.chunk_tokens
        self._wait()
        self.steps.append([list(feed.ids) for feed in feeds])
        results = []
        for sequence, ids, outputs in feeds:
            assert self._reserved.pop(sequence) == len(ids)
            self.ids, self._steps = sequence.ids, self.sequences[sequence]
            results.append(self._append(ids, outputs))
            self.sequences[sequence] = self._steps
        return results


class ResumableEngine(BatchingEngine):
    state_key = "one"

    def save_state(self, sequence):
        yield "kv", np.array(sequence.ids, np.int32)

    def load_state(self, state, ids):
        assert state["kv"].tolist() == ids
        if self.held_bytes(self.sequences) + len(ids) > self.room:
            return None
        return self.fork(CachedSequence(ids), len(ids))


def scripted_model(
    *scripts,
    name="scripted",
    template=None,
    defaults=None,
    engine=None,
    backend=None,
    end_ids=(END,),
    states_folder=None,
    **details,
):
    """A Model over a ScriptedEngine(*scripts, **details), or a BatchingEngine if `parallel` is among the details.

    `template` is Jinja source; the default is ChatML.
    """
    kind = BatchingEngine if "parallel" in details else ScriptedEngine
    return LocalModel(
        name=name,
        engine=engine or kind(*scripts, **details),
        engine_reason="A test asked for it.",
        tokenizer=FastTokenizer(backend or byte_backend(), {"bos_token": "<s>", "eos_token": "<|im_end|>"}),
        template=ChatTemplate(template, "of the test") if template else named_template("chatml"),
        end_ids=frozenset(end_ids),
        defaults=defaults or Sampling(),
        states_folder=states_folder,
    )


def chat(*texts, system=None):
    """Messages that alternate between the user and the assistant."""
    turns = [Message("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    return (Message("system", system), *turns) if system else tuple(turns)


def generate(model, messages="hi", sampling=None, **request):
    """All the events of one reply; the last is the Reply."""
    messages = chat(messages) if isinstance(messages, str) else messages
    return list(model.generate(Request(messages=messages, **request), Control(sampling or model.defaults)))


def pieces(events, *, reasoning=False):
    return [event.text for event in events if isinstance(event, Text) and event.is_reasoning == reasoning]
