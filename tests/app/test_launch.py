from types import SimpleNamespace

from chatui.app.tui.launch import _report_lost


def test_a_draft_that_could_not_be_saved_is_printed_at_the_exit(capsys):
    drafts = [SimpleNamespace(text="Dear all"), SimpleNamespace(text="In another chat")]
    store = SimpleNamespace(backlog=SimpleNamespace(fault="The disk is full."), unsaved_drafts=drafts)
    _report_lost(["a chat", "the draft"], SimpleNamespace(store=store, draft="Dear all"))
    expected = "chatui: Not saved: a chat, the draft. The disk is full.\nThe draft was:\nDear all\n"
    expected += "The draft was:\nIn another chat\n"
    assert capsys.readouterr() == ("", expected)
