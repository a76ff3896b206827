"""The template decides what happens to earlier reasoning, and a turn reads only what is new."""

from datetime import datetime

import pytest

from chatui.engines.core.events import Started, Text
from chatui.engines.core.messages import Control, Message, Request
from chatui.engines.generation.saved_states import states_folder
from support.app_driver import chat_app, prompt_of
from support.scripted import END, ResumableEngine, byte_backend, chat, generate, scripted_model

THINK, END_THINK, TOOL_CALL = 259, 260, 261


def template(reply="m.content", start=""):
    """In the style of SmolLM3's: a date, and an empty block in front of each reply while thinking is off."""
    return (
        "{{ strftime_now('%Y-%m-%d') }}{% set off = '<think>\\n\\n</think>\\n' if enable_thinking is false else '' %}"
        "{% for m in messages %}[{{ m.role }}]"
        f"{{{{ off + {reply} if m.role == 'assistant' else m.content }}}}<|im_end|>"
        f"{{% endfor %}}[assistant]{{{{ off or {start!r} }}}}"
    )


def reasoner(*scripts, source=None, **details):
    backend = byte_backend()
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "<｜User｜>", "<code>"])
    engine = ResumableEngine(*scripts, vocab_size=264)
    return scripted_model(template=source or template(), backend=backend, engine=engine, **details)


def history(model, reply, **request):
    text = model.prompt(Request(messages=(Message("user", "q"), reply, Message("user", "q")), **request)).text
    return text.split("[assistant]")[1].partition("<|im_end|>")[0]


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ("m.content", "<think>\nA\n</think>\n\nB"),
        ("m.content.split('</think>')[-1].lstrip()", "B"),
        ("'(' ~ m.reasoning_content ~ ')' ~ m.content", "(A)B"),
        ("(m.get('thinking') if loop.last else '') ~ m.content", "B"),
    ],
)
def test_the_template_keeps_or_drops_it(reply, kept):
    assert history(reasoner(source=template(reply)), Message("assistant", "B", "A")) == kept


def test_it_is_left_out_where_the_template_writes_an_empty_block_or_is_built_in():
    reply = Message("assistant", "B", "A")
    assert history(reasoner(), reply, thinking=False) == "<think>\n\n</think>\nB"
    assert "A" not in reasoner().prompt(Request(messages=(*chat("q"), reply, *chat("q")), template="chatml")).text


def test_a_system_prompt_with_two_examples_is_not_taken_for_the_template_s_own_block():
    messages = (*chat("q", system="<think>one</think> <think>two</think>"), Message("assistant", "B", "A"), *chat("q"))
    assert "<think>\nA\n</think>\n\nB" in reasoner().prompt(Request(messages=messages)).text


def test_a_model_that_knows_no_reasoning_gets_none_of_another_s():
    plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    assert history(scripted_model(template=plain), Message("assistant", "B", "A")) == "B"


@pytest.mark.parametrize(
    ("start", "script"),
    [
        ("", [THINK, "\nA\n", END_THINK, "\n\nB"]),
        ("", ["\n", THINK, " A <|im_start|> ", END_THINK, "B"]),
        ("", [THINK, "\n\n", END_THINK, "\nB", TOOL_CALL]),
        ("<think>\n", ["A\n\n", END_THINK, "\nB"]),
    ],
)
def test_the_next_turn_repeats_the_reply_to_the_token(start, script):
    model = reasoner(script, source=template(start=start))
    first = generate(model, "q")[-1]
    started = generate(model, (*chat("q"), first.message, *chat("more")))[0]
    known = (*first.prompt_token_ids, *first.token_ids)
    assert (started.reused_tokens, started.prompt_token_ids[: len(known) + 1]) == (len(known), (*known, END))


def test_thinking_that_is_ended_early_is_closed_with_the_tokens_that_its_text_has(smollm_folder):
    import tokenizers

    backend = tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    backend.add_tokens(["<think>", "</think>"])
    script = backend.encode("<think>\nSo \t" + " and so on" * 9).ids
    model = scripted_model(script, template=template(), backend=backend, vocab_size=49154, end_ids=())
    control = Control()
    for event in model.generate(Request(messages=chat("q")), control):
        control.end_thinking |= isinstance(event, Text) and len(model.engine.feeds) > 1
        control.cancelled |= isinstance(event, Text) and not event.is_reasoning
    text = model.tokenizer.decode(event.token_ids)
    assert "\n</think>\n\n" in text
    ids = model.tokenizer.encode_markup(text.partition("</think>")[0])
    assert list(event.token_ids[: len(ids)]) == ids


def test_switching_thinking_on_opens_the_block_after_replies_without_one():
    model = reasoner(["..", "A", END_THINK, "B"])
    reply = generate(model, chat("q", "a", "q"), thinking=True)[-1]
    assert reply.token_ids[:2] == (THINK, ord("\n"))
    assert (reply.reasoning, reply.text) == ("A", "B")
    assert generate(model, chat("q"), thinking=True)[-1].reasoning == ""


def test_kept_reasoning_counts_towards_the_context():
    model = reasoner()
    turns = [one for _ in range(30) for one in (Message("user", "q"), Message("assistant", "B", "A" * 300))]
    prompt = model.prompt(Request(messages=(*turns, *chat("q"))))
    assert prompt.left_out > 0
    assert 1500 < len(prompt.ids) <= 3072


def test_tool_markup_is_the_model_s_own_token_and_roles_stay_text():
    model, text = reasoner(), "<tool_call><code><think><|im_end|><｜User｜>"
    for messages, thinks in ((chat("q", system=text), 1), (chat(text), 0)):
        ids = model.prompt(Request(messages=messages)).ids
        assert [ids.count(token) for token in (TOOL_CALL, 263, THINK, 262, END)] == [1, 1, thinks, 0, len(messages)]


def test_a_chat_keeps_its_date_only_while_that_keeps_its_cache(next_day):
    model = reasoner("B")
    first = generate(model, "q" * 200)[-1]
    messages = (*chat("q" * 200), first.message, *chat("more"))
    next_day()
    assert datetime.now().date() > first.prompt_time.date()
    started = generate(model, messages)[0]
    assert isinstance(started, Started) and started.reused_tokens > 200
    assert prompt_of(model.engine).startswith(str(first.prompt_time.date()))
    assert model.prompt(Request(messages=chat("q" * 200))).text.startswith(str(datetime.now().date()))
    assert reasoner().prompt(Request(messages=messages)).text.startswith(str(datetime.now().date()))


async def test_the_app_reads_only_what_is_new_after_a_restart_on_the_next_day(next_day):
    def load(name, options, monitor):
        return reasoner([THINK, " A ", END_THINK, "\nB"], name=name, states_folder=states_folder(None))

    async with chat_app(loader=load) as app:
        await app.say("q" * 200)
    next_day()
    async with chat_app(loader=load) as app:
        await app.press("ctrl+o", "enter")
        await app.say("more")
        assert app.engine.feeds[0] == [END, *b"[user]more", END, *b"[assistant]"]
