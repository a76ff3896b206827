"""Starting the app in a terminal, and ending it with nothing lost."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import closing, suppress

from chatui.app.config import Config
from chatui.app.logs import log_path, stderr_to_log
from chatui.app.safe_text import SafeStream
from chatui.app.session.session import Session
from chatui.app.store import Store
from chatui.app.tui.application import ChatApp
from chatui.app.tui.terminal.crash_handler import CrashRecord, signal_hang_up, terminal_watchdog
from chatui.engines.core.model import Model
from chatui.engines.core.options import LoadOptions
from chatui.engines.core.progress import Monitor
from chatui.engines.worker import Loader, load_model

_WAIT_FOR_WORKER_S = 10.0


def launch(model: str | None, flags: Mapping[str, object], config: Config, loader: Loader = load_model) -> None:
    with Store.open() as store, closing(CrashRecord()) as crashes:

        def recorded_load(name: str, options: LoadOptions, monitor: Monitor) -> Model:
            with crashes.loading(name):
                return loader(name, options, monitor)

        session = Session(store, config, flags, recorded_load)
        if crashes.last_launch_crashed and not model:
            session.notes.fail(f"chatui crashed last time, so no model was loaded. The details are in {log_path()}.")
        else:
            model = model or config.values.get("model") or store.preferences.last_model
        app = ChatApp(session, config, model)

        def hang_up() -> None:
            """The terminal is gone, and Textual could wait for ever to write to it."""
            try:
                session.close(_WAIT_FOR_WORKER_S)
                crashes.close()
            finally:
                os._exit(128 + signal.SIGHUP)

        app.signal_handlers = {signal.SIGHUP: hang_up, signal.SIGTERM: app.exit}
        signal_hang_up()
        with stderr_to_log(), terminal_watchdog():
            try:
                app.run()
            finally:
                worker_ended = session.close(_WAIT_FOR_WORKER_S)
        if lost := store.backlog.subjects:
            _report_lost(lost, session)
    if app.failure:
        raise app.failure
    if not worker_ended:
        # The interpreter's own exit would wait for a library's threads, or pull memory from under them.
        sys.stdout.flush()
        os._exit(0)


def _report_lost(subjects: list[str], session: Session) -> None:
    """The terminal's scrollback is the last place where a draft can be kept."""
    text = f"chatui: Not saved: {', '.join(subjects)}. {session.store.backlog.fault}\n"
    for draft in filter(None, dict.fromkeys([session.draft, *(one.text for one in session.store.unsaved_drafts)])):
        text += f"The draft was:\n{draft}\n"
    with suppress(OSError):  # The terminal may be gone.
        stream = SafeStream(sys.stderr)
        stream.write(text)
        stream.flush()
