from chatui.engines.worker import load_model
from support.app_driver import chat_app, stored_chats
from support.mock_server import DONE, WAIT, MockServer, delta, event

KEY = "sk-very-secret"


async def test_a_server_is_added_chatted_with_and_removed_and_its_key_is_kept_nowhere(chatui_home, monkeypatch):
    monkeypatch.setenv("LAB_KEY", KEY)
    usage = event({"usage": {"prompt_tokens": 30, "completion_tokens": 7}})
    whole = [delta("Hello"), WAIT, delta(" there", "stop"), usage, DONE]
    with MockServer(whole, [delta("Once upon")], (500, {"error": f"saw {KEY}"})) as server:
        async with chat_app(model=None, loader=load_model) as app:
            await app.see("Choose a model")
            await app.press("ctrl+n")
            await app.send(server.url)
            await app.see("Key variable")
            await app.send("LAB_KEY")
            await app.see(f"❯ org/big ↗ {server.host}")
            await app.press("enter")
            await app.send("hi")
            await app.see("Hello")
            assert f"big · ↗ sent to {server.host}" in app.words
            await app.send("/set temperature 1.5")
            await app.see("applies from the next reply")
            server.release.set()
            await app.see("37/4,096")
            await app.say("more")
            await app.see("dropped before the reply ended")
            await app.say("again")
            await app.see("saw [key]")
            assert app.draft == "again"
            await app.press("ctrl+l")
            await app.see("❯ org/big in use")
            await app.press("ctrl+d", "y")
    (chat,) = stored_chats()
    assert [message.content for message in chat.branch()] == ["hi", "Hello there", "more", "Once upon"]
    assert (chat.branch()[-1].generation.ending, set(server.keys)) == ("error", {f"Bearer {KEY}"})
    assert [body["temperature"] for body in server.bodies] == [0.7, 1.5, 1.5]
    assert "endpoints" not in (chatui_home / "config.toml").read_text()
    assert not any(KEY.encode() in path.read_bytes() for path in chatui_home.rglob("*") if path.is_file())


async def test_a_server_that_tells_no_context_and_no_counts_still_works():
    with MockServer() as server:
        server.listing = (200, {"data": [{"id": "plain"}]})
        async with chat_app(model=server.url, loader=load_model, size=(140, 36)) as app:
            await app.say("hi")
            assert (app.contents, app.last.generation.tokens) == (["hi", "Hello there"], 2)
            assert "A server takes changes" in app.words
            await app.press("ctrl+t", "escape", "f7")
            await app.see('"content": "hi"')
