from support.app_driver import chat_app


async def test_a_turn_end_without_a_token_of_its_own_ends_the_reply():
    async with chat_app("done<|eot_id|>more", flags={"template": "llama3"}) as app:
        await app.say("go")
        assert (app.last.content, app.last.generation.ending) == ("done", "stop")


async def test_a_thought_channel_is_reasoning():
    async with chat_app("<|channel>thought\nadd them<channel|>4") as app:
        await app.say("go")
        assert (app.last.reasoning, app.last.content) == ("add them", "4")


async def test_the_inspector_shows_characters_that_span_several_tokens():
    async with chat_app("a猫é") as app:
        await app.say("go")
        await app.press("ctrl+t")
        assert "a‥‥猫‥é" in app.text
