"""What the model wrote is what the reader sees: on the screen, while it streams, and in the HTML page."""

import os
import random
import re
import unicodedata
from html.parser import HTMLParser

import pytest

from chatui.app.markdown import highlighting
from chatui.app.markdown.latex import as_unicode
from chatui.app.store.chat import Chat
from chatui.app.store.records import ChatMessage
from chatui.app.transcripts import html_format
from chatui.app.tui.toolkit.markdown.stream import MarkdownRows

REPLIES = int(os.environ.get("REPLIES", 400))
AS_WRITTEN = [
    *("17*3*2 = 102", "3*4*5", "2**3**2", "(a+b)*(c+d)*(e)", "π*r*r", "长*宽*高", "x*-1*y", "2 *3* 4", "a^*b^*"),
    *("__init__.py", "__name__", "_private_var_", "_x_.py", "f(*args,**kwargs)", "a~~b~~c", "/* note */"),
    *("*.py,*.txt", "src/**/*.py", "**/*.py", "**/build/**", r"C:\Users\_temp\*.txt", r"\\server\share", r"a\.b\+c"),
    *("handlers[0](event)", "Vec<std::string>", "<think>", "&lt;", '[t](http://b "title")', r"s/\(a*\)/\1/", r"\[1\]"),
    *("$5 and $10", "$5-$10", "costs $5, or 10$.", "$HOME/$USER", "$PATH:$(pwd)", "US$5 or A$ 7", "$$ to $$$"),
    *(r"$\foo{a*b*c}$", r"\(x_1 \over y_1\)"),
]
MARKUP = [
    *("*", "**", "***", "_", "__", "~~", "`", "``", "$", "$$", "\\(", "\\)", "\\[", "\\]", "\\", "\\\\", "^", "{", "}"),
    *(
        "[",
        "]",
        "(",
        ")",
        "](http://x.y/",
        "](",
        ' "',
        '")',
        "![",
        "<",
        ">",
        "<http://x.y/",
        "<br>",
        "<!--",
        "-->",
        "&",
    ),
    *("|", "\\|", "%", "#", ":", "=", "\\frac", "\\text{", "\\sqrt[", "\\begin{cases}", "\\end{cases}", "。", "\t"),
    *(" ", " ", " ", " ", "\n", "\n", "\n\n", "\n  ", "\n    ", "\n# ", "\n- ", "\n+ ", "\n7. ", "\n> ", "\n  - "),
    *("\n```", "\n```c ", "\n~~~", "\n$$\n", "\n\\[\n", "\n---\n", "\n===\n", "\n|a|b|\n|-|-|\n|", "\n[1]: "),
    *("> " * 25, "- " * 12, "*a " * 40, "[" * 70),
]


