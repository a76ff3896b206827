"""The real launch, over a scripted model that talks without end. A model's name can make it crash instead."""

import ctypes
import os
import sys
import time

from chatui.app.config import Config
from chatui.app.tui.launch import launch


def load(name, options, monitor):
    from support.scripted import ScriptedEngine, scripted_model

    class Talker(ScriptedEngine):
        def feed(self, ids, wanted):
            time.sleep(0.005)
            if name == "crasher":
                ctypes.string_at(0)
            return super().feed(ids, wanted)

    os.write(2, b"a library's warning\n")
    words = "".join(f"w{number} " for number in range(20_000))
    return scripted_model(name=name, engine=Talker(words, context=1_000_000))


launch(sys.argv[1] if len(sys.argv) > 1 else None, {}, Config(), load)
