"""Replies that share steps, pages and memory on the C kernels are the replies that they would be alone."""

import gc
import random
import sys
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest

from chatui.engines.backends.native.cache_memory import MIN_FREE_BYTES, STATE
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.events import Reply, Token
from chatui.engines.core.messages import Control, Message, Request, Submission
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.core.progress import Progress
from chatui.engines.loader import load
from chatui.kernels.cache_spec import NO_PAGE, PAGE_TOKENS, pages_for
from support.families import save_case
from support.step_clock import StepClock

DENSE, SLIDING_WINDOW, EXPERTS, RECURRENT = "llama", "gemma3", "qwen3_moe", "qwen3_5"
LONGEST_PROMPT = 600


@pytest.fixture(scope="module")
def open_model(tmp_path_factory):
    folders = {}

    def open_model(case, drafts_for_itself=False, **options):
        if case not in folders:
            folders[case] = tmp_path_factory.mktemp(case)
            save_case(folders[case], case, max_position_embeddings=2048)
        if drafts_for_itself:
            options["draft"] = str(folders[case])
        return load(folders[case], LoadOptions(**{"device": "cpu", "quant": "none", "threads": 1, **options}))

    return open_model


def request_for(text, **details):
    return Request(messages=(Message("user", text),), raw=True, ignore_eos=True, top_logprobs=5, **details)


def random_text(rng, length):
    """Of few letters, so that prompt lookup finds something to draft."""
    return "".join(rng.choices("abc ", k=length))


def sequence_bytes(model, tokens):
    """About what one sequence of this length needs."""
    pages = pages_for(tokens)
    pools = model.engine.cache.pools.items()
    return sum(pool.block_bytes * {STATE: 1, 0: pages}.get(key, min(pages, 4)) for key, pool in pools)


@dataclass
class Client:
    """It asks for one reply, and may move a slider or stop the reply while it streams."""

    text: str
    sampling: Sampling
    changes_after: int | None = None
    stops_after: int | None = None
    """A number of events, so that a stop also falls into a prompt or a wait."""
    tokens: list = field(default_factory=list)
    events: list = field(default_factory=list)

    def submission(self, **details):
        self.control = Control(self.sampling)
        return Submission(request_for(self.text, **details), self.control)

    def receive(self, event):
        self.events.append(event)
        if isinstance(event, Token):
            self.tokens.append(event)
            if len(self.tokens) == self.changes_after:
                self.control.sampling = replace(self.sampling, temperature=0.1, top_k=3)
        if len(self.events) == self.stops_after:
            self.control.cancelled = True

    def alone(self, model):
        """Its tokens with their logprobs, from an empty cache and without drafts."""
        twin = Client(self.text, self.sampling, self.changes_after)
        submission = twin.submission(speculate=False)
        model.prefix_cache.clear()
        for event in model.generate(submission.request, submission.control):
            twin.receive(event)
        return twin.tokens


def random_client(rng, earlier):
    old = rng.choice(earlier).text if earlier else ""
    kept = rng.choice(["", old, old, old[: rng.randint(0, len(old))], old[: rng.choice([127, 128, 129, 256])]])
    text = (kept + random_text(rng, rng.choice([0, 1, 30, 140, 300])))[:LONGEST_PROMPT] or "a"
    sampling = Sampling(temperature=rng.choice([0, 0.8, 1.5]), seed=rng.randrange(100), max_tokens=rng.randint(1, 60))
    return Client(text, sampling, rng.choice([None, rng.randint(1, 20)]), rng.choice([None, None, rng.randint(1, 30)]))


def run_together(model, clients):
    submissions = [client.submission() for client in clients]
    for index, event in model.generate_many((one.request, one.control) for one in submissions):
        clients[index].receive(event)


def assert_references_are_counted(cache):
    for key, pool in cache.pools.items():
        tables = (tables.get(key, ()) for sequence in cache._sequences for tables in sequence.all_tables())
        counted = Counter(block for table in tables for block in table if block != NO_PAGE)
        assert counted == {block: count for block, count in enumerate(pool._references) if count}
    assert sum(pool.capacity * pool.block_bytes for pool in cache.pools.values()) <= cache.memory.budget


