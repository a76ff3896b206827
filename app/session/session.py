"""The model in use, its settings, and the open chats: the one in view, and those whose replies go on out of view."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from chatui.app.config import Config
from chatui.app.safe_text import one_line
from chatui.app.session.background import Background
from chatui.app.session.conversation import Conversation
from chatui.app.session.model_slot import ModelSlot
from chatui.app.session.notes import Note, Notes
from chatui.app.session.running_reply import RunningReply, present_values, request_for, sampling_in
from chatui.app.session.settings import PRESET_KEYS, RELOAD_KEYS, REPLY_KEYS, ModelSettings, check
from chatui.app.session.sweep import Sweep
from chatui.app.session.titles import Titles
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.records import ChatMessage, Value
from chatui.app.tools.toolbox import Toolbox
from chatui.engines.core.errors import Cancelled, ChatuiError
from chatui.engines.core.options import Sampling
from chatui.engines.worker import Loader, Worker, load_model

if TYPE_CHECKING:  # The first frame needs none of these.
    from chatui.app.server.exchange import Exchange
    from chatui.app.session.importing import RunningImport
    from chatui.app.session.served_chat import ServedChat
    from chatui.app.session.sharing import Sharing


class Session:
    """Lives on the screen's thread, which calls `tick` for as long as it is `busy`."""

    def __init__(self, store: Store, config: Config, flags: Mapping[str, object], loader: Loader = load_model) -> None:
        self.store = store
        self.notes = Notes()
        self.worker = Worker(loader)
        self.settings = ModelSettings(config, flags, store.preferences)
        self.slot = ModelSlot(self.worker, self.settings, store.preferences, self.notes)
        self.toolbox = Toolbox(self.settings["mcp"], self.settings["allow_tool"])
        self.background = Background(self.worker, self.notes)
        self.conversation = self._new_conversation(Chat(system=self.settings["system"]))
        """The one in view."""
        self.conversation.replies.notes = self.notes
        self.titles = Titles(store, self.worker)
        self.importing: RunningImport | None = None
        self.sharing: Sharing | None = None
        self._config = config
        self._followed: ServedChat | None = None  # A request in view that still runs.

    @property
    def chat(self) -> Chat:
        return self.conversation.chat

    @property
    def reply(self) -> RunningReply | None:
        return self.conversation.replies.in_view

    @property
    def sweep(self) -> Sweep | None:
        return self.conversation.replies.sweep

    @property
    def draft(self) -> str:
        return self.conversation.outbox.draft

    @draft.setter
    def draft(self, text: str) -> None:
        self.conversation.outbox.draft = text

    @property
    def can_stop(self) -> bool:
        """Whether there is a load, an import, or a reply in the chat in view."""
        waits_for_tools = not self.toolbox.is_ready and self.conversation.is_active
        return bool(self.slot.load or self.conversation.replies.is_busy or waits_for_tools or self.importing)

    @property
    def busy(self) -> bool:
        return self._has_work or self.titles.writing is not None or self.slot.awaits_reload

    @property
    def _has_work(self) -> bool:
        will_start = self.slot.model is not None and self.conversation.is_active
        has_tool_news = not self.toolbox.is_ready or bool(self.toolbox.problems)
        serves = bool(self._followed or (self.sharing and self.sharing.is_busy))
        return self.can_stop or will_start or has_tool_news or serves or self.background.count("replying") > 0

    def is_replying(self, chat_id: str) -> bool:
        conversation = self.conversation if chat_id == self.chat.id else self.background.get(chat_id)
        return conversation is not None and conversation.replies.is_busy

    def is_being_served(self, message: ChatMessage) -> bool:
        return self._followed is not None and message in self._followed.replies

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
        elif outcome == "loaded" and not (self.chat.messages or self.conversation.has_own_system):
            self.chat.system = self.settings["system"]
        elif outcome == "loaded":
            self._prepare_reply()
        self.conversation.tick()
        self.background.tick()
        if self.sharing:
            self.sharing.tick(self.notes)
        if followed := self._followed:
            followed.update()
            if followed.is_whole:
                self._followed = None
                self.store.keep(followed.chat, *followed.replies)
        while self.toolbox.problems:
            self.notes.fail(self.toolbox.problems.pop(0))
        if self._has_work or not self.slot.model:
            self.titles.cancel()
        self.titles.tick()
        self._reload_if_due()
        self._end_import()

    def untitled_chat(self) -> Chat | None:
        """One that has had a reply since the launch, and whose title the model could write now."""
        if self.busy or not self.settings["titles"]:
            return None
        answered = (one.chat for one in self._conversations() if one.replies.endings & {"stop", "length"})
        return self.titles.next_chat(answered, self.slot.model)

    def write_a_title(self) -> None:
        if chat := self.untitled_chat():
            self.titles.start(chat, self.settings["template"])

    def stop(self) -> None:
        """Stop the replies in the chat in view, and the load. An import is stopped only if no reply runs there."""
        if self.importing and not self.conversation.replies.is_busy:
            self.importing.monitor.cancel()
        else:
            self._stop_in_view()

    def stop_all(self) -> None:
        """All that needs the model. An import goes on."""
        for conversation in self.background:
            conversation.stop()
        self._stop_in_view()
        self.background.tick()

    def use_model(self, name: str) -> None:
        """This stops every reply. Messages that wait are answered by the new model."""
        self._tell_of_stopping("Loading a model")
        for conversation in self._conversations():
            conversation.end_replies()
        self.conversation.offered_model = None
        self.slot.open(name)
        self.background.tick()

    def unload_model(self) -> None:
        """Free the model's memory. The next message loads it again."""
        self._tell_of_stopping("Unloading the model")
        self.stop_all()
        self.slot.unload()

    def setting(self, key: str) -> Value:
        """A sweep's reply in focus has settings of its own. The system prompt is the chat's, the rest the model's."""
        if self.sweep and key in REPLY_KEYS:
            return self.sweep.focused.values[key]
        return self.chat.system if key == "system" else self.settings[key]

    def sampling(self) -> Sampling:
        return Sampling(**sampling_in(self.sweep.focused.values)) if self.sweep else self.settings.sampling()

    def change_settings(self, values: Mapping[str, Value]) -> None:
        """Of the running replies, this reaches only the one in view. In a sweep, it reaches nothing but that."""
        if self.sweep:
            check(values)
            self.sweep.focused.change({key: value for key, value in values.items() if key in REPLY_KEYS})
            values = {key: value for key, value in values.items() if key not in REPLY_KEYS}
        reloads = any(key in RELOAD_KEYS and self.settings[key] != value for key, value in values.items())
        self.settings.change(values)
        if "system" in values:
            self.chat.system = str(values["system"])
            self.store.keep(self.chat)
        if self.reply:
            self.reply.steer(values)
        if reloads and self.slot.model:
            self.slot.note_changed_options()
            self._reload_if_due()
        elif reloads and self.slot.name:
            self.use_model(self.slot.name)

    def set_own_system(self, text: str) -> None:
        """For the chat in view alone. The next chat begins with the model's saved one again."""
        if self.sweep:
            self.change_settings({"system": text})
            return
        check({"system": text})
        self.chat.system, self.conversation.has_own_system = text, True
        self.store.keep(self.chat)

    def keep_with_settings(self) -> dict[str, Value]:
        """Keep the sweep's reply in focus, and make its settings the saved ones. Returns those that changed."""
        assert self.sweep
        wanted, present = self.sweep.focused.values_to_keep, present_values(self.chat, self.settings)
        changed = {key: value for key, value in wanted.items() if value != present[key]}
        self.conversation.replies.keep_focused()
        self.change_settings(changed)
        return changed

    def apply_preset(self, name: str) -> None:
        self.change_settings(self.settings.preset(name))

    def save_preset(self, name: str) -> None:
        values = self.sweep.focused.values_to_keep if self.sweep else present_values(self.chat, self.settings)
        self.store.preferences.save_preset(name, {key: values[key] for key in PRESET_KEYS})

    def open_chat(self, chat_id: str | None) -> None:
        """Open a saved chat, or with `None` a new one. Replies in the chat that is left go on."""
        if chat_id == self.chat.id:
            return
        waiting = self.background.get(chat_id)
        if waiting:
            chat = waiting.chat
        else:
            chat = self.store.load(chat_id) if chat_id else Chat(system=self.settings["system"])
        self._show(chat, waiting)
        self._prepare_reply()

    def start_serving(self, port: int | None, wake: Callable[[], object]) -> None:
        from chatui.app.session.sharing import Sharing

        settings = {**self._config.values, **({} if port is None else {"port": port})}
        self.sharing = Sharing(settings, self.slot, self.worker, wake)

    def stop_serving(self) -> None:
        sharing, self.sharing = self.sharing, None
        if sharing:
            sharing.close()

    def open_request(self, exchange: "Exchange") -> None:
        from chatui.app.session.served_chat import ServedChat

        is_same_model = self.sharing and self.sharing.model_name == exchange.model_name
        self._followed = ServedChat(exchange, self.slot.model if is_same_model else None)
        self._show(self._followed.chat, None)

    def open_message(self, chat_id: str, message_id: str | None) -> ChatMessage | None:
        """Open a chat at a search result. Looking at a result does not change the chat's saved branch."""
        self.open_chat(chat_id)
        if message := self.chat.messages.get(message_id or ""):
            self.conversation.look_at(message)
        return message

    def start_import(self, path: Path) -> None:
        from chatui.app.session.importing import RunningImport

        if self.importing:
            raise ChatuiError("An import is running. Wait for it, or stop it with Esc.")
        if not os.path.exists(path):  # noqa: PTH110 (pathlib raises for odd names)
            raise ChatuiError(f"There is no file or folder at {path}. Check the path.")
        self.importing = RunningImport(path)

    def rename_chat(self, chat_id: str, title: str) -> None:
        if not (title := one_line(title)):
            raise ChatuiError("A title cannot be empty.")
        if chat_id == self.chat.id:
            self.conversation.save_if_temporary()
        self.store.rename(chat_id, title)
        for conversation in self._conversations():
            if conversation.chat.id == chat_id:
                conversation.chat.title = title

    def delete_chat(self, chat_id: str) -> None:
        if chat_id == self.chat.id:
            self.open_chat(None)
        if conversation := self.background.get(chat_id):
            self.background.remove(chat_id)
            conversation.close()
        self.store.delete(chat_id)
        self.worker.erase_states(chat_id, self.settings.load_options().cache_dir)

    def keep_draft(self) -> None:
        self.conversation.outbox.keep()

    def save_now(self) -> None:
        for conversation in self._conversations():
            conversation.save()
        self.store.backlog.flush()

    def close(self, wait_s: float) -> bool:
        self.stop_serving()
        if self.importing:
            self.importing.monitor.cancel()
        for conversation in self._conversations():
            conversation.close()
        self.store.backlog.flush()
        self.toolbox.close()
        if self.slot.load:
            self.slot.load.job.monitor.cancel()
        return self.worker.close(0 if self.slot.load else wait_s)

    def _stop_in_view(self) -> None:
        """Messages that were waiting go back into the draft."""
        self.conversation.stop()
        if self.slot.load:
            self._drop_waiting()
            self.slot.give_up()

    def _reload_if_due(self) -> None:
        is_in_use = any(one.replies.is_busy for one in self._conversations()) or (self.sharing and self.sharing.active)
        if self.slot.awaits_reload and self.slot.name and not is_in_use:
            self.slot.open(self.slot.name)

    def _end_import(self) -> None:
        if not (self.importing and self.importing.outcome.done()):
            return
        outcome, self.importing = self.importing.outcome, None
        try:
            imported = outcome.result()
        except Cancelled:
            self.notes.tell("The import was stopped. Run it again for the rest; it makes no copies.")
        except ChatuiError as error:
            self.notes.fail(str(error))
        else:
            if len(imported.ids) == 1:
                self.open_chat(imported.ids[0])
            self.notes.tell(str(imported))

    def _show(self, chat: Chat, waiting: Conversation | None) -> None:
        self._leave_chat()
        self.background.remove(chat.id)
        self.conversation = waiting or self._new_conversation(chat)
        self.notes[:] = self.conversation.replies.notes
        self.conversation.replies.notes = self.notes

    def _conversations(self) -> list[Conversation]:
        return [self.conversation, *self.background]

    def _new_conversation(self, chat: Chat) -> Conversation:
        return Conversation(self.store, self.worker, self.slot, self.settings, self.toolbox, chat)

    def _leave_chat(self) -> None:
        """A chat without messages is in no list, and without a model nothing would ever answer."""
        left = self.conversation
        can_go_on = left.is_active and left.chat.messages and (self.slot.model or self.slot.load)
        if (can_go_on or left.replies.sweep) and not left.chat.is_temporary:
            left.save()
            self.background.add(left)
        else:
            left.close()
            self.worker.keep_state(left.chat.id)
        self.store.backlog.flush()

    def _tell_of_stopping(self, cause: str) -> None:
        """A reply in view shows by itself that it was stopped."""
        titles = [f"“{one_line(other.chat.title)}”" for other in self.background if other.replies.running]
        if titles:
            self.notes.tell(f"{cause} stopped the reply in {' and '.join(titles)}. The text so far is kept there.")

    def _drop_waiting(self) -> None:
        for conversation in self._conversations():
            conversation.drop_waiting()

    def _prepare_reply(self) -> None:
        """The chat's KV cache is read from disk while the user is still writing."""
        replies = self.conversation.replies
        if self.slot.model and self.chat.messages and not replies.running:
            with suppress(ChatuiError):  # The reply itself will tell of a schema that cannot be read.
                request = request_for(self.chat.branch(), self.settings, replies.values, self.toolbox.tools)
                self.worker.recall_state(request)
