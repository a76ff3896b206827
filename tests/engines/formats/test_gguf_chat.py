"""What a GGUF file, and Ollama's files beside it, say about chatting."""

import hashlib
import json
import subprocess
import sys

import pytest

from chatui.engines.core.contract import ModelSource
from chatui.engines.core.messages import Message, Request
from chatui.engines.core.options import TEMPLATES
from chatui.engines.core.progress import Monitor, Notice
from chatui.engines.formats.gguf.files import choose_gguf
from chatui.engines.formats.gguf.ollama import OllamaSettings, read_ollama_settings
from chatui.engines.loader import load
from chatui.engines.models.checkpoints import family_template
from chatui.engines.models.families import FAMILIES
from chatui.engines.sources.model_files import files_at
from chatui.engines.text.template import ChatTemplate, named_template
from support.gguf_files import Types, convert_case, smollm_vocabulary_keys, vocabulary_keys, write_gguf
from support.scripted import END, START, TURN_START
from support.tiny_models import sentencepiece_backend, write_json

HELLO = Request(messages=(Message("user", "Hi"),))
TEXT = "Hello  world, it's 12345 o'clock!\n\n\tdef f(x):   42\n猫🙂é  "


@pytest.fixture
def llama(tmp_path):
    _, keys, tensors = convert_case(tmp_path / "source", "llama")
    return lambda path, **more: write_gguf(path, keys | more, tensors, Types.Q8_0)


def test_a_byte_level_vocabulary_gives_the_ids_of_its_tokenizer_json(smollm_folder, tmp_path):
    path = write_gguf(
        tmp_path / "m.gguf", {"general.architecture": "llama"} | smollm_vocabulary_keys(smollm_folder), {}
    )
    expected = files_at(smollm_folder).tokenizer.encode_markup(f"<|im_start|>{TEXT}")
    for _ in ("converted", "cached"):
        tokenizer = files_at(path).tokenizer
        assert tokenizer.encode_markup(f"<|im_start|>{TEXT}") == expected
        assert (tokenizer.decode(expected), tokenizer.start_ids) == (f"<|im_start|>{TEXT}", [])


def test_a_sentencepiece_vocabulary_merges_by_score(tmp_path):
    backend = sentencepiece_backend()
    tokens = sorted(backend.get_vocab(), key=backend.get_vocab().get)
    types = [6] * 256 + [3] * 3 + [1] * (len(tokens) - 259)
    scores = [-float(index) for index in range(len(tokens))]
    keys = {"model": "llama", "tokens": tokens, "token_type": types, "scores": scores, "bos_token_id": 256}
    keys = {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write_gguf(tmp_path / "m.gguf", keys, {})
    tokenizer, text = files_at(path).tokenizer, "red green   blue猫"
    assert tokenizer.start_ids + tokenizer.encode(text) == backend.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text


def with_vocabulary(path, architecture, **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return files_at(write_gguf(path, {"general.architecture": architecture} | keys, {})).tokenizer


def test_ollamas_gemma4_ranks_by_its_merges_and_starts_with_bos(tmp_path):
    tokens = ["<bos>", "a", "b", "c", "ab", "bc"]
    keys = {"tokens": tokens, "token_type": [3, 1, 1, 1, 1, 1], "merges": ["a b", "b c"], "bos_token_id": 0}
    keys |= {"model": "llama", "pre": "gemma4", "scores": [0.0, 1.0, 2.0, 3.0, 4.0, 5.0], "add_bos_token": False}
    tokenizer = with_vocabulary(tmp_path / "m.gguf", "gemma4", **keys)
    assert tokenizer.start_ids + tokenizer.encode("abc") == [0, 4, 3]


@pytest.mark.parametrize(
    ("architecture", "pre", "pieces"),
    [("mistral3", "default", ["(a", "1", "2"]), ("llama", None, ["(a", "12"]), ("gptoss", "default", ["(a", "12"])],
)
def test_ollamas_files_imply_their_pre_tokenizer(architecture, pre, pieces, tmp_path):
    tokens = ["<|start_header_id|>", "(", "a", "1", "2", "(a", "12"]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": [3] + [1] * 6, "merges": ["( a", "1 2"]}
    tokenizer = with_vocabulary(tmp_path / "m.gguf", architecture, **keys)
    assert [tokens[index] for index in tokenizer.encode("(a12")] == pieces


def test_template_end_tokens_and_sampling_come_from_the_file(llama, tmp_path):
    settings = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}!",
        "tokenizer.ggml.bos_token_id": START,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.eot_token_id": 2,
        "tokenizer.ggml.eos_token_ids": [3, 4],
        "tokenizer.ggml.pre": "novel",
        "general.sampling.temp": 0.3,
        "general.sampling.top_k": 7,
    }
    events = []
    with load(str(llama(tmp_path / "m.gguf", **settings)), monitor=Monitor(events.append)) as model:
        assert model.prompt(HELLO).ids == (START, *b"Hi!")
        assert model.end_ids == {1, 2, 3, 4, END}
        assert (model.defaults.temperature, model.defaults.top_k) == (0.3, 7)
    assert ["(novel)" in event.text for event in events if isinstance(event, Notice)] == [True]


@pytest.mark.parametrize(
    ("architecture", "controls", "expected"),
    [
        ("llama", ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], "llama3"),
        ("llama", [], "mistral"),
        ("gemma3", ["<start_of_turn>", "<end_of_turn>"], "gemma"),
        ("phi3", ["<|im_start|>", "<|im_end|>"], "chatml"),
        ("granite", ["<|im_start|>", "<|im_end|>", "<|start_of_role|>", "<|end_of_role|>"], "granite"),
        ("olmo2", [], "olmo"),
    ],
)
def test_a_file_without_a_template_gets_its_familys(architecture, controls, expected, tmp_path):
    keys = vocabulary_keys() | {"general.architecture": architecture}
    keys["tokenizer.ggml.tokens"][256:], keys["tokenizer.ggml.token_type"][256:] = controls, [3] * len(controls)
    files, notices = files_at(write_gguf(tmp_path / "m.gguf", keys, {})), []
    assert files.chat_template(Monitor(notices.append), family_template(files)).name == expected
    assert expected in notices[0].text