def record_what_happens(model, monkeypatch):
    seen, step, evict = Counter(), model.engine.step, model.prefix_cache.evict

    def checked_step(feeds):
        assert_references_are_counted(model.engine.cache)
        decoding = [feed.outputs == len(feed.ids) for feed in feeds]
        seen["drafts"] += any(feed.outputs > 1 for feed in feeds)
        seen["several decode"] += sum(decoding) > 1
        seen["a prompt beside a reply"] += len(set(decoding)) == 2
        return step(feeds)

    def counted_evict():
        seen["eviction"] += (evicted := evict())
        return evicted

    monkeypatch.setattr(model.engine, "step", checked_step)
    monkeypatch.setattr(model.prefix_cache, "evict", counted_evict)
    return seen


@pytest.mark.parametrize(
    ("case", "quant", "kv_cache", "seed"),
    [
        *((case, "none", "float", 1) for case in (DENSE, SLIDING_WINDOW, EXPERTS, RECURRENT)),
        *((case, "int8", "int8", 2) for case in (DENSE, SLIDING_WINDOW, EXPERTS, RECURRENT)),
        ("gemma4", "none", "float", 3),
        ("lfm2", "none", "float", 4),
        ("mistral", "none", "float", 5),
        ("gpt_oss", "int8", "float", 6),
        ("glm4_moe_lite", "int8", "int8", 7),
        ("nemotron_h-experts", "none", "float", 8),
        ("lfm3", "none", "float", 9),
    ],
)
def test_a_reply_is_the_same_to_the_last_bit_in_any_company(open_model, monkeypatch, case, quant, kv_cache, seed):
    rng, clients, waiting = random.Random(seed), [], {}

    def take():
        if len(clients) == 60 or rng.random() < 0.6:
            return None
        clients.append(random_client(rng, clients[-6:]))
        waiting[submission := clients[-1].submission()] = clients[-1]
        return submission

    needs_drafter = case in (RECURRENT, "nemotron_h-experts", "lfm3")  # These never repeat themselves.
    with open_model(case, needs_drafter, quant=quant, kv_cache=kv_cache, threads=2, parallel=5) as model:
        assert model.info.kv_cache == kv_cache
        model.engine.chunk_tokens = rng.choice([37, 64, 100])
        budget = model.engine.cache.memory.budget = sequence_bytes(model, 900)
        model.engine.prefix_budget = budget // 2
        StepClock(model, token_cost=0)
        seen = record_what_happens(model, monkeypatch)
        while len(clients) < 60:
            for submission, event in model.generate_from(take):
                waiting[submission].receive(event)
                seen["a wait for memory"] += event == Progress("Waiting for memory")
        model.prefix_cache.clear()
        assert model.engine.cache_bytes == 0

    with open_model(case, quant=quant, kv_cache=kv_cache) as model:
        for client in clients:
            reply, expected = client.events[-1], client.alone(model)
            assert isinstance(reply, Reply)
            assert client.tokens == (expected[: len(client.tokens)] if client.control.cancelled else expected)
            seen["a stop"] += reply.finish_reason == "cancelled"
            seen["a shared prefix"] += reply.cached_tokens > 0
    assert len(seen) == 7 and all(seen.values()), seen


def test_replies_across_the_longrope_switch_keep_their_own_frequencies(open_model):
    rng = random.Random(0)
    start = random_text(rng, 60)
    clients = [Client(start[:length], Sampling(seed=length, max_tokens=20)) for length in (5, 20, 31, 32, 33, 60)]
    with open_model("phi3-longrope") as model:
        run_together(model, clients)
        assert all(client.tokens == client.alone(model) for client in clients)


