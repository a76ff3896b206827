import dataclasses
import os
import random
from pathlib import Path

import pytest
import torch

from chatui.engines.backends.custom_code.config import read_settings
from chatui.engines.core.errors import ChatuiError
from chatui.engines.formats.pickle import read_pickle
from chatui.engines.formats.state_dict import read_tensors
from chatui.engines.sources.code_search import code_candidates, needs_code
from chatui.engines.sources.tokenizer_files import named_tokenizer
from chatui.engines.sources.training_runs import latest_name, list_checkpoints
from support.research_models import DIFFERENTIAL

WEIGHTS = {"layer.weight": torch.arange(12.0).view(3, 4)}


@pytest.mark.parametrize(
    "names",
    [
        ["step_10.pt", "step_9.pt"],
        ["model-125m-1000.pth", "model-125m-999.pth", "optimizer_2000.pt"],
        ["ckpt_2k.pt", "ckpt_900.pt", "best.pt"],
        ["step20_loss1.5.pt", "step3_loss2.75.pt"],
        ["epoch10_step5.pt", "epoch9_step900.pt"],
        ["epoch_10_end.pt", "epoch_10_step_900.pt", "epoch_9_end.pt"],
    ],
    ids=str,
)
def test_the_latest_by_name_comes_first(names):
    assert latest_name(names) == latest_name(reversed(names)) == names[0]


def test_a_series_lists_stored_steps_and_losses_and_puts_damage_last(tmp_path):
    torch.save({"model": WEIGHTS, "step": 9, "best_loss": torch.tensor(2.5)}, tmp_path / "z_500.pt")
    torch.save({"model_state_dict": WEIGHTS, "step": 10, "loss": 1.25}, tmp_path / "a.pt")
    (tmp_path / "step_11.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:-30])
    assert [(saved.path.name, saved.summary) for saved in list_checkpoints(tmp_path)] == [
        ("a.pt", "step 10, loss 1.25"),
        ("z_500.pt", "step 9, loss 2.5"),
        ("step_11.pt", "step 11, unreadable"),
    ]
    (tmp_path / "model.py").write_text(DIFFERENTIAL)
    assert needs_code(tmp_path)
    assert code_candidates(tmp_path) == [f"{tmp_path}/model.py:DiffTransformerLLM"]


@dataclasses.dataclass
class TrainingConfig:
    width: int = 7

    def __setstate__(self, state):
        raise AssertionError("code of a pickled class ran")


class Call:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def test_a_pickled_config_is_read_without_its_class(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingConfig, "__module__", "__main__")
    monkeypatch.setattr("__main__.TrainingConfig", TrainingConfig, raising=False)
    torch.save({"model": WEIGHTS, "config": TrainingConfig()}, path := tmp_path / "a.pt")
    assert read_settings(path, read_pickle(path), None) == {"width": 7}


@pytest.mark.parametrize("function", [os.mkdir, Path.mkdir, os.makedirs])
def test_a_pickle_that_calls_a_function_is_refused(tmp_path, function):
    torch.save({"model": WEIGHTS, "extra": Call(function, (tmp_path / "made",))}, tmp_path / "a.pt")
    with pytest.raises(ChatuiError, match=r"a\.pt holds more than tensors"):
        read_pickle(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


def test_a_whole_pickled_model_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pt")
    with pytest.raises(ChatuiError, match="state_dict"):
        read_tensors([tmp_path / "a.pt"])


@pytest.mark.parametrize("is_zip", [True, False])
def test_damaged_files_are_read_or_refused_by_name(tmp_path, is_zip):
    path, draw = tmp_path / "a.pt", random.Random(0)
    torch.save({"model": WEIGHTS, "step": 3}, path, _use_new_zipfile_serialization=is_zip)
    assert read_tensors([path])["layer.weight"].read().sum() == 66
    whole = path.read_bytes()
    for size in range(0, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ChatuiError, match=r"a\.pt"):
            read_tensors([path])
    for _ in range(300):
        data = bytearray(whole)
        data[draw.randrange(min(len(data), 500))] = draw.randrange(256)
        path.write_bytes(data)
        try:
            for tensor in read_tensors([path]).values():
                tensor.read()
        except ChatuiError as error:
            assert "a.pt" in str(error)


def test_a_text_tokenizer_keeps_typed_markers_as_text_and_survives_half_a_character(tmp_path):
    (tmp_path / "text.py").write_text(
        "class Text:\n"
        "    def __init__(self, first, *, eos_id): self.first, self.eos_id = first, eos_id\n"
        "    def encode(self, text, add_bos=True):\n"
        "        return [self.first] * add_bos + list(text.replace('<|im_end|>', '\\0').encode())\n"
        "    def decode(self, ids): return bytes(ids).decode().replace('\\0', '<|im_end|>')\n"
    )
    tokenizer = named_tokenizer(f"{tmp_path}/text.py:Text(1, eos_id=2)", None)
    assert (tokenizer.start_ids, tokenizer.end_ids, tokenizer.controls) == ([1], {2}, {"<|im_end|>": 0})
    assert tokenizer.encode_markup("a<|im_end|>") == [97, 0]
    assert tokenizer.encode("a<|im_end|>") == list(b"a<|im_end|>")
    assert tokenizer.decode(list("a猫".encode())[:-1]) == "a\ufffd"
