import numpy as np
import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import Sampling
from chatui.engines.generation.penalties import Penalties
from chatui.engines.generation.sampler import keyed_draw, logprobs_of, sample
from chatui.engines.generation.sampler_preview import kept_probabilities
from chatui.engines.text.tokenizer import FastTokenizer
from support.scripted import END, VOCAB_SIZE, byte_backend

FILTERS = [
    {"temperature": 1},
    {"temperature": 0.6, "top_k": 40},
    {"temperature": 2, "top_k": 700},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 3, "top_p": 0.5},
    {"temperature": 1, "top_p": 0},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 1.2, "top_k": 50, "top_p": 0.8, "min_p": 0.1},
]


def random_logits(size):
    return np.random.default_rng(size).normal(0, 3, size).astype(np.float32)


def transformers_distribution(logits, sampling):
    import torch
    import transformers

    scores = torch.from_numpy(logits).double()[None] / sampling.temperature
    for warper in (
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


def penalised(said, logits, **settings):
    return Penalties(FastTokenizer(byte_backend(), {}), VOCAB_SIZE, said).apply(logits, Sampling(**settings))


@pytest.mark.parametrize("size", [7, 2049, 50257])
@pytest.mark.parametrize("settings", FILTERS)
def test_draws_follow_transformers_distribution(size, settings):
    logits, sampling = random_logits(size), Sampling(**settings)
    chances = transformers_distribution(logits, sampling)
    ends = chances.cumsum()
    for draw in [0, *np.linspace(0.001, 0.999, 60), 1 - 2**-53]:
        token = sample(logits, sampling, draw)
        assert chances[token] > 0
        assert ends[token] - chances[token] - 1e-5 <= draw <= ends[token] + 1e-5


@pytest.mark.parametrize("settings", FILTERS)
def test_the_preview_agrees_with_transformers(settings):
    logits, sampling = random_logits(7), Sampling(**settings)
    _, top = logprobs_of(0, logits, 7)
    expected = transformers_distribution(logits, sampling)[[token for token, _ in top]]
    assert kept_probabilities(top, sampling) == pytest.approx(expected, abs=1e-5)


def test_equal_logits_are_all_reachable():
    logits = np.zeros(5000, np.float32)
    assert sample(logits, Sampling(top_p=0.5, top_k=3), 0.5) == 2500


def test_keyed_draws_are_uniform_and_differ_by_seed_and_position():
    draws = [keyed_draw(seed, position) for seed in range(100) for position in range(100)]
    assert len(set(draws)) == 10_000
    assert np.abs(np.histogram(draws, 10, (0, 1))[0] - 1000).max() < 120


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-5, 1e-4])
@pytest.mark.filterwarnings("error")
def test_a_tiny_temperature_picks_the_top_token(temperature):
    logits = np.array([40, 39, -5], np.float16).astype(np.float32)
    assert {sample(logits, Sampling(temperature=temperature), draw) for draw in (0, 0.5, 1 - 2**-53)} == {0}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_broken_logits_suggest_another_precision(temperature, fault):
    logits = random_logits(5000)
    logits[4321] = fault
    with pytest.raises(ChatuiError, match="precision"):
        sample(logits, Sampling(temperature=temperature), 0.5)


def test_top_logprobs_are_a_sorted_log_softmax():
    logits = random_logits(50257)
    expected = logits - np.log(np.exp(logits.astype(np.float64)).sum())
    own, top = logprobs_of(11, logits, 8)
    assert [index for index, _ in top] == np.argsort(-logits)[:8].tolist()
    assert [logprob for _, logprob in top] == pytest.approx(np.sort(expected)[:-9:-1], abs=1e-5)
    assert own == pytest.approx(expected[11], abs=1e-5)


def test_the_repetition_penalty_divides_and_multiplies():
    logits = np.array([3, -3, 1], np.float32)
    assert penalised([0, 1, 0], logits, repetition_penalty=1.5).tolist() == [2, -4.5, 1]
    assert logits.tolist() == [3, -3, 1]


def test_control_tokens_are_never_penalised():
    logits = penalised([END] * 9, np.ones(VOCAB_SIZE, np.float32), repetition_penalty=2, dry_multiplier=1)
    assert (logits == 1).all()


def test_presence_counts_once_and_frequency_each_time():
    logits = penalised([0, 0, 1], np.zeros(3, np.float32), presence_penalty=1, frequency_penalty=0.25)
    assert logits.tolist() == [-1.5, -1.25, 0]


@pytest.mark.parametrize(
    ("said", "expected"),
    [(b"abcX bcY abc", {"X": -2, "Y": -1}), (b"abX b", {}), (b"a\nbX a\nb", {}), (b"aaaa", {"a": -2})],
)
def test_dry_penalises_what_would_extend_a_repeat(said, expected):
    logits = penalised(said, np.zeros(VOCAB_SIZE, np.float32), dry_multiplier=1, dry_base=2)
    assert {chr(token): logits[token] for token in np.flatnonzero(logits)} == expected
