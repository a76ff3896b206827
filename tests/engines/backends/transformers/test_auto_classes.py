import pytest
import transformers
from transformers.models.auto import modeling_auto

from chatui.engines.planning.transformers_support import AUTO_CLASSES, auto_class
from support.families import SIZES, randomize
from support.loaded import IDS, error_from, loaded
from support.research_models import logits_of
from support.scripted import byte_backend


def test_the_verdict_without_transformers_is_that_of_transformers():
    for kind in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118 - It is a lazy mapping.
        expected = next((name for name, table in AUTO_CLASSES.items() if kind in getattr(modeling_auto, table)), None)
        assert auto_class({"model_type": kind}, trust_remote_code=False) == expected, kind


@pytest.mark.parametrize(("quant", "tolerance"), [("none", 1e-4), ("int8", 5e-2)])
def test_the_text_of_a_model_that_is_no_causal_lm_runs(tmp_path, quant, tolerance):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SIZES | {"model_type": "llama", "pad_token_id": 0}
    config = transformers.AutoConfig.for_model("idefics3", text_config=text, vision_config=vision, pad_token_id=0)
    module = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    module.save_pretrained(tmp_path)
    byte_backend().save(str(tmp_path / "tokenizer.json"))
    with loaded(tmp_path, quant=quant, engine="transformers") as model:
        assert model.info.engine == "transformers"
        assert error_from(model, logits_of(module, IDS)) < tolerance
