"""Pictures: read, encoded by transformers' towers, and fed to the native decoder."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from chatui.engines import ChatuiError, Control, LoadOptions, Message, Picture, Reply, Request, Sampling, load
from chatui.engines.core.events import Token
from support.families import QWEN_VISION, case_config, randomize
from support.gpus import fake_gpu, pretend_gpus
from support.pictures import picture_bytes
from support.scripted import byte_backend, generate, scripted_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %};{% endfor %}"
)
GREEDY = Sampling(temperature=0, max_tokens=12)
RED, BLUE, TALL = (Picture.read(picture_bytes(*details)) for details in (["red"], ["blue"], ["green", (40, 150)]))


def asking(*pictures, text="What is this?"):
    return Message("user", text, pictures=pictures)


def save_qwen(folder, case):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    backend = byte_backend()
    backend.add_special_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    vision = QWEN_VISION | {"depth": 2, "patch_size": 4, "num_position_embeddings": 36}
    vision["deepstack_visual_indexes"] = [0, 1] if "vl" in case else []
    layers = {"num_hidden_layers": 3} if "vl" in case else {}
    text = case_config(case, vocab_size=262, max_position_embeddings=2048, **layers).to_dict()
    ids = {"vision_start_token_id": 259, "image_token_id": 260, "vision_end_token_id": 261}
    config = transformers.AutoConfig.for_model(case, text_config=text, vision_config=vision, **ids)
    module = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    processor = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 40_000})
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return module, processor


def opened(name, **options):
    return load(name, LoadOptions(**{"device": "cpu", "quant": "none", "bf16": False, **options}))


def tokens(model, *messages, **request):
    events = generate(model, messages, GREEDY, ignore_eos=True, top_logprobs=20, **request)
    return [event for event in events if isinstance(event, Token)], events[-1]


@pytest.mark.parametrize(
    ("case", "kernels"),
    [*((case, "") for case in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")), ("qwen3_vl", "torch")],
)
def test_a_qwen_model_gives_the_logprobs_of_transformers(case, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("CHATUI_KERNELS", kernels)
    module, processor = save_qwen(tmp_path, case)
    with opened(tmp_path) as model:
        model.engine.chunk_tokens = 37  # So that chunks end inside the pictures.
        found, reply = tokens(
            model, asking(RED), Message("assistant", "Red."), asking(TALL, BLUE), picture_detail="high"
        )
    ids = torch.tensor([reply.prompt_token_ids + reply.token_ids])
    pixels = processor([picture.image() for picture in (RED, TALL, BLUE)], return_tensors="pt")
    with torch.no_grad():
        logits = module(ids, mm_token_type_ids=(ids == 260).int(), use_cache=False, **pixels).logits[0]
    expected = logits[len(reply.prompt_token_ids) - 1 :].log_softmax(-1)
    for token, row in zip(found, expected[:-1], strict=True):
        top, logprobs = zip(*token.top_logprobs, strict=True)
        np.testing.assert_allclose(logprobs, row[list(top)], atol=2e-4)


def test_two_pictures_of_one_size_never_share_a_cache_and_each_is_encoded_once(tmp_path, monkeypatch):
    save_qwen(tmp_path, "qwen3_vl")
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


def test_a_split_model_sees_the_same(tmp_path, monkeypatch):
    save_qwen(tmp_path, "qwen3_vl")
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
    save_qwen(tmp_path, "qwen3_5")
    large = Picture.read(picture_bytes(size=(200, 200)))
    with opened(tmp_path) as model:
        assert [model.picture_tokens(large, detail) for detail in ("auto", "low", "high")] == [256, 256, 625]
    (tmp_path / "preprocessor_config.json").unlink()
    with opened(tmp_path) as model, pytest.raises(ChatuiError, match=r"preprocessor_config\.json"):
        tokens(model, asking(RED))


def test_a_chat_without_pictures_needs_no_torch(tmp_path):
    save_qwen(tmp_path, "qwen3_5")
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
