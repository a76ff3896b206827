import threading
import weakref

import psutil

from chatui.engines.worker import load_model
from support.app_driver import chat_app
from support.model_files import model_files, write_files


async def test_ten_switches_free_each_model_before_the_next_and_memory_does_not_grow(tmp_path):
    files = model_files(hidden_size=512, intermediate_size=2048, max_position_embeddings=8192)
    names = [str(write_files(tmp_path / name, files)) for name in "ab"]
    engines, alive_at_load, in_use = [], [], []

    def loader(name, options, monitor):
        alive_at_load.append(sum(engine() is not None for engine in engines))
        model = load_model(name, options, monitor)
        engines.append(weakref.ref(model.engine))
        return model

    flags = {"quant": "none", "device": "cpu", "ignore_eos": True, "max_tokens": 2, "threads": 1}
    async with chat_app(model=names[0], loader=loader, flags=flags) as app:
        for switch in range(1, 11):
            if switch == 3:
                app.session.change_settings({"max_tokens": 8000})
                await app.send("go")
                await app.until(lambda: app.session.reply and app.session.reply.tokens)
            if switch == 6:
                await app.paste("/model ./missing")
                await app.say("")
                await app.see("no file or folder")
            await app.paste(f"/model {names[switch % 2]}")
            await app.say("")
            app.session.change_settings({"max_tokens": 2})
            await app.say("a")
            assert app.last.generation.model == names[switch % 2]
            in_use.append((psutil.Process().memory_info().rss, threading.active_count()))
        weight_bytes = app.session.slot.model.info.weight_bytes
    assert len(alive_at_load) >= 12
    assert set(alive_at_load) == {0}
    assert in_use[-1][0] - in_use[1][0] < weight_bytes
    assert in_use[-1][1] <= in_use[1][1]
