"""Pictures: read, encoded by transformers' towers, and fed to the native decoder."""

import io
import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

from chatui.engines import ChatuiError, Control, LoadOptions, Message, Picture, Reply, Request, Sampling, load
from chatui.engines.core.events import Token
from chatui.engines.core.progress import Monitor
from chatui.engines.formats.gguf.files import projectors_for
from support.gguf_files import Types, write_gguf
from support.gpus import fake_gpu, pretend_gpus
from support.pictures import picture_bytes
from support.scripted import generate, scripted_model
from support.vision_models import as_gguf, save_seeing, write_decoder, write_mmproj

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWENS = "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
GEMMAS = "gemma3", "gemma4", "gemma4-experts", "gemma4_unified"
GREEDY = Sampling(temperature=0, max_tokens=12)
RED, BLUE, TALL = (Picture.read(picture_bytes(*details)) for details in (["red"], ["blue"], ["green", (40, 150)]))


def asking(*pictures, text="What is this?"):
    return Message("user", text, pictures=pictures)


def opened(name, **options):
    return load(name, LoadOptions(**{"device": "cpu", "quant": "none", "bf16": False, **options}))


def tokens(model, *messages, **request):
    events = generate(model, messages, GREEDY, ignore_eos=True, top_logprobs=20, **request)
    return [event for event in events if isinstance(event, Token)], events[-1]


@pytest.mark.parametrize(
    ("case", "way"),
    [
        *((case, way) for case in (*QWENS, *GEMMAS) for way in ("safetensors", "gguf")),
        *((case, "torch") for case in ("qwen3_vl", "gemma3", "gemma4_unified")),
    ],
)
def test_a_model_that_sees_gives_the_logprobs_of_transformers(case, way, tmp_path, monkeypatch):
    monkeypatch.setenv("CHATUI_KERNELS", "torch" if way == "torch" else "")
    module, inputs = save_seeing(tmp_path, case)
    with opened(as_gguf(tmp_path, module, case) if way == "gguf" else tmp_path) as model:
        model.engine.chunk_tokens = 37  # So that chunks end inside the pictures.
        found, reply = tokens(
            model, asking(RED), Message("assistant", "Red."), asking(TALL, BLUE), picture_detail="high"
        )
    ids = torch.tensor([reply.prompt_token_ids + reply.token_ids])
    pixels = inputs(ids, [picture.image() for picture in (RED, TALL, BLUE)])
    with torch.no_grad():
        logits = module(ids, use_cache=False, **pixels).logits[0]
    expected = logits[len(reply.prompt_token_ids) - 1 :].log_softmax(-1)
    for token, row in zip(found, expected[:-1], strict=True):
        top, logprobs = zip(*token.top_logprobs, strict=True)
        np.testing.assert_allclose(logprobs, row[list(top)], atol=2e-4)


def test_two_pictures_of_one_size_never_share_a_cache_and_each_is_encoded_once(tmp_path, monkeypatch):
    save_seeing(tmp_path, "qwen3_vl")
    with opened(tmp_path) as model:
        blue, _ = tokens(model, asking(BLUE))
    with opened(tmp_path) as model:
        encoded, encode = [], model.vision._tower.encode
        monkeypatch.setattr(model.vision._tower, "encode", lambda *given: encoded.append(1) or encode(*given))
        red, first = tokens(model, asking(RED))
        model.save_state()
        assert tokens(model, asking(RED), first.message, asking())[1].cached_tokens >= len(first.prompt_token_ids)
        after_red, reply = tokens(model, asking(BLUE))
        assert (after_red, reply.cached_tokens, len(encoded)) == (blue, 1, 2) and blue != red
        assert reply.prompt_token_ids == first.prompt_token_ids
        model.prefix_cache.clear()
        requests = [
            (Request(messages=[asking(one)], ignore_eos=True, top_logprobs=20), Control(GREEDY)) for one in (TALL, BLUE)
        ]
        assert [event for at, event in model.generate_many(requests) if at and isinstance(event, Token)] == blue
    with opened(tmp_path) as model:
        monkeypatch.setattr(model.vision._tower, "encode", None)  # What is on disk needs none.
        from_disk, reply = tokens(model, asking(RED))
        assert from_disk == red and reply.cached_tokens > 100
    with opened(tmp_path) as model:
        assert tokens(model, asking(BLUE))[0] == blue


