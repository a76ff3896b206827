import pytest

from chatui.engines.core.options import Sampling
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.model_files import files_at
from support.scripted import byte_backend
from support.tiny_models import write_json


@pytest.mark.parametrize(
    ("config", "expected", "notices"),
    [
        ({}, Sampling(), 0),
        ({"temperature": 0.6, "top_k": 2.0, "max_new_tokens": 9}, Sampling(temperature=0.6, top_k=2, max_tokens=9), 0),
        ({"do_sample": False, "temperature": 0.9}, Sampling(temperature=0), 0),
        ({"do_sample": True, "temperature": 0.0, "top_k": -1}, Sampling(temperature=0), 0),
        ({"top_p": 7, "min_p": 0.1}, Sampling(min_p=0.1), 1),
    ],
)
def test_defaults_come_from_the_model(tmp_path, config, expected, notices):
    write_json(tmp_path / "generation_config.json", config)
    told = []
    assert (files_at(tmp_path).generation_defaults(Monitor(told.append)), len(told)) == (expected, notices)


def test_end_ids_from_all_sources_count(tmp_path):
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [2, "9"]})
    write_json(tmp_path / "config.json", {"eos_token_id": 3, "text_config": {"eos_token_id": [4]}})
    write_json(tmp_path / "tokenizer_config.json", {"eos_token": "!"})
    byte_backend().save(str(tmp_path / "tokenizer.json"))
    assert files_at(tmp_path).end_ids() == {2, 9, 3, 4, ord("!")}
