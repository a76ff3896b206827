import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.text import sandbox
from chatui.engines.text.template import ChatTemplate, fallback_template, named_template, template_in_folder
from chatui.engines.text.tokenizer import FastTokenizer
from support.scripted import byte_backend, chat
from support.tiny_models import write_json

MESSAGES = chat("<b>é</b> & 'x'", " ok ", "more", system="Be brief")
DIALECT = """
{% set ns = namespace(count=0, self=1) %}
{{ bos_token }}{{ tools is none }}{{ documents is none }}{{ strftime_now('%%') }}{{ dict(b=1, a=2) | tojson }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set ns.count = ns.count + 2 ** 2 * 3 %}
    {% generation %}
  {{ loop.index ~ '/' ~ loop.length }} {{ message | tojson(indent=1) }} {{ loop.last }} {{ '-' * 3 }}
    {% endgeneration %}
    {% if loop.nextitem is defined and loop.revindex == 2 %}{% break %}{% endif %}
{% endfor %}
{% for key, value in messages[0].items() if key != 'role' %}{{ value.split(' ')[::-1] }}{% endfor %}
{% for item in missing %}{% else %}none{% endfor %}
{% macro down(n) %}{{ n }}{% if n %}{{ down(n - 1) }}{% endif %}{% endmacro %}{{ down(3) }}
{{ ns.count }}{{ add_generation_prompt }}
"""


def render(source):
    return ChatTemplate(source, "test").render(MESSAGES, {"bos_token": "<s>"})


def test_the_dialect_is_that_of_transformers():
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast(tokenizer_object=byte_backend(), bos_token="<s>")
    messages = [{"role": message.role, "content": message.content} for message in MESSAGES]
    expected = reference.apply_chat_template(
        messages, chat_template=DIALECT, tokenize=False, add_generation_prompt=True
    )
    assert render(DIALECT) == expected


@pytest.mark.parametrize(
    "source",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ namespace(_x=1) }}", "{% include 'x' %}"],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(ChatuiError, match="failed"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(40) }}",
        "{{ 'x' * 10 ** 10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' * 49000000 }}",
        "{{ 'x'.ljust(10 ** 11) }}",
        "{{ 'x' | center(100000000000) }}",
        "{{ '%99999999999s' % 'x' }}",
        "{{ '{:99999999999}'.format('x') }}",
        "{% set s = 'x' * 900000 %}{{ s | replace('x', s) }}",
        "{% set s = 'x' * 900000 %}{{ s.join(s) }}",
        "{% set s = 'x' * 900000 %}{{ [s] * 900000 }}",
        "{% set s = namespace(t='x') %}{% for _ in range(40) %}{% set s.t = s.t ~ s.t %}{% endfor %}",
    ],
)
def test_a_runaway_template_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    with pytest.raises(ChatuiError, match="was stopped"):
        render(source)


def test_llama3_has_its_published_layout():
    assert named_template("llama3").render(chat("hi"), {}) == (
        "<|start_header_id|>user<|end_header_id|>\n\nhi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    )


def test_plain_continues_the_text():
    assert named_template("plain").render(chat("One", " two.", "Three"), {}) == "One two.\n\nThree"


@pytest.mark.parametrize(
    ("markers", "name", "told"),
    [
        (["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], "llama3", "llama3"),
        (["<|im_start|>", "<|im_end|>"], "chatml", "chatml"),
        ([], "plain", "continues your text"),
    ],
)
def test_a_stand_in_template_follows_the_vocabulary_and_is_announced(markers, name, told):
    backend = type(byte_backend())(byte_backend().model)
    backend.add_special_tokens(markers)
    notices = []
    assert fallback_template(FastTokenizer(backend, {}), Monitor(notices.append)).name == name
    assert told in notices[0].text


def test_a_models_own_template_is_found_in_each_of_its_places(tmp_path):
    def found():
        return template_in_folder(tmp_path)[0]

    write_json(tmp_path / "chat_template.json", {"chat_template": "processor"})
    assert found() == "processor"
    named = [{"name": "tools", "template": "other"}, {"name": "default", "template": "config"}]
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": named})
    assert found() == "config"
    (tmp_path / "chat_template.jinja").write_text("file", encoding="utf-16")
    assert found() == "file"


def test_a_wrong_template_is_explained(tmp_path):
    (tmp_path / "bad.jinja").write_text("{% for %}")
    with pytest.raises(ChatuiError, match=r"bad\.jinja is not valid Jinja"):
        named_template(str(tmp_path / "bad.jinja"))
    for name in ("chatlm", "~nobody-here/x"):
        with pytest.raises(ChatuiError, match=r"no template named.*chatml"):
            named_template(name)
