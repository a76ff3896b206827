"""Whole replies of real models, against transformers and against themselves."""

import pytest
import tokenizers
import torch
import transformers

from chatui.engines import LoadOptions, Sampling, load
from chatui.engines.core.events import Token
from support.scripted import chat, generate

GREEDY = Sampling(temperature=0, max_tokens=64)
CODE = "def area(width, height):\n    total = width * height\n    print('The area is', total)\n    return total\n"


def transformers_greedy(folder, ids):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.set_num_threads(1)  # torch's threads crawl on a busy machine.
    prompt = torch.tensor([ids])
    mask = torch.ones_like(prompt)  # Otherwise the end-of-turn tokens are taken for padding.
    output = module.generate(prompt, attention_mask=mask, do_sample=False, max_new_tokens=64, eos_token_id=None)
    return tuple(output[0, len(ids) :].tolist())


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


def test_prompt_ids_and_greedy_tokens_equal_the_references(smollm_folder):
    messages = chat("Hi é🙂", "Hello!", "Tell a long story about  42 cats.", system="Be vivid")
    rendered = transformers.AutoTokenizer.from_pretrained(smollm_folder).apply_chat_template(
        [{"role": message.role, "content": message.content} for message in messages],
        tokenize=False,
        add_generation_prompt=True,
    )
    own = tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    ids = own.encode(rendered, add_special_tokens=False).ids
    with load(str(smollm_folder), LoadOptions(quant="none", bf16=False)) as model:
        reply = generate(model, messages, GREEDY, ignore_eos=True)[-1]
        assert model.info.engine == "native"
        assert model.tokenizer.decode(reply.prompt_token_ids) == rendered
    assert reply.prompt_token_ids == tuple(ids)
    assert reply.token_ids == transformers_greedy(smollm_folder, ids)


def test_one_seed_gives_one_reply(smollm_folder, cache_dir):
    def reply(model, **request):
        sampling = Sampling(temperature=0.8, top_p=0.95, seed=5, max_tokens=48)
        events = generate(model, f"Repeat this code:\n{CODE * 2}", sampling, top_logprobs=2, ignore_eos=True, **request)
        return events[0].reused_tokens, [event for event in events if isinstance(event, Token)]

    with load(str(smollm_folder), LoadOptions(device="cpu", threads=2, cache_dir=cache_dir)) as model:
        (cold_reuse, cold), (warm_reuse, warm) = reply(model, speculate=False), reply(model)
    with load(str(smollm_folder), LoadOptions(device="cpu", threads=1, cache_dir=cache_dir)) as model:
        _, single = reply(model)
    assert cold_reuse == 0 < warm_reuse
    assert cold == warm == single


def test_distilgpt2_continues_text_as_transformers_does(distilgpt2_folder):
    with load(str(distilgpt2_folder), LoadOptions(bf16=False, threads=1)) as model:
        reply = generate(model, "The capital of France", GREEDY, ignore_eos=True)[-1]
        assert (model.info.engine, model.info.context) == ("transformers", 1024)
    assert reply.prompt_token_ids == (464, 3139, 286, 4881)
    assert reply.token_ids == transformers_greedy(distilgpt2_folder, reply.prompt_token_ids)


def test_a_saved_state_gives_the_same_reply_after_a_restart(smollm_folder, cache_dir):
    def reply(model):
        return generate(model, f"Explain:\n{CODE * 3}", Sampling(seed=1, max_tokens=8), top_logprobs=2)

    options = LoadOptions(device="cpu", cache_dir=cache_dir)
    with load(str(smollm_folder), options) as model:
        before = reply(model)
        model.save_state()
    with load(str(smollm_folder), options) as model:
        after = reply(model)
    assert after[0].reused_tokens == len(after[0].prompt_token_ids) - 1
    assert [event for event in after if isinstance(event, Token)] == [
        event for event in before if isinstance(event, Token)
    ]
