"""The open chat and the model in use. Every change to a chat is a method here, which also saves it."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from chatui.app.config import Config
from chatui.app.safe_text import one_line
from chatui.app.session import branching
from chatui.app.session.attachments import Outgoing, prepare
from chatui.app.session.model_slot import ModelSlot
from chatui.app.session.notes import Note, Notes
from chatui.app.session.running_reply import RunningReply, request_for
from chatui.app.session.settings import PRESET_KEYS, RELOAD_KEYS, ModelSettings
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.drafts import joined
from chatui.app.store.records import Candidate, ChatMessage, SampledToken, Value
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Ability
from chatui.engines.worker import Loader, Worker, load_model

SAVE_EVERY_S = 0.5


class Session:
    """Lives on the screen's thread, which calls `tick` for as long as it is `busy`."""

    def __init__(self, store: Store, config: Config, flags: Mapping[str, object], loader: Loader = load_model) -> None:
        self.store = store
        self.notes = Notes()
        self.worker = Worker(loader)
        self.settings = ModelSettings(config, flags, store.preferences)
        self.slot = ModelSlot(self.worker, self.settings, store.preferences, self.notes)
        self.chat = Chat(system=self.settings["system"])
        self.reply: RunningReply | None = None
        self.queue: list[Outgoing] = []
        self._stored_draft = store.draft(None)
        self.draft = self._stored_draft.text
        self._before_deletions: list[str | None] = []  # The leaf that was in view before each deletion.
        self._just_sent: ChatMessage | None = None
        self._pending_reply: Callable[[], None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.reply or self.slot.load)

    @property
    def save_warning(self) -> str:
        """Empty unless something could not be saved."""
        if subjects := self.store.backlog.subjects:
            advice = "chatui keeps trying, and /export writes the chat to another place."
            return f"Not saved: {', '.join(subjects)}. {self.store.backlog.fault} {advice}"
        return f"Nothing can be saved for now. {self.store.unwritable}" if self.store.unwritable else ""

    @property
    def shown_notes(self) -> list[Note]:
        """The store's notices survive a change of chat, because a repair often happens while the chat list is open."""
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
            if start_reply := self._pending_reply:
                self._pending_reply = None
                start_reply()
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

    def edit(self, message: ChatMessage, text: str) -> None:
        """Add the edited text as a branch beside `message`. An edited prompt is answered, if there is a model."""
        if not text.strip():
            raise ChatuiError("A message cannot be empty. To remove it, close this and delete it.")
        attachments = prepare(text, message.attachments).attachments if message.role == "user" else ()
        self.stop_reply()
        edited = branching.edit(self.chat, message, text, attachments)
        self.store.keep(self.chat, edited)
        if edited.role == "user" and self.slot.name:
            self._reply_to(edited.id)

    def retry(self, message: ChatMessage) -> None:
        """Generate another reply to a prompt, or another in place of a reply."""
        self._reply_to(message.id if message.role == "user" else message.parent)

    def continue_reply(self, message: ChatMessage) -> None:
        def tokens_so_far() -> Sequence[SampledToken]:
            model, tokens = self.slot.model, self.tokens(message)
            assert model
            if tokens and message.generation and message.generation.model == model.name:
                return tokens
            tokenizer = model.tokenizer
            return [SampledToken(id, tokenizer.piece(id), None, ()) for id in tokenizer.encode(message.content)]

        self._check_can_continue()
        self._reply_to(message.parent, tokens_so_far)

    def branch_at_token(self, message: ChatMessage, position: int, candidate: Candidate) -> None:
        """Generate a reply that equals `message` up to `position`, and has `candidate` there."""
        self._check_can_continue()
        tokens = self.tokens(message)
        swapped = SampledToken(candidate.id, candidate.text, candidate.logprob, tokens[position].candidates)
        start = [*tokens[:position], swapped]
        self._reply_to(message.parent, lambda: start)

    def tokens(self, message: ChatMessage) -> list[SampledToken]:
        return self.store.tokens(self.chat, message)

    def delete(self, message: ChatMessage) -> None:
        """Switch to a new branch without `message`. A prompt is deleted together with its reply."""
        self.stop_reply()
        self._before_deletions.append(self.chat.current)
        self.store.keep(self.chat, *branching.delete(self.chat, message))

    def undo_delete(self) -> bool:
        """Returns whether there was a deletion to undo. After a restart, only one at the chat's end is known."""
        chat = self.chat
        if not self._before_deletions and not chat.children(chat.current):
            return False
        self.stop_reply()
        if self._before_deletions:
            chat.current = self._before_deletions.pop()
        else:
            chat.show(chat.children(chat.current)[-1])
        self.store.keep(chat)
        return True

    def switch_branch(self, message: ChatMessage) -> None:
        """Bring a branch through `message` into view. The chat opens with that branch from now on."""
        self.stop_reply()
        self.chat.show(message)
        self.store.keep(self.chat)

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

    def end_thinking(self) -> None:
        if self.reply:
            self.reply.control.end_thinking = True

    def use_model(self, name: str) -> None:
        self.stop_reply()
        self.slot.open(name)

    def unload_model(self) -> None:
        """Free the model's memory. The next message loads it again."""
        self.stop()
        self.slot.unload()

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
        """The system prompt is the open chat's; all other settings are the model's."""
        return self.chat.system if key == "system" else self.settings[key]

    def apply_preset(self, name: str) -> None:
        presets = self.store.preferences.presets()
        if name not in presets:
            raise ChatuiError(f"There is no preset {name!r}. /presets lists them.")
        self.change_settings({key: value for key, value in presets[name].items() if key in PRESET_KEYS})

    def save_preset(self, name: str) -> None:
        self.store.preferences.save_preset(name, {key: self.setting(key) for key in PRESET_KEYS})

    def open_chat(self, chat_id: str | None) -> None:
        """Open a saved chat, or with `None` a new one."""
        if chat_id == self.chat.id:
            return
        chat = self.store.load(chat_id) if chat_id else Chat(system=self.settings["system"])
        self._leave_chat()
        self.worker.keep_state()
        self.notes.clear()
        self.chat = chat
        self._before_deletions = []
        self._stored_draft = self.store.draft(chat_id)
        self.draft = self._stored_draft.text
        self._prepare_reply()

    def open_message(self, chat_id: str, message_id: str | None) -> ChatMessage | None:
        """Open a chat at a search result. Looking at a result does not change the chat's saved branch."""
        self.open_chat(chat_id)
        message = self.chat.messages.get(message_id or "")
        if message and message not in self.chat.branch():
            self.stop_reply()
            self.chat.show(message)
        return message

    def import_chat(self, path: Path) -> None:
        from chatui.app.transcripts.files import import_file  # The first frame does not need the export formats.

        self.open_chat(import_file(self.store, path).id)

    def rename_chat(self, chat_id: str, title: str) -> None:
        if not (title := one_line(title)):
            raise ChatuiError("A title cannot be empty.")
        self.store.rename(chat_id, title)
        if chat_id == self.chat.id:
            self.chat.title = title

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

    def _check_can_continue(self) -> None:
        if self.slot.model and Ability.CONTINUE not in self.slot.model.abilities:
            raise ChatuiError("This model cannot continue from the middle of a reply. Retry it, or ask it to go on.")

    def _reply_to(self, parent: str | None, first_tokens: Callable[[], Sequence[SampledToken]] = tuple) -> None:
        """Add a reply under `parent` once the model is ready. `first_tokens` is called then: it may need the model."""

        def start_reply() -> None:
            tokens = first_tokens()
            self.chat.current = parent
            self._generate(tokens)

        self.stop_reply()
        self.notes.clear()
        self._pending_reply = start_reply
        self.slot.wake()
        self.tick()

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
        self.draft = self._unsent()
        self.queue = []
        self._pending_reply = None

    def _send(self, outgoing: Outgoing) -> None:
        message = ChatMessage(parent=self.chat.current, role="user", content=outgoing.text)
        message.attachments = outgoing.attachments
        self.store.keep(self.chat, self.chat.add(message))
        self.keep_draft()
        self._generate(())
        self._just_sent = message

    def _generate(self, start: Sequence[SampledToken]) -> None:
        assert self.slot.model
        self._just_sent = None
        self.reply = RunningReply(self.worker, self.slot.model, self.settings, self.chat, start)

    def _finish(self, reply: RunningReply) -> None:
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
