"""Editing a conversation through the session alone. Each test reads the result back from the store."""

import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from chatui.app.config import Config
from chatui.app.session.attachments import Outgoing, prepare
from chatui.app.session.session import Session
from chatui.app.store import Store
from chatui.engines.core.errors import ChatuiError
from chatui.engines.worker import load_model
from support.mock_server import MockServer
from support.scripted import logits_for, scripted_model

PATIENCE_S = 120


@contextmanager
def open_session(*replies, model="scripted", loader=None, **details):
    with Store.open() as store:
        session = Session(store, Config(), {}, loader or (lambda name, *_: scripted_model(*replies, **details)))
        try:
            if model:
                session.use_model(model)
                finish(session)
            yield session
        finally:
            session.close(PATIENCE_S)


def tick_until(session, condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
        session.tick()


def finish(session):
    tick_until(session, lambda: not session.busy)


def say(session, *texts):
    for text in texts:
        session.conversation.submit(prepare(text))
        finish(session)
    return session.chat.branch()


def saved_chat(session):
    with Store.open() as store:
        return store.load(session.chat.id)


def saved(session):
    """The branch that a restart would open."""
    return [message.content for message in saved_chat(session).branch()]


def test_the_session_needs_no_textual():
    probe = "import sys, chatui.app.session.session; assert not {'textual', 'chatui.app.tui'} & set(sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", probe], check=True)


def test_an_edited_prompt_is_answered_in_a_new_branch():
    with open_session("one", "two") as session:
        prompt, _ = say(session, "a")
        session.conversation.edit(prompt, "b")
        finish(session)
        assert saved(session) == ["b", "two"]
        assert [(one.content, one.edited) for one in saved_chat(session).children(None)] == [("a", False), ("b", True)]


def test_an_edited_reply_is_saved_and_not_answered():
    with open_session("one") as session:
        _, reply = say(session, "a")
        session.conversation.edit(reply, "better")
        assert (session.busy, saved(session)) == (False, ["a", "better"])


def test_an_edit_keeps_an_attachment_whose_file_is_gone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("the notes")
    with open_session("one") as session:
        prompt, _ = say(session, f"read @{notes}")
        notes.unlink()
        edited = prepare(f"read @{notes} again", prompt.attachments)
        session.conversation.edit(prompt, edited.text, edited.attachments)
        assert [one.text for one in saved_chat(session).branch()[0].attachments] == ["the notes"]


def test_an_empty_edit_changes_nothing():
    with open_session("one") as session:
        prompt, _ = say(session, "a")
        with pytest.raises(ChatuiError, match="cannot be empty"):
            session.conversation.edit(prompt, " \n")
        assert len(session.chat.messages) == 2


def test_without_a_model_an_edited_prompt_is_only_saved():
    with open_session("one") as first:
        say(first, "a")
    with open_session(model=None) as session:
        session.open_chat(first.chat.id)
        session.conversation.edit(session.chat.branch()[0], "b")
        assert (session.busy, saved(session)) == (False, ["b"])


@pytest.mark.parametrize("index", [0, 1])
def test_a_retry_adds_a_sibling_and_the_chosen_branch_is_saved(index):
    with open_session("one", "two") as session:
        branch = say(session, "a")
        session.conversation.retry(branch[index])
        finish(session)
        assert saved(session) == ["a", "two"]
        session.conversation.switch_branch(branch[1])
        assert saved(session) == ["a", "one"]


def test_a_retry_loads_an_unloaded_model_again():
    with open_session("one") as session:
        prompt, _ = say(session, "a")
        session.unload_model()
        assert session.slot.model is None
        session.conversation.retry(prompt)
        finish(session)
        assert len(saved_chat(session).children(prompt.id)) == 2


def test_an_edited_reply_is_continued_from_its_text():
    with open_session("one", " and more") as session:
        _, reply = say(session, "a")
        session.conversation.edit(reply, "mine")
        session.conversation.continue_reply(session.chat.branch()[-1])
        finish(session)
        assert saved(session) == ["a", "mine and more"]


def test_a_branch_at_a_token_keeps_the_text_before_it():
    with open_session(["ab", logits_for({"c": 0, "x": -20}), "d"], "yz") as session:
        _, reply = say(session, "a")
        other = session.conversation.tokens(reply)[2].candidates[1]
        session.conversation.branch_at_token(reply, 2, other)
        finish(session)
        assert (reply.content, saved(session)) == ("abcd", ["a", "abxyz"])


def test_a_model_that_cannot_continue_is_not_asked_to():
    with MockServer() as server, open_session(model=server.url, loader=load_model) as session:
        _, reply = say(session, "hi")
        with pytest.raises(ChatuiError, match="cannot continue"):
            session.conversation.continue_reply(reply)
        assert (session.busy, len(server.bodies)) == (False, 1)


def test_deletions_are_saved_and_undone_in_reverse_order():
    with open_session("one", "two") as session:
        first, *_ = say(session, "a", "b")
        assert not session.conversation.undo_delete()
        session.conversation.delete(first)
        assert saved(session) == ["b", "two"]
        session.conversation.delete(session.chat.branch()[-1])
        assert saved(session) == ["b"]
        assert session.conversation.undo_delete()
        assert saved(session) == ["b", "two"]
        assert session.conversation.undo_delete()
        assert saved(session) == ["a", "one", "b", "two"]


def test_a_deletion_at_the_end_can_be_undone_after_a_restart():
    with open_session("one") as first:
        first.conversation.delete(say(first, "a")[-1])
    with open_session(model=None) as session:
        session.open_chat(first.chat.id)
        assert session.conversation.undo_delete()
        assert saved(session) == ["a", "one"]


@pytest.mark.parametrize("change", ["delete", "switch_branch"])
def test_a_change_stops_the_running_reply_and_saves_its_text(change):
    with open_session("a long reply", gated=True) as session:
        session.conversation.submit(Outgoing("a", ()))
        reply, engine = session.reply.message, session.slot.model.engine
        engine.allow(3)
        tick_until(session, lambda: reply.content == "a l")
        getattr(session.conversation, change)(reply)
        engine.allow_all()
        stored = saved_chat(session).messages[reply.id]
        assert (session.reply, stored.content, stored.generation.ending) == (None, "a l", "cancelled")


def test_a_search_result_is_shown_without_changing_the_saved_branch():
    with open_session("one", "two") as session:
        prompt, reply = say(session, "a")
        session.conversation.retry(prompt)
        finish(session)
        chat_id = session.chat.id
        session.open_chat(None)
        found = session.open_message(chat_id, reply.id)
        assert (found.content, session.chat.current, saved(session)) == ("one", reply.id, ["a", "two"])


def test_a_title_is_saved_as_one_line_and_may_not_be_empty():
    with open_session("one") as session:
        say(session, "a")
        session.rename_chat(session.chat.id, " two\nlines ")
        with pytest.raises(ChatuiError, match="cannot be empty"):
            session.rename_chat(session.chat.id, " ")
        assert session.chat.title == saved_chat(session).title == "two lines"


def test_a_preset_brings_back_the_system_prompt_and_the_sampling():
    with open_session("one") as session:
        say(session, "a")
        session.change_settings({"system": "Be brief.", "temperature": 0.25})
        session.save_preset("brief")
        session.change_settings({"system": "", "temperature": 1.0})
        session.apply_preset("brief")
        assert (saved_chat(session).system, session.setting("temperature")) == ("Be brief.", 0.25)
        with pytest.raises(ChatuiError, match="no preset 'other'"):
            session.apply_preset("other")