@pytest.mark.parametrize("case", [DENSE, SLIDING_WINDOW, EXPERTS, RECURRENT])
def test_a_common_start_is_computed_and_stored_once(open_model, monkeypatch, case):
    start = random_text(random.Random(0), 8 * PAGE_TOKENS)
    clients = [Client(start + 20 * letter, Sampling(seed=1, max_tokens=2)) for letter in "WXYZ"]
    with open_model(case) as model:
        fed, step = [], model.engine.step
        monkeypatch.setattr(model.engine, "step", lambda feeds: fed.extend(feeds) or step(feeds))
        run_together(model, clients)
        assert sum(len(feed.ids) for feed in fed) == len(start) + 4 * (20 + 1)
        assert model.engine.cache.pools[0].used == 8 + 4


@pytest.mark.parametrize("case", [DENSE, SLIDING_WINDOW, RECURRENT])
def test_going_back_to_another_chat_reads_only_what_is_new(open_model, case):
    rng = random.Random(0)
    chats = [letter + random_text(rng, 400) for letter in "XYZ"]
    with open_model(case) as model:
        for text in chats:
            run_together(model, [Client(text, Sampling(seed=1, max_tokens=3))])
        for text in chats:
            run_together(model, [client := Client(text + " And then?", Sampling(seed=1, max_tokens=3))])
            assert client.events[-1].cached_tokens == len(text) - model.engine.prompt_tail


def test_the_cache_costs_nothing_until_it_is_used_and_a_window_keeps_what_it_sees(open_model):
    with open_model(SLIDING_WINDOW) as model:
        pools = model.engine.cache.pools
        assert model.info.context == 2048
        assert [pool.capacity for pool in pools.values()] == [0, 0]
        run_together(model, [Client(random_text(random.Random(0), 1850), Sampling(seed=1, max_tokens=20))])
        assert (pools[0].used, pools[9].used) == (15, 2)


def test_a_reply_that_can_never_fit_fails_alone_and_keeps_its_text(open_model):
    sampling = Sampling(seed=1, max_tokens=100)
    clients = [Client(text, sampling) for text in ("a" * 300, "b" * 250, "c" * 100)]
    with open_model(DENSE) as model:
        model.engine.cache.memory.budget = sequence_bytes(model, 256)
        run_together(model, clients)
        too_long, outgrown, fitting = (client.events[-1] for client in clients)
        assert isinstance(too_long, ChatuiError) and "no memory left for the KV cache" in str(too_long)
        assert "at 257 tokens" in str(outgrown) and "--kv-cache int8" in str(outgrown)
        assert len(outgrown.reply.token_ids) == 7
        assert fitting.finish_reason == "length" and clients[2].tokens == clients[2].alone(model)


def test_the_cache_does_not_grow_into_memory_that_other_programs_took(open_model, monkeypatch):
    free = [10 * MIN_FREE_BYTES]
    monkeypatch.setattr("chatui.engines.backends.native.builder.available_memory", lambda: free[0])
    with open_model(DENSE) as model:
        run_together(model, [Client("a" * 200, Sampling(max_tokens=2))])
        free[0] = MIN_FREE_BYTES
        run_together(model, [small := Client("b" * 200, Sampling(max_tokens=2))])
        run_together(model, [large := Client("c" * 400, Sampling(max_tokens=2))])
        assert isinstance(small.events[-1], Reply) and "Close other programs" in str(large.events[-1])
        free[0] = 10 * MIN_FREE_BYTES
        assert len(large.alone(model)) == 2


@pytest.mark.parametrize("case", [SLIDING_WINDOW, RECURRENT])
def test_a_thousand_requests_leave_no_growth(open_model, case):
    rng = random.Random(0)

    def held_after(requests):
        texts = (f"{number:04} {random_text(rng, 40)}" for number in range(requests))
        events = model.generate_many((request_for(text), Control(Sampling(max_tokens=3))) for text in texts)
        assert sum(isinstance(event, Reply) for _, event in events) == requests
        gc.collect()
        return sys.getallocatedblocks(), [pool.capacity for pool in model.engine.cache.pools.values()]

    with open_model(case) as model:
        (objects, pools), (later_objects, later_pools) = held_after(200), held_after(1000)
        assert later_pools == pools
        assert later_objects - objects < 500
        model.prefix_cache.clear()
        assert model.engine.cache_bytes == 0
