"""A scripted engine that takes drafts, and a way to steer a reply."""

import zlib

import numpy as np

from chatui.engines.core.events import Token
from chatui.engines.core.messages import Control, Request
from chatui.engines.core.options import Sampling
from support.scripted import ScriptedEngine, chat, logits_for

PHRASE = "the quick brown fox jumps over a lazy dog. "


class EchoingEngine(ScriptedEngine):
    """Its logits depend on every token it holds. They favour, by `habit`, the token of one phrase earlier."""

    draft_tokens = 8

    def __init__(self, habit, **details):
        super().__init__(**details)
        self.habit = habit

    def logits_after(self, ids):
        logits = logits_for({})
        logits[97:103] = np.random.default_rng(zlib.crc32(repr(ids).encode())).normal(size=6)
        if self.habit:
            logits[ids[-len(PHRASE)]] = self.habit
        return logits


def steered(model, steer, sampling=None, messages=None, **request):
    """The events of a reply, with `steer(control, tokens so far)` called after each token."""
    control, events = Control(sampling or Sampling()), []
    for event in model.generate(Request(messages=messages or chat("hi"), **request), control):
        events.append(event)
        if isinstance(event, Token):
            steer(control, sum(isinstance(event, Token) for event in events))
    return events
