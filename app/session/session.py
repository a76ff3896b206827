"""One open chat, one model, and the way of a message between them."""

import time
from collections.abc import Callable, Mapping, Sequence

from chatui.app.config import Config
from chatui.app.session.attachments import Outgoing
from chatui.app.session.model_slot import ModelSlot
from chatui.app.session.notes import Note, Notes
from chatui.app.session.running_reply import Recording, request_for
from chatui.app.session.settings import RELOAD_KEYS, ModelSettings
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.drafts import joined
from chatui.app.store.records import ChatMessage, DrawnToken, Value
from chatui.engines.worker import Loader, Worker, load_model

SAVE_EVERY_S = 0.5


class Session:
    """Lives on the screen's thread, which calls `tick` for as long as it is `busy`."""

    def __init__(self, store: Store, config: Config, flags: Mapping[str, object], loader: Loader = load_model) -> None:
        self.store = store
        self.notes = Notes()
        self.worker = Worker(loader)
        self.settings = ModelSettings(config, flags, store.memory)
        self.slot = ModelSlot(self.worker, self.settings, store.memory, self.notes)
        self.chat = Chat(system=self.settings["system"])
        self.reply: Recording | None = None
        self.queue: list[Outgoing] = []
        self._stored_draft = store.draft(None)
        self.draft = self._stored_draft.text
        self.undo: list[str | None] = []
        """The branches that were in view before each deletion."""
        self._just_sent: ChatMessage | None = None
        self._waiting: Callable[[], None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.reply or self.slot.load)

    @property
    def save_warning(self) -> str:
        """Stands for as long as something is not saved."""
        if subjects := self.store.backlog.subjects:
            advice = "chatui keeps trying, and /export writes the chat to another place."
            return f"Not saved: {', '.join(subjects)}. {self.store.backlog.fault} {advice}"
        return f"Nothing can be saved for now. {self.store.unwritable}" if self.store.unwritable else ""

    @property
    def shown_notes(self) -> list[Note]:
        """The store's own outlast a change of chat: a repair often happens behind the list of chats."""
        of_store = filter(None, [*self.store.notices, self.save_warning])
        return [*self.notes, *(Note(text, is_error=True) for text in of_store)]

    def tick(self) -> None:
        outcome = self.slot.poll()
        if outcome == "failed":
            self._drop_waiting()
        elif outcome == "loaded" and not self.chat.messages:
            self.chat.system = self.settings["system"]
        elif outcome == "loaded":
            self._prepare_reply()
        if reply := self.reply:
            reply.absorb(self.notes)
            if reply.ended:
                self._finish(reply)
            elif reply.started and time.monotonic() - reply.saved_at >= SAVE_EVERY_S:
                self.store.keep(self.chat, reply.message, running=True)
                reply.saved_at = time.monotonic()
        if self.slot.model and not self.reply:
            if waiting := self._waiting:
                self._waiting = None
                waiting()
            elif self.queue:
                self._send(self.queue.pop(0))

    def submit(self, outgoing: Outgoing) -> None:
        """Send the draft now, or as soon as the model is free."""
        if not self.busy:
            self.notes.clear()
            self.store.notices.clear()
        self.draft = ""
        self.queue.append(outgoing)
        self.keep_draft()
        self.slot.wake()
        self.tick()

    def answer(self, parent: str | None, start: Callable[[], Sequence[DrawnToken]] = tuple) -> None:
        """Add a reply under `parent` once the model is ready. `start` is asked then for its first tokens."""

        def begin() -> None:
            tokens = start()
            self.chat.current = parent
            self._generate(tokens)

        self.stop_reply()
        self.notes.clear()
        self._waiting = begin
        self.slot.wake()
        self.tick()

    def stop(self) -> None:
        """Stop whatever is going on. Messages that were waiting go back into the draft."""
        self._drop_waiting()
        self.stop_reply()
        if self.slot.load:
            self.slot.give_up()

    def stop_reply(self) -> None:
        if reply := self.reply:
            reply.absorb(self.notes)
            reply.end("cancelled")
            self._finish(reply)

    def use_model(self, name: str) -> None:
        self.stop_reply()
        self.slot.open(name)

    def change_settings(self, values: Mapping[str, Value]) -> None:
        reloads = any(key in RELOAD_KEYS and self.settings[key] != value for key, value in values.items())
        self.settings.change(values)
        if "system" in values:
            self.chat.system = str(values["system"])
            self.store.keep(self.chat)
        if self.reply:
            self.reply.control.sampling = self.settings.sampling()
        if reloads and self.slot.name:
            self.use_model(self.slot.name)

    def setting(self, key: str) -> Value:
        """A chat keeps the system prompt that it was held with."""
        return self.chat.system if key == "system" else self.settings[key]

    def open_chat(self, chat_id: str | None) -> None:
        """Open a saved chat, or with `None` a new one."""
        if chat_id == self.chat.id:
            return
        chat = self.store.load(chat_id) if chat_id else Chat(system=self.settings["system"])
        self._leave_chat()
        self.worker.keep_state()
        self.notes.clear()
        self.chat, self.undo = chat, []
        self._stored_draft = self.store.draft(chat_id)
        self.draft = self._stored_draft.text
        self._prepare_reply()

    def delete_chat(self, chat_id: str) -> None:
        if chat_id == self.chat.id:
            self.open_chat(None)
        self.store.delete(chat_id)
        self.worker.erase_states(chat_id, self.settings.load_options().cache_dir)

    def keep_draft(self) -> None:
        """Waiting messages are kept with the draft, and come back in it after a restart."""
        self._stored_draft.keep(self._unsent(), self.chat.id if self.chat.messages else None)

    def save_now(self) -> None:
        self.keep_draft()
        if self.reply:
            self.store.keep(self.chat, self.reply.message, running=True)
        self.store.backlog.flush()

    def close(self, wait_s: float) -> bool:
        self._leave_chat()
        if self.slot.load:
            self.slot.load.job.monitor.cancel()
        return self.worker.close(0 if self.slot.load else wait_s)

    def _prepare_reply(self) -> None:
        """The chat's KV cache is read from disk while the user is still writing."""
        if self.slot.model and self.chat.messages:
            self.worker.recall_state(request_for(self.chat, self.chat.branch(), self.settings))

    def _leave_chat(self) -> None:
        self._drop_waiting()
        self.stop_reply()
        self.save_now()
        self._stored_draft.leave()

    def _unsent(self) -> str:
        return joined(*(outgoing.text for outgoing in self.queue), self.draft)

    def _drop_waiting(self) -> None:
        self.draft, self.queue, self._waiting = self._unsent(), [], None

    def _send(self, outgoing: Outgoing) -> None:
        message = ChatMessage(parent=self.chat.current, role="user", content=outgoing.text)
        message.attachments = outgoing.attachments
        self.store.keep(self.chat, self.chat.add(message))
        self.keep_draft()
        self._generate(())
        self._just_sent = message

    def _generate(self, start: Sequence[DrawnToken]) -> None:
        assert self.slot.model
        self._just_sent = None
        self.reply = Recording(self.worker, self.slot.model, self.settings, self.chat, start)

    def _finish(self, reply: Recording) -> None:
        self.reply = None
        failed = reply.generation.ending == "error"
        if failed:
            self._drop_waiting()
        if reply.started or not failed:
            self.store.keep(self.chat, reply.message)
            return
        # The prompt was refused. Left in the chat, a message too long for the context would push out all before it.
        self.chat.remove(reply.message)
        if sent := self._just_sent:
            self.store.take_back(self.chat, sent)
            self.draft = joined(sent.content, self.draft)
            self.keep_draft()
        elif siblings := self.chat.children(reply.message.parent):
            self.chat.show(siblings[-1])
