"""The paged torch operations, which all others are compared with, against attention that knows no pages."""

import numpy as np
import pytest
import torch

from chatui.kernels.cache_spec import NO_PAGE, PAGE_TOKENS, CacheSpec
from chatui.kernels.layouts import hadamard_matrix
from chatui.kernels.ops import Chunk
from chatui.kernels.reference.ops import TorchOps

SIZE = 32


def plain_attention(queries, keys, values, window):
    distance = np.subtract.outer(np.arange(len(keys)), np.arange(len(keys)))
    weights = np.exp(queries @ keys.T * SIZE**-0.5) * ((distance >= 0) & (distance < (window or len(keys))))
    return weights @ values / weights.sum(1, keepdims=True)


def paged_attention(spec, texts, tables, steps):
    """`texts` are each sequence's queries, keys and values, and each step says how many tokens each one takes."""
    ops = TorchOps(400)
    cache, (out, *inputs) = ops.kv_cache(spec), (ops.buffer(SIZE) for _ in range(4))
    cache.grow(8)
    step = ops.record(lambda: (ops.store(cache, *inputs[1:]), ops.attend(out, inputs[0], cache, SIZE**-0.5)))
    results = [[] for _ in texts]
    for counts in steps:
        taken = [(index, len(results[index]), count) for index, count in enumerate(counts) if count]
        rows = np.concatenate([texts[index][:, start : start + count] for index, start, count in taken], axis=1)
        for buffer, values in zip(inputs, rows, strict=True):
            ops.write(buffer, values)
        step.run([Chunk(count, start, {spec.window: tables[index]}) for index, start, count in taken])
        found = iter(ops.read(out, sum(counts)).copy())
        for index, _, count in taken:
            results[index] += [next(found) for _ in range(count)]
    return np.array(results)


@pytest.mark.parametrize("window", [0, 50])
def test_interleaved_sequences_each_attend_to_their_own_text(window):
    texts = np.random.default_rng(0).standard_normal((2, 3, 300, SIZE), np.float32)
    steps = [(127, 3), (1, 200), (0, 1), (1, 0), (170, 1), (1, 95)]
    found = paged_attention(CacheSpec(1, SIZE, window), texts, [[7, 0, 3], [2, 6, 1]], steps)
    np.testing.assert_allclose(found, [plain_attention(*text, window) for text in texts], atol=1e-5)


def test_int8_keeps_small_channels_beside_an_outlier():
    """Unrotated, a step would be 60/127 and the mean error a quarter of that. Rotated, the outlier is 60/√32."""
    text = np.random.default_rng(0).standard_normal((3, 200, SIZE), np.float32)
    text[2, :, 5] = 60
    (found,) = paged_attention(CacheSpec(1, SIZE, window=1, int8=True), [text], [[1, 0]], [(200,)])
    assert 0.01 < np.abs(found - text[2]).mean() < 0.03


def test_the_hadamard_matrix_is_its_own_inverse():
    matrix = torch.from_numpy(hadamard_matrix(128))
    torch.testing.assert_close(matrix @ matrix, torch.eye(128))


def test_a_lone_sequence_is_read_without_a_copy():
    cache = TorchOps(1).kv_cache(CacheSpec(2, SIZE))
    cache.grow(5)
    entries, table = torch.randn((2, 2, 300, SIZE)), [4, 0, 2]
    cache.write(table, 0, entries)
    cache.line_up(table, 0, 300)
    found = cache.read(table, 0, 300)
    assert torch.equal(found, entries)
    assert found.untyped_storage().data_ptr() == cache.tensors[0].data_ptr()


@pytest.mark.parametrize("int8", [False, True])
def test_shrinking_keeps_the_first_pages_wherever_they_were_moved(int8):
    cache = TorchOps(1).kv_cache(CacheSpec(2, SIZE, int8=int8))
    cache.grow(5)
    table = [2, 0, 1]
    cache.write(table, 0, torch.randn((2, 2, 300, SIZE)))
    before = cache.read(table, 0, 300).clone()
    cache.line_up(table, 0, 300)
    cache.shrink(3)
    assert sum(tensor.untyped_storage().nbytes() for tensor in cache.tensors) == 3 * cache.save(0).size
    assert torch.equal(cache.read(table, 0, 300), before)
    cache.grow(4)
    cache.clear(3)
    assert torch.equal(cache.read(table, 0, 300), before)


@pytest.mark.parametrize("int8", [False, True])
def test_a_page_takes_the_bytes_that_its_spec_says(int8):
    spec = CacheSpec(3, SIZE, int8=int8)
    cache = TorchOps(1, dtype=torch.bfloat16).kv_cache(spec)
    cache.grow(1)
    assert cache.save(0).size == PAGE_TOKENS * spec.token_bytes(bf16=True)
    with pytest.raises(ValueError, match="another size"):
        cache.load(0, cache.save(0)[1:])


def test_a_pool_that_runs_out_of_memory_halfway_stays_as_it_was(monkeypatch):
    cache = TorchOps(1).kv_cache(CacheSpec(1, SIZE, int8=True))
    cache.grow(2)
    cache.write([1], 0, torch.randn((2, 1, PAGE_TOKENS, SIZE)))
    before, new_empty = cache.save(1), torch.Tensor.new_empty

    def no_room_for_scales(tensor, shape):
        if tensor.dtype == torch.float32:
            raise torch.OutOfMemoryError
        return new_empty(tensor, shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", no_room_for_scales)
    with pytest.raises(torch.OutOfMemoryError):
        cache.grow(4)
    assert [tensor.shape[2] for tensor in cache.tensors] == [2, 2]
    assert np.array_equal(cache.save(1), before)


@pytest.mark.parametrize("table", [[0], [0, 2], [NO_PAGE, 1]])
def test_a_table_that_lacks_a_page_is_refused(table):
    cache = TorchOps(1).kv_cache(CacheSpec(1, SIZE))
    cache.grow(2)
    with pytest.raises(ValueError, match=r"outside a pool|do not fit"):
        cache.read(table, 0, PAGE_TOKENS + 1)