def test_a_bidirectional_picture_is_read_alike_alone_and_beside_others(tmp_path):
    save_seeing(tmp_path, "gemma3")
    with opened(tmp_path) as model:
        alone, _ = tokens(model, asking(BLUE))
        model.prefix_cache.clear()
        messages = asking(text="Go on."), asking(RED), asking(BLUE), asking(BLUE)
        requests = [(Request(messages=[one], ignore_eos=True, top_logprobs=20), Control(GREEDY)) for one in messages]
        events = [pair for pair in model.generate_many(requests) if isinstance(pair[1], Token)]
    assert all([token for at, token in events if at == index] == alone for index in (2, 3))


def test_a_built_in_template_takes_pictures(tmp_path):
    save_seeing(tmp_path, "gemma4")
    with opened(tmp_path, template="chatml") as model:
        prompt = model.prompt(Request(messages=[asking(RED)]))
    assert f"user\n<|image>{'<|image|>' * 60}<image|>What is this?" in prompt.text


def test_only_its_own_mmproj_file_is_a_models():
    names = ["mmproj-F32.gguf", "mmproj-model-f16.gguf", "mmproj-Sky-4B-Q8_0.gguf", "Sea-4B.mmproj-f16.gguf", "a.gguf"]
    assert projectors_for("sky-4b-Q4_K_M.gguf", names) == [names[2], names[1], names[0]]


def test_an_mmproj_file_that_is_damaged_or_of_another_width_leaves_a_text_model(tmp_path):
    module, _ = save_seeing(tmp_path, "gemma3")
    path, mmproj, events = as_gguf(tmp_path, module, "gemma3"), tmp_path / "mmproj-F32.gguf", []
    mmproj.write_bytes(mmproj.read_bytes()[:-999])
    with load(path, LoadOptions(device="cpu"), Monitor(events.append)) as model:
        assert not model.vision and "mmproj file is not used" in str(events)
    keys = {"general.architecture": "clip", "clip.projector_type": "gemma3"}
    write_gguf(mmproj, keys | {"clip.vision.projection_dim": 1}, {})
    with opened(path) as model:
        assert not model.vision
    write_gguf(mmproj, keys | {"clip.vision.projection_dim": module.config.text_config.hidden_size}, {})
    with opened(path) as model, pytest.raises(ChatuiError, match=r"lacks clip\.vision\.embedding_length"):
        tokens(model, asking(RED))


def test_smolvlm_sees_from_gguf_with_a_quantized_mmproj_file(tmp_path):
    module = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM)
    stored = json.loads(Path(hf_hub_download(SMOLVLM, "tokenizer.json")).read_text())
    kinds = gguf.TokenType
    vocabulary = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
        "token_type": [
            int(kinds.CONTROL if at in tokenizer.added_tokens_decoder else kinds.NORMAL) for at in range(len(tokenizer))
        ],
        "merges": [" ".join(pair) for pair in stored["model"]["merges"]],
        "eos_token_id": tokenizer.eos_token_id,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    keys |= {"tokenizer.chat_template": tokenizer.chat_template}
    path = write_decoder(tmp_path / "smolvlm.gguf", module, "llama", keys)
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_mmproj(tmp_path / "mmproj-smolvlm-Q8_0.gguf", module, processor, Types.Q8_0)
    question = asking(Picture.read(picture_bytes("blue", (500, 400))), text="What colour is the shape?")
    with opened(path) as model:
        assert "blue" in generate(model, [question], GREEDY)[-1].text.lower()


def test_a_split_model_sees_the_same(tmp_path, monkeypatch):
    save_seeing(tmp_path, "qwen3_vl")
    with opened(tmp_path) as model:
        expected, _ = tokens(model, asking(RED))
    pretend_gpus(monkeypatch, fake_gpu())
    monkeypatch.setenv("CHATUI_KERNELS", "torch")
    with opened(tmp_path, device="cuda", gpu_layers=2) as model:
        assert "+" in model.info.kernels
        model.vision._tower._device = "cpu"
        found, _ = tokens(model, asking(RED))
    assert [token.logprob for token in found] == pytest.approx([token.logprob for token in expected], abs=2e-4)


