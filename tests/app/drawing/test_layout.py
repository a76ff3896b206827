from hypothesis import given, settings
from hypothesis import strategies as st

from chatui.app.store.records import SettingChange
from chatui.app.tui.chatlog import marks
from chatui.app.tui.toolkit.markdown.stream import MarkdownRows, PlainRows
from chatui.app.tui.toolkit.rows import Span, width_of, wrap

PIECES = [
    *("word ", "猫", "🙂", "\n", "\n\n", "  ", "\t", "**", "`", "<b>", "\x1b", "\r\n", "[a](http://b)"),
    *("# ", "- ", "1. ", "   - ", "> ", "---\n", "| a | b |\n", "|-|-|\n", "```\n", "```python\n", "~~~\n", "x = 1\n"),
]
documents = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


def texts(rows):
    return ["".join(span.text for span in row).rstrip() for row in rows]


@settings(deadline=None, derandomize=True, max_examples=300, database=None)
@given(documents, st.integers(1, 5), st.integers(12, 60))
def test_streamed_text_looks_like_the_same_text_drawn_at_once(text, step, width):
    for kind in (MarkdownRows, PlainRows):
        growing = kind(width)
        for end in range(0, len(text), step):
            growing.update(text[:end])
        rows = growing.update(text)
        assert texts(rows) == texts(kind(width).update(text))
        assert all(width_of(row) <= width for row in rows)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("ab 猫é🙂\n", max_size=30), max_size=5), st.integers(2, 20))
def test_wrapping_fits_and_drops_only_white_space(parts, width):
    rows = wrap([Span(part, str(number)) for number, part in enumerate(parts)], width)
    assert all(width_of(row) <= width for row in rows)
    kept = [(letter, span.style) for row in rows for span in row for letter in span.text if letter != " "]
    assert kept == [(letter, str(number)) for number, part in enumerate(parts) for letter in part if letter.strip()]


def test_markdown_blocks():
    text = "# Title\n\nSee [docs](https://x.y).\n\n3. one\n   - inner\n4. two\n\n> quoted\n\n"
    text += "| a | n |\n|-|-:|\n| left | 7 |"
    assert texts(MarkdownRows(40).update(text)) == [
        *("Title", "", "See docs (https://x.y).", "", "3. one", "   • inner", "4. two", "", "│ quoted", ""),
        *("a      n", "────  ──", "left   7"),
    ]


def test_code_without_a_fence_keeps_its_indentation():
    text = "def f(n):\n    if n:\n        return 1"
    assert texts(MarkdownRows(40).update(text)) == text.split("\n")


def test_a_long_paragraph_keeps_its_markup_where_it_is_cut_into_pieces():
    rows = MarkdownRows(70).update("plain **two bold** and `a b` " * 200)
    assert " ".join(texts(rows)) == ("plain two bold and a b " * 200).strip()
    assert " ".join(span.text for row in rows for span in row if span.style == "bold") == ("two bold " * 200).strip()


def test_a_string_over_several_lines_keeps_its_colour_while_it_streams():
    text = '```python\ndef f():\n    """Doc\n    if for\n    more"""\n    return 1\n'
    growing = MarkdownRows(40)
    for end in range(len(text)):
        growing.update(text[:end])
    styles = {span.text.strip(): span.style for row in growing.update(text) for span in row}
    assert (styles["if for"], styles["return"]) == ("on-tint good", "on-tint second")


def test_a_mark_never_splits_markdown():
    text = "Some **bold** words\n\n```python\nprint(a, b)\n```\nend."
    plain = texts(MarkdownRows(40).update(text))
    for offset in range(len(text) - 1):
        marked = marks.with_placeholders(text, [SettingChange(0, offset, {})])
        shown = texts(map(marks.with_symbols, MarkdownRows(40).update(marked)))
        assert "".join(shown).count("◆") == 1
        assert [line.replace("◆", "") for line in shown] == plain
