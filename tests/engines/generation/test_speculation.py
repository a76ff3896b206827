"""Which drafts are sent, on a clock that the steps advance."""

import pytest

from chatui.engines.core.events import SamplingChanged, Token
from chatui.engines.core.options import Sampling
from chatui.engines.generation.drafters.protocol import Draft
from chatui.engines.generation.speculation import DraftSource
from chatui.engines.generation.step_costs import FORGET_AFTER_STEPS, StepCosts
from support.echoing import PHRASE, EchoingEngine, steered
from support.scripted import chat, generate, scripted_model
from support.step_clock import StepClock

TOKENS = 600


@pytest.mark.parametrize("habit", [0, 3, 5, 30])
@pytest.mark.parametrize("temperature", [0, 1])
def test_speculation_never_changes_a_reply(habit, temperature):
    def nudge(control, count):
        if count == 50:
            control.sampling = Sampling(temperature=0.8, repetition_penalty=1.1, seed=7, max_tokens=150)

    def tokens(speculate):
        model = scripted_model(engine=EchoingEngine(habit))
        clock, sampling = StepClock(model), Sampling(temperature=temperature, seed=7)
        events = steered(model, nudge, sampling, chat(PHRASE * 2), raw=True, top_logprobs=2, speculate=speculate)
        assert (max(clock.steps[1:]) > 1) == speculate
        return [event for event in events if isinstance(event, Token | SamplingChanged)]

    assert tokens(True) == tokens(False)


def test_a_long_match_is_drafted_in_full_once_plain_steps_are_timed():
    model = scripted_model(engine=EchoingEngine(30))
    clock = StepClock(model)
    assert generate(model, PHRASE * 2, Sampling(max_tokens=3 * len(PHRASE)), raw=True)[-1].text == PHRASE * 3
    assert clock.steps[1:11] == [1, 1, 2, 2, 4, 4, 8, 8, 9, 9]


def test_drafts_back_off_while_they_are_wrong():
    model = scripted_model(engine=EchoingEngine(0))
    clock = StepClock(model, token_cost=0.25)
    generate(model, sampling=Sampling(temperature=5, seed=0, max_tokens=TOKENS))
    assert clock.now - (1 + 0.25 * (clock.steps[0] - 1)) < TOKENS * 1.01


class Oracle:
    """It knows the reply, and errs on purpose at the positions that `is_right` names."""

    is_free = False

    def __init__(self, reply, clock, cost, is_right, is_honest):
        self.reply, self.clock, self.cost, self.is_right, self.is_honest = reply, clock, cost, is_right, is_honest

    def drafts(self, ids, choose):
        for position in range(len(ids), len(self.reply)):
            self.clock.now += self.cost
            right = self.is_right(position)
            yield Draft(self.reply[position] + (not right), 0.9 if right or not self.is_honest else 0.1)

    def close(self):
        pass


def speedup(token_cost, draft_cost, is_right, is_honest=False):
    """Over plain decoding, with the steps that were taken."""
    model, sampling = scripted_model(engine=EchoingEngine(0)), Sampling(temperature=5, seed=0, max_tokens=TOKENS)
    plain = generate(model, sampling=sampling, speculate=False)[-1]
    clock = StepClock(model, token_cost)
    oracle = Oracle((*plain.prompt_token_ids, *plain.token_ids), clock, draft_cost, is_right, is_honest)
    model._draft_sources = [DraftSource(lambda sequence: oracle)]
    assert generate(model, sampling=sampling)[-1].token_ids == plain.token_ids
    return TOKENS / clock.now, clock.steps[1:]


@pytest.mark.parametrize("token_cost", [0.02, 0.3, 1])
@pytest.mark.parametrize("draft_cost", [0.05, 0.5, 1.5])
@pytest.mark.parametrize("wrong_every", [1, 2, 4, 1000])
def test_no_drafter_loses_more_than_a_little(token_cost, draft_cost, wrong_every):
    assert speedup(token_cost, draft_cost, lambda position: position % wrong_every > 0)[0] > 0.97


def test_drafts_are_longer_where_steps_are_cheaper():
    (fast, cheap), (slow, dear) = (speedup(cost, 0.02, lambda position: position % 5 > 0) for cost in (0.02, 0.4))
    assert fast > 3 and slow > 1.15
    assert sum(cheap) / len(cheap) > 1.5 * sum(dear) / len(dear)


def test_a_draft_that_the_drafter_doubts_is_not_sent():
    gain, steps = speedup(0.2, 0.02, lambda position: position % 4 > 0, is_honest=True)
    assert gain > 2.1
    assert max(steps[20:]) == 4


def test_a_drafter_that_becomes_useful_is_taken_up_again():
    _, steps = speedup(0.2, 0.1, lambda position: position > 200)
    assert sum(steps[50:150]) < 110
    assert max(steps[-10:]) > 4


def test_one_slow_step_does_not_rule_out_its_length_and_two_do_only_for_a_while():
    costs = StepCosts()
    for drafts, seconds in ((0, 1), (0, 1), (1, 3)):
        costs.record(1, drafts, seconds)
    assert costs.relative(1) == [1, 1.05]
    costs.record(1, 1, 3)
    assert costs.relative(2) == [1, 3, 5]
    for _ in range(FORGET_AFTER_STEPS + 1):
        costs.record(1, 0, 1)
    assert costs.relative(1) == [1, 1.05]
