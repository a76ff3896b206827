"""SmolLM2, quantized by llama.cpp itself."""

import ctypes
from contextlib import closing
from importlib import resources

import pytest
import transformers

from chatui.engines.bench import quality
from chatui.engines.core.progress import Monitor
from support.gguf_conversion import convert
from support.gguf_files import Types, need_llama_cpp, smollm_vocabulary_keys, write_gguf
from support.loaded import loaded


@pytest.fixture(scope="module")
def unquantized(smollm_folder, tmp_path_factory):
    need_llama_cpp()
    module = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype="float32")
    keys, tensors = convert(module, module.config.to_dict(), "llama")
    keys |= smollm_vocabulary_keys(smollm_folder)
    path = write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", keys, tensors, Types.F16)
    yield path
    path.unlink()


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "IQ4_NL"])
def test_ids_are_llama_cpps_and_predictions_those_of_the_expanded_weights(kind, unquantized, tmp_path):
    llama_cpp, path = need_llama_cpp(), tmp_path / "model.gguf"
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(bytes(unquantized), bytes(path), ctypes.byref(settings)) == 0
    text = "<|im_start|>user\n" + resources.files("chatui.assets").joinpath("evaluation.txt").read_text("utf-8")

    with loaded(path) as model, loaded(path, quant="none", bf16=False) as expanded:
        ids = model.tokenizer.encode_markup(text)
        with closing(llama_cpp.Llama(str(path), vocab_only=True, verbose=False)) as peer:
            assert ids == peer.tokenize(text.encode(), special=True)
        truth = list(quality.log_probabilities(expanded.engine, ids[:240], Monitor()))
        assert quality.compare(truth, model.engine, ids[:240], Monitor()).mean_kl < 0.01
        assert model.info.quant == kind
        assert model.info.weight_bytes < 1.15 * path.stat().st_size
    path.unlink()