RENDERED = {
    "mistral": "[INST] S\n\nU [/INST]A</s>[INST] V [/INST]",
    "gemma": "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
    "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
    "gemma4": "<|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\nA<turn|>\n"
    "<|turn>user\nV<turn|>\n<|turn>model\n",
    "phi3": "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n<|user|>\nV<|end|>\n<|assistant|>\n",
    "granite": "<|start_of_role|>system<|end_of_role|>S<|end_of_text|>\n<|start_of_role|>user<|end_of_role|>U"
    "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>A<|end_of_text|>\n<|start_of_role|>user<|end_of_role|>V"
    "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
    "olmo": "<s><|system|>\nS\n<|user|>\nU\n<|assistant|>\nA</s>\n<|user|>\nV\n<|assistant|>\n",
    "bitnet": "System: S<|eot_id|>User: U<|eot_id|>Assistant: A<|eot_id|>User: V<|eot_id|>Assistant: ",
}


@pytest.mark.parametrize("name", RENDERED)
def test_fallback_templates(name):
    chat = [Message("system", "S"), Message("user", "U"), Message("assistant", "A"), Message("user", "V")]
    assert named_template(name).render(chat, {"bos_token": "<s>", "eos_token": "</s>"}) == RENDERED[name]


def test_every_family_has_a_fallback_template():
    assert {family.template for family in FAMILIES.values()} <= set(TEMPLATES) - {"plain"}


def add_to_ollama(root, name, weights, **texts):
    def layer(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (root / "blobs").mkdir(parents=True, exist_ok=True)
        (root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    layers = [layer("model", weights.read_bytes()), *(layer(kind, text.encode()) for kind, text in texts.items())]
    write_json(root / "manifests/registry.ollama.ai/library" / name.replace(":", "/"), {"layers": layers})
    return root / "blobs" / layers[0]["digest"].replace(":", "-")


def test_ollamas_system_prompt_and_parameters_apply(llama, tmp_path, monkeypatch):
    parameters = {
        "temperature": 0.2,
        "repeat_penalty": 1.3,
        "num_predict": -1,
        "num_ctx": 128,
        "stop": ["<|im_start|>", "USER:"],
    }
    root, weights = tmp_path / "ollama", llama(tmp_path / "m.gguf")
    blob = add_to_ollama(
        root, "pirate:latest", weights, system="Arr.", params=json.dumps(parameters), template="{{ .Prompt }}"
    )
    with load(str(blob)) as model:
        assert model.prompt(HELLO).text.startswith("<|im_start|>system\nArr.<|im_end|>\n<|im_start|>user\nHi")
        assert "Arr" not in model.prompt(Request(messages=(Message("system", "Be brief"), *HELLO.messages))).text
        assert (model.defaults.temperature, model.defaults.repetition_penalty, model.defaults.max_tokens) == (
            0.2,
            1.3,
            None,
        )
        assert (model.info.context, model.template.stops) == (128, ("USER:",))
        assert TURN_START in model.end_ids

    add_to_ollama(root, "butler:7b", weights, system="Sir.")
    monkeypatch.setenv("OLLAMA_MODELS", str(root))
    for name, system in (("butler:7b", "Sir."), ("pirate", "Arr.")):
        with load(name) as model:
            assert model.template.system == system
    assert read_ollama_settings(ModelSource(str(blob), blob)) == OllamaSettings()


@pytest.mark.parametrize(
    "source",
    ["{{ raise_exception('no') if m.role == 'system' else m.content }}", "{{ m.content if m.role == 'user' }}"],
)
def test_a_preset_system_prompt_reaches_a_template_without_that_role(source):
    template = ChatTemplate(f"{{% for m in messages %}}{source}{{% endfor %}}", "strict", system="Arr.")
    assert template.render(HELLO.messages, {}) == "Arr.\n\nHi"


def test_a_gguf_file_loads_without_torch_or_transformers(llama, tmp_path):
    script = (
        "import sys; from chatui.engines import LoadOptions, load;"
        "load(sys.argv[1], LoadOptions(device='cpu')).close();"
        "print(sorted({'torch', 'transformers', 'gguf'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-P", "-c", script, llama(tmp_path / "m.gguf")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "Q4_K_M/m-Q4_K_M-00001-of-00002.gguf"),
        ("q8_0", "m.Q8_0.gguf"),
        ("F16", "m-f16.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("m-bf16.gguf", "m-bf16.gguf"),
        ("Q4_K", None),
    ],
)
def test_choosing_among_a_repositorys_files(tag, expected):
    names = ["README.md", "mmproj-F16.gguf", "m-bf16.gguf", "m-f16.gguf", "m.Q8_0.gguf", "m-UD-Q4_K_XL.gguf"]
    names += [f"Q4_K_M/m-Q4_K_M-0000{part}-of-00002.gguf" for part in (2, 1)]
    assert choose_gguf(names, tag) == expected
