from types import SimpleNamespace

from chatui.app.tui.launch import _report_lost


def test_a_draft_that_could_not_be_saved_is_printed_at_the_exit(capsys):
    store = SimpleNamespace(backlog=SimpleNamespace(fault="The disk is full."))
    _report_lost(["a chat", "the draft"], SimpleNamespace(store=store, draft="Dear all"))
    expected = "chatui: Not saved: a chat, the draft. The disk is full.\nThe draft was:\nDear all\n"
    assert capsys.readouterr() == ("", expected)
