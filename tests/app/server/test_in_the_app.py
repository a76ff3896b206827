"""`/serve`: the app shares its model, and shows what clients sent."""

import asyncio
from contextlib import closing

import httpx2
import pytest

from support.app_driver import chat_app, stored_chats, stored_draft
from support.scripted import logits_for
from support.serving import Server

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water."}}]
TURNS = [
    {"role": "system", "content": "You are an agent."},
    {"role": "user", "content": "When is [b]high[/b] tide?"},
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "14:20"},
]


async def start(app):
    await app.send("/serve 0")
    await app.see("No request to show")
    return closing(Server(app.session.sharing.listener.url))


async def test_a_request_is_listed_opened_and_inspected_and_saved_only_on_request():
    async with chat_app([logits_for({"A": 1.0, "B": 0.5}), "t two."], size=(100, 40)) as app:
        with await start(app) as server:
            answer = await asyncio.to_thread(server.post, messages=TURNS, tools=TOOLS, temperature=0)
            assert answer.json()["choices"][0]["message"]["content"] == "At two."
            await app.see("7 out")
            await app.press("ctrl+b")
            assert '"content": "You are an agent."' in app.words
            await app.press("escape", "enter")
            await app.idle()
            assert all(text in app.words for text in ("When is [b]high[/b] tide?", "tide", "At two.", "/save keeps it"))
            await app.send("/prompt")
            await app.press("home")
            assert "High water." in app.words
            await app.press("escape")
            await app.send("/inspect")
            assert [one.text for one in app.session.conversation.tokens(app.last)[0].candidates][:2] == ["A", "B"]
            await app.press("escape", "escape", "ctrl+r")
            await app.idle()
            await app.type("unsent")
            app.session.save_now()
            assert (stored_chats(), stored_draft()) == ([], "unsent")
            await app.press(*["backspace"] * 6)
            await app.send("/save")
            (saved,) = stored_chats()
            assert (saved.system, saved.branch()[1].calls[0].result) == ("You are an agent.", "14:20")
            await app.send("/serve stop")
            with pytest.raises(httpx2.ConnectError):
                server.http.get("/health")


async def test_clients_run_beside_the_user_and_share_nothing_of_the_chat():
    async with chat_app("mine", "theirs", parallel=2, flags={"system": "Private."}) as app:
        await app.say("a secret of some length")
        with await start(app) as server:
            await app.press("escape")
            assert "serving" in app.words
            turns = [{"role": "system", "content": "Private."}, {"role": "user", "content": "a secret of some length"}]
            answer = (await asyncio.to_thread(server.post, messages=turns)).json()
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
            await asyncio.to_thread(server.post)
            assert [one.role for one in app.session.sharing.exchanges[-1].choices[0].request.messages] == ["user"]
            assert (await asyncio.to_thread(server.post, model="other")).status_code == 404
            assert app.contents == ["a secret of some length", "mine"] and len(stored_chats()) == 1


async def test_an_unloaded_model_wakes_and_a_changed_one_ends_its_requests():
    async with chat_app("x" * 50, gated=True) as app:
        with await start(app) as server:
            app.session.unload_model()
            requests = [asyncio.create_task(asyncio.to_thread(server.post)) for _ in range(2)]
            await app.until(lambda: sum(len(one.choices) for one in app.session.sharing.exchanges.copy()) == 2)
            engine = app.engine
            await app.see("running")
            await app.press("enter")
            app.session.use_model("another")
            engine.allow_all()
            assert [answer.status_code for answer in await asyncio.gather(*requests)] == [503, 503]
            await app.idle()
            assert "cut short by an error" in app.words