class Page(HTMLParser):
    def __init__(self, reply):
        super().__init__()
        self.text, self.addresses, self.tags = "", "", []
        chat = Chat(title="A title")
        chat.add(ChatMessage(role="assistant", content=reply))
        self.feed(html_format.write(chat).partition("</h2>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += dict(attributes).get("href", "")

    def handle_data(self, text):
        self.text += text


def lines_of(rows):
    return ["".join(span.text for span in row).rstrip() for row in rows]


def screen(reply, width=100):
    return lines_of(MarkdownRows(width).update(reply))


def streamed(reply, width=100):
    growing = MarkdownRows(width)
    return [lines_of(growing.update(reply[:end])) for end in range(len(reply) + 1)][-1]


def everywhere(reply):
    return "\n".join(screen(reply)), "\n".join(streamed(reply)), Page(reply).text


def styled(reply, style):
    return [span.text for row in MarkdownRows(100).update(reply) for span in row if style in span.style]


def generated_reply(chance):
    """Each word is a letter and three digits, and stands once."""
    words = (f"w{number}" for number in range(100, 1000))
    return "".join(
        next(words) if chance.random() < 0.4 else chance.choice(MARKUP) for _ in range(chance.randint(1, 60))
    )


def missing(reply, shown):
    letters = re.sub(r"[^w\d]", "", unicodedata.normalize("NFKC", shown))  # A formula may raise or bracket a part.
    return [word for word in re.findall(r"w\d{3}", reply) if word not in letters]


def test_no_word_of_a_generated_reply_goes_missing():
    for seed in range(REPLIES):
        chance = random.Random(seed)
        reply = generated_reply(chance)
        page, width = Page(reply), chance.choice([24, 80, 200])
        assert missing(reply, page.text + page.addresses) == [], reply
        if "|-|" in reply:
            width = 2000  # A word that wraps within its cell would have the next cell's text inside it.
        growing, end = MarkdownRows(width), 0
        while end < len(reply):
            end += chance.randint(1, 30)
            rows = lines_of(growing.update(reply[:end]))
            assert missing(reply[:end], "".join(rows)) == [], reply[:end]
        assert "\n".join(rows).rstrip() == "\n".join(screen(reply, width)).rstrip(), reply


@pytest.mark.parametrize("text", AS_WRITTEN)
@pytest.mark.parametrize(
    "around", ["{}", "So {} and {}, *really*.", "- **Step**: {}", "> {}", "|a|\n|-|\n|{}|", "## {}"]
)
def test_sums_names_paths_and_prices_stay_as_written(text, around):
    for shown in everywhere(around.replace("{}", text)):
        assert shown.count(text) == around.count("{}")


@pytest.mark.parametrize(
    ("reply", "lines"),
    [
        ("12\n+ 30\n- 2", ["12", "+ 30", "- 2"]),
        (">>> print(1)\n>= 5", [">>> print(1)", ">= 5"]),
        ("# Press #", ["Press #"]),
        ("x\n=\ny", ["x", "=", "y"]),
        ("*", ["*"]),
        ("+ added", ["+ added"]),
        ("3. three\n7. seven\n7. again", ["3. three", "7. seven", "7. again"]),
        ("```python title=main.py\nx\n```", ["python title=main.py"]),
        ("|a|b|\n|-|-|\n|`x|y`|1|\n|$|x|$|2|\n|p|q|surplus|", ["x|y", "|x|", "q|surplus"]),
        (r"\*not emphasis\* and \$5", ["*not emphasis* and $5"]),
    ],
)
def test_signs_numbers_and_cells_stay(reply, lines):
    for shown in everywhere(reply):
        assert [line for line in lines if line not in shown] == []


def test_real_emphasis_is_still_rendered():
    reply = '*a* **b** ***c*** _d_ __e f__ (*g*) "**h**" **Note:**i **5**th **j**/**k** **.env** ~~l~~'
    assert screen(reply) == ['a b c d e f (g) "h" Note:i 5th j/k .env l']
    assert styled(reply, "bold") == ["b", "c", "e f", "h", "Note:", "5", "j", "k", ".env"]
    assert (styled(reply, "italic"), styled(reply, "strike")) == (["a", "c", "d", "g"], ["l"])


def test_bold_beside_chinese_japanese_and_korean():
    reply = "- **材料：**面粉和水\n- これは**「発酵」**と呼ばれます\n- **효모(yeast)**는 필요합니다\n- 先**揉面**再等待"
    assert styled(reply, "bold") == ["材料：", "「発酵」", "효모(yeast)", "揉面"]
    assert Page(reply).tags.count("strong") == 4


def test_a_line_break_in_a_cell():
    reply = "|a|b|\n|-|-|\n|one<br>two<BR/>three|`<br>`|"
    assert screen(reply)[2:] == ["one    <br>", "two", "three"]
    assert Page(reply).tags.count("br") == 2


@pytest.mark.parametrize("width", [14, 100])
def test_deep_lists_and_quotes_show_all_of_it(width):
    items = "".join(f"{'    ' * depth}{depth + 70}. i{depth}x\n" for depth in range(20))
    reply = f"{items}\nafter\n\n{'> ' * 40}deep\n\n{'>' * 200} deeper\n\nend"
    wanted = [*(f"{depth + 70}.i{depth}x" for depth in range(20)), "after", "deep", "deeper", "end"]
    for shown in ("".join(screen(reply, width)), Page(reply).text):
        assert [word for word in wanted if word not in re.sub(r"[\s│]", "", shown)] == []


def test_maths_in_all_four_delimiters():
    reply = (
        "The speed is \\(v = 12\\,\\text{km/h}\\) and the set is $S = \\{1, 2\\}$.\n\n"
        "\\[\nM = \\begin{pmatrix} 1 & 2 \\\\ 3 & 4 \\end{pmatrix}\n\\]\n\n"
        "Conjugates: $a^*b^*$, at $5 each:\n$$\nx^2\n- y\n=\n0\n$$\nor $ z_1 $ and $$\\pi$$."
    )
    lines = ["The speed is v = 12 km/h and the set is S = {1, 2}.", "M = (1, 2; 3, 4)"]
    lines += ["Conjugates: a^*b^*, at $5 each:", "x² - y = 0", "or z₁ and π."]
    for shown in everywhere(reply):
        assert [line for line in shown.split("\n") if line] == lines


@pytest.mark.parametrize(
    ("latex", "text"),
    [
        (r"x = \frac{-b \pm \sqrt{b^2-4ac}}{2a}", "x = (-b ± √(b²-4ac))/(2a)"),
        (r"\sum_{i=1}^{n} i^2", "∑ᵢ₌₁ⁿ i²"),
        (r"e^{i\pi}+1", "e^(iπ)+1"),
        (r"\frac{1}{2}x + \frac{a}{b}^2 + 3 \div \frac12", "(1/2)x + (a/b)² + 3 ÷ (1/2)"),
        (r"2\frac{1}{2} \text{ cups}", "2 1/2 cups"),
        (r"\sqrt{2}x + 2\sqrt[3]{x+1}", "(√2)x + 2 ³√(x+1)"),
        (r"x^10 + 90^\circ + \log_2 n", "x^10 + 90° + log₂ n"),
        (r"50% \text{ of } \$5 \not\in \mathbb{R}", "50% of $5 ∉ ℝ"),
        (r"\begin{aligned} a &= b \\[2pt] &= \boxed{3} \end{aligned}", "a = b\n= ⟦3⟧"),
        (r"\begin{cases} 1 & x>0 \\ 0 & \text{else} \end{cases}", "{ 1, x>0; 0, else }"),
        (r"\left. f \right|_0 \binom{n}{k}", "f |₀ C(n, k)"),
        *((latex, None) for latex in (r"\cancel{3}", r"\frac{a}", "x}", "x^", r"\hat{ab}", "{" * 900 + "}" * 900)),
    ],
)
def test_a_formula_keeps_its_meaning_or_is_not_set(latex, text):
    assert as_unicode(latex) == text


def test_a_lexer_is_given_little_at_once_and_each_line_about_once(monkeypatch):
    given, lexed = [], highlighting._lexed
    monkeypatch.setattr(highlighting, "_lexed", lambda lines, name: given.append(len(lines)) or lexed(lines, name))
    reply = "```c\nint x;" + "\n" * 8000 + "return 1;\n```"
    assert styled(reply, "second") == ["int", "return"]
    assert max(given) <= 150
    assert sum(given) < 8200
    given.clear()
    assert "return 1;" in Page(reply).text
    assert max(given) <= 150


def test_a_string_keeps_its_colour_across_the_lexer_s_portions():
    reply = "```python\n" + "x = 1\n" * 147 + '"""a\nif\nif\nif\nif\n"""\n```'
    assert styled(reply, "good").count("if") == 4