def test_low_detail_is_the_default_on_a_cpu_and_a_missing_processor_is_named(tmp_path):
    save_seeing(tmp_path, "qwen3_5")
    large = Picture.read(picture_bytes(size=(200, 200)))
    with opened(tmp_path) as model:
        assert [model.picture_tokens(large, detail) for detail in ("auto", "low", "high")] == [256, 256, 625]
    (tmp_path / "preprocessor_config.json").unlink()
    with opened(tmp_path) as model, pytest.raises(ChatuiError, match=r"preprocessor_config\.json"):
        tokens(model, asking(RED))


def test_a_chat_without_pictures_needs_no_torch(tmp_path):
    save_seeing(tmp_path, "qwen3_5")
    program = (
        "import sys; from chatui.engines import *\n"
        "model = load(sys.argv[1], LoadOptions(device='cpu'))\n"
        "list(model.generate(Request(messages=[Message('user', 'hi')]), Control(Sampling(max_tokens=2))))\n"
        "assert model.vision and not {'torch', 'transformers', 'PIL', 'llguidance'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", program, tmp_path], check=True)


def test_smolvlm_gives_the_ids_and_the_greedy_text_of_transformers():
    from transformers.models.idefics3 import Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    cases = [
        ("red", (640, 420), "PNG", "ellipse"),
        ("blue", (300, 500), "JPEG", "rectangle"),
        ("green", (900, 200), "WEBP", "ellipse"),
    ]
    replies = []
    with opened(SMOLVLM) as model:
        assert model.info.engine == "native"
        tokenizer, template = transformers.AutoTokenizer.from_pretrained(SMOLVLM), model.template.source
        processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(SMOLVLM), tokenizer, 64, template)
        module = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
        for details, detail in zip(cases, ("low", "low", "high"), strict=True):
            picture, question = Picture.read(picture_bytes(*details)), "What colour is the shape?"
            parts = [{"type": "image"}, {"type": "text", "text": question}]
            text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
            inputs = processor(
                text=text, images=[picture.image()], do_image_splitting=detail == "high", return_tensors="pt"
            )
            expected = module.generate(**inputs, do_sample=False, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
            reply = generate(model, [asking(picture, text=question)], GREEDY, picture_detail=detail)[-1]
            assert list(reply.prompt_token_ids) == inputs["input_ids"][0].tolist()
            assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
            replies.append(reply.text.lower())
    assert all(details[0] in reply for details, reply in zip(cases, replies, strict=True))


def test_a_model_that_cannot_see_refuses_a_new_picture_and_tells_of_old_ones():
    with pytest.raises(ChatuiError, match="cannot see"):
        generate(scripted_model("a"), [asking(RED)])
    events = generate(scripted_model("a"), [asking(RED), Message("assistant", "Red."), asking()])
    assert "earlier pictures" in events[0].text and isinstance(events[-1], Reply)


def test_a_picture_is_upright_on_white_and_without_metadata():
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "a secret place"
    picture = Picture.read(picture_bytes(kind="JPEG", exif=exif))
    assert picture.image().size == (80, 120) and b"secret" not in picture.data
    assert picture.image().getpixel((45, 37))[1] < 30  # Where the red shape is after a right turn.
    for image, colour in ((Image.new("RGBA", (9, 9)), 255), (Image.new("I;16", (9, 9), 0x8000), 128)):
        image.save(file := io.BytesIO(), "PNG")
        assert Picture.read(file.getvalue()).image().getpixel((0, 0)) == (colour,) * 3
    assert Picture.read(picture_bytes(size=(4096, 64))).image().size == (2048, 32)


def test_huge_and_malformed_pictures_are_refused():
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    gif, whole = picture_bytes(kind="GIF"), picture_bytes()
    for data, cause in (
        (huge.getvalue(), "64 million"),
        (gif, "not a PNG"),
        (b"", "not a PNG"),
        (whole[:-90], "damaged"),
    ):
        with pytest.raises(ChatuiError, match=cause):
            Picture.read(data)
