import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from chatui.engines import ChatuiError, Control, LoadOptions, Message, Reply, Request, Sampling, Text, load
from chatui.engines.core.events import BrokenReply
from support.model_files import model_files, write_files
from support.scripted import chat, generate, scripted_model

ENDLESS = Request(messages=chat("hi"), ignore_eos=True, speculate=False)


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "model", model_files(max_position_embeddings=100_000))


def read_on_a_thread(pool, model, control):
    began = threading.Event()

    def read():
        for event in model.generate(ENDLESS, control):
            if isinstance(event, Text):
                began.set()
        return event

    reading = pool.submit(read)
    assert began.wait(60)
    return reading


def test_a_new_reply_ends_that_of_another_thread(folder):
    with ThreadPoolExecutor() as pool, load(folder, LoadOptions(device="cpu", context=50_000)) as model:
        sampling = Sampling(seed=1, max_tokens=20)
        expected = generate(model, "other", sampling)[-1].token_ids
        for _ in range(10):
            reading = read_on_a_thread(pool, model, control := Control())
            assert generate(model, "other", sampling)[-1].token_ids == expected
            ended = reading.result(60)
            assert (type(ended), ended.finish_reason, control.cancelled) == (Reply, "cancelled", False)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux lists a process's mappings")
def test_closing_ends_the_reply_of_another_thread_and_frees_the_weights(folder, chatui_home):
    def is_mapped():
        return str(chatui_home / "cache" / "packed") in Path("/proc/self/maps").read_text()

    model = load(folder, LoadOptions(device="cpu", context=50_000))
    with ThreadPoolExecutor() as pool:
        reading = read_on_a_thread(pool, model, Control())
        assert is_mapped()
        model.close()
        assert not is_mapped()
        assert reading.result(60).finish_reason == "cancelled"


def test_paths_dicts_and_numpy_numbers(folder, tmp_path):
    options = LoadOptions(device="cpu", threads=np.int64(1), bf16=np.True_, cache_dir=tmp_path / "cache")
    sampling = Sampling(temperature=np.float32(0.5), seed=np.uint8(3), max_tokens=np.int32(4), top_k=np.array(9))
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "reasoning_content": "r"}]
    request = Request(messages=[*messages, Message("user", "q")], resume_ids=np.array([7, 8]), ignore_eos=True)
    assert request.messages[1] == Message("assistant", "a", "r")
    with load(folder, options) as model:
        reply = list(model.generate(request, Control(sampling)))[-1]
        assert model.tokenizer.decode(np.array([104, 105])) == "hi"
        assert model.tokenizer.piece(np.int64(104)) == "h"
    assert [type(number) for number in (reply.seed, *reply.token_ids)] == [int] * 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Message("usr", "hi"), "role must be system, user, assistant or tool, not 'usr'"),
        (lambda: Message("user", None), "content must be text, not None"),
        (lambda: Request(messages=[{"role": "usr", "content": "hi"}]), "not 'usr'"),
        (lambda: Request(messages=[{"role": "user"}]), "content must be text"),
        (lambda: Request(messages=[{"role": "user", "content": "", "audio": [1]}]), "Remove 'audio'"),
        (lambda: Request(messages=[{"role": "user", "content": "", "tool_calls": [1]}]), "A tool call must be"),
        (lambda: Request(messages="hi"), "must be a list or a tuple"),
        (lambda: Request(messages=Message("user", "hi")), "must be a list or a tuple"),
        (lambda: Request(messages=["hi"]), "a Message, or a dict"),
        (lambda: Request(messages=chat("hi"), resume_ids=[1.5]), "whole number"),
        (lambda: load(None), "text or a path"),
        (lambda: load("m", {"quant": "int8"}), "a LoadOptions"),
        (lambda: scripted_model().generate("hi"), "a Request"),
        (lambda: scripted_model().generate(ENDLESS, Sampling()), "a Control"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ChatuiError, match=message):
        call()


def test_an_engine_that_fails_in_mid_reply_leaves_the_text_so_far():
    with pytest.raises(BrokenReply, match="Out of memory") as raised:
        generate(scripted_model(["so far", ChatuiError("Out of memory")]))
    assert raised.value.reply.text == "so far"
