"""What every engine must do, on the two that other libraries compute for."""

import json
import re
import threading

import pytest
import torch
import transformers

from chatui.engines import ChatuiError, Control, Request, Sampling
from chatui.engines.core.events import Token
from support.families import CASES, random_ids, relative_error, save_case, true_logits
from support.gguf_conversion import convert
from support.gguf_files import convert_case, need_llama_cpp, smollm_vocabulary_keys, write_gguf
from support.loaded import loaded
from support.scripted import chat, generate

GREEDY = Sampling(temperature=0, max_tokens=6)
PROSE = "The river runs past the old house, and in spring it floods the lower garden, where the children keep a boat."
# The cases use options that no published model has, and that mlx-lm lacks.
AS_PUBLISHED = {"gemma3": {"attention_bias": False, "final_logit_softcapping": None}, "lfm2": {"conv_bias": False}}


def need(engine):
    return need_llama_cpp() if engine == "llama.cpp" else pytest.importorskip("mlx_lm", reason="MLX is not installed")


@pytest.fixture(scope="module")
def smollm(smollm_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)


@pytest.fixture(scope="module", params=["mlx", "llama.cpp"])
def model(request, smollm, smollm_folder, tmp_path_factory):
    need(request.param)
    path, folder = smollm_folder, tmp_path_factory.mktemp("outside")
    if request.param == "llama.cpp":
        keys, tensors = convert(smollm, smollm.config.to_dict(), "llama")
        template = json.loads((path / "tokenizer_config.json").read_text())["chat_template"]
        keys |= smollm_vocabulary_keys(path) | {"tokenizer.chat_template": template, "tokenizer.ggml.eos_token_id": 2}
        path = write_gguf(folder / "smollm.gguf", keys, tensors)
    with loaded(path, engine=request.param, context=512, cache_dir=folder) as opened:
        assert opened.info.engine == request.param
        yield opened


def open_case(engine, case, folder, **options):
    need(engine)
    if engine == "mlx":
        module = save_case(folder, case, **AS_PUBLISHED.get(case, {}))
        return module, loaded(folder, engine=engine, **options)
    module, keys, tensors = convert_case(folder, case)
    return module, loaded(write_gguf(folder / "model.gguf", keys, tensors), engine=engine, **options)


def divergence(model, smollm):
    ids = model.tokenizer.encode(PROSE)
    model.engine.rewind(0)
    found, expected = (
        torch.tensor(logits).log_softmax(-1) for logits in (model.engine.feed(ids, "all"), true_logits(smollm, ids))
    )
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def test_smollm2_is_close_to_float32(model, smollm):
    assert divergence(model, smollm) < 0.02


def test_mlx_quantizes_original_safetensors(smollm, smollm_folder):
    need("mlx")
    with loaded(smollm_folder, engine="mlx", quant="int8") as int8:
        assert int8.info.quant == "int8" and int8.info.weight_bytes < 0.3 * 4 * smollm.num_parameters()
        assert 0 < divergence(int8, smollm) < 0.02


def test_a_reply_has_alternatives_and_the_next_turn_reuses_it(model):
    events = generate(model, "What is the capital of France?", Sampling(temperature=0, max_tokens=12), top_logprobs=3)
    assert "Paris" in events[-1].text
    assert all(len(event.top_logprobs) == 3 for event in events if isinstance(event, Token))
    again = generate(model, chat("What is the capital of France?", events[-1].text, "And of Italy?"), GREEDY)
    assert again[0].reused_tokens > len(events[-1].prompt_token_ids)


def test_a_stopped_reply_continues_as_if_it_had_not_stopped(model):
    whole, control = generate(model, "Name three rivers.", GREEDY)[-1], Control(GREEDY)
    for event in model.generate(Request(messages=chat("Name three rivers.")), control):
        if isinstance(event, Token) and event.id == whole.token_ids[1]:
            control.cancelled = True
    assert event.finish_reason == "cancelled" and 0 < len(event.token_ids) < len(whole.token_ids)
    rest = generate(model, "Name three rivers.", GREEDY, resume_ids=event.token_ids)[-1]
    assert rest.text.startswith(whole.text)


def test_a_grammar_holds(model):
    reply = generate(model, "Say hello.", Sampling(seed=1, max_tokens=20), regex=r"\d{3}-[xyz]")[-1]
    assert re.fullmatch(r"\d{3}-[xyz]", reply.text)


@pytest.mark.parametrize("engine", ["mlx", "llama.cpp"])
@pytest.mark.parametrize("case", ["llama", "gemma3", "lfm2", "qwen3_next"])
def test_chunks_steps_and_going_back_match_one_forward_pass(engine, case, tmp_path):
    module, model = open_case(engine, case, tmp_path)
    ids, engine, tolerance = random_ids(60), model.engine, 2e-4 if engine == "mlx" else 2e-2  # A float16 KV cache.
    expected = true_logits(module, ids)
    assert len(engine.feed(ids[:10], "none")) == 0
    assert relative_error(engine.feed(ids[10:20], "all"), expected[10:20]) < tolerance
    assert relative_error(engine.feed(ids[20:45], "last"), expected[44:45]) < tolerance
    for length, least in ((45, 20), (44, 20), (5, 0)):
        engine.feed([99] * 14, "none")
        reached = engine.rewind(length)
        assert (length if case == "llama" else least) <= reached <= length
        assert relative_error(engine.feed(ids[reached:46], "all"), expected[reached:46]) < tolerance
    model.close()


@pytest.mark.parametrize("case", CASES)
def test_mlx_gives_transformers_logits_or_refuses(case, tmp_path):
    """mlx-lm passes over the settings that it does not know, such as a RoPE base in transformers 5's form."""
    need("mlx")
    module, ids = save_case(tmp_path, case, attention_bias=False), random_ids(45)
    try:
        model = loaded(tmp_path, engine="mlx")
    except ChatuiError as error:
        assert "--engine" in str(error) and case not in ("llama", "llama3", "smollm3", "granite", "olmo3", "glm4_moe")
    else:
        with model:  # It has a fixed epsilon in GLM's latent norms.
            assert relative_error(model.engine.feed(ids, "all"), true_logits(module, ids)) < 3e-3


@pytest.mark.parametrize("engine", ["mlx", "llama.cpp"])
def test_closing_from_another_thread_ends_the_reply(engine, tmp_path):
    _, model = open_case(engine, "llama", tmp_path)
    events = model.generate(Request(messages=chat("hi"), ignore_eos=True), Control(Sampling(max_tokens=400)))
    next(event for event in events if isinstance(event, Token))
    closer = threading.Thread(target=model.close)
    closer.start()
    closer.join()
    assert list(events)[-1].finish_reason == "cancelled"
    with pytest.raises(ChatuiError, match="closed"):
        generate(model)
