import errno
import os
import resource
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors import safe_open

from chatui.engines.formats.safetensors import TYPES, list_tensors, write_tensors


@contextmanager
def file_size_limit(size):
    """Writes beyond it fail as on a full disk, though with EFBIG."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_every_type_reads_back_also_from_a_strided_array(tmp_path):
    path = tmp_path / "model.safetensors"
    tensors = {dtype: np.arange(15).reshape(3, 5).astype(kind).T for dtype, kind in TYPES.items()}
    write_tensors(path, tensors)
    stored = list_tensors(path)
    for dtype, values in tensors.items():
        assert stored[dtype].dtype == dtype
        assert np.array_equal(stored[dtype].read(), values)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}
        assert file.get_tensor("BF16").dtype == torch.bfloat16


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_the_permissions_follow_the_umask(umask, mode, tmp_path):
    before = os.umask(umask)
    try:
        write_tensors(tmp_path / "model.safetensors", {"weight": np.zeros(4, np.float32)})
    finally:
        os.umask(before)
    assert (tmp_path / "model.safetensors").stat().st_mode & 0o777 == mode


def test_a_failed_write_is_an_os_error_with_its_plain_cause(tmp_path):
    with pytest.raises(OSError) as raised, file_size_limit(1000):
        write_tensors(tmp_path / "model.safetensors", {"weight": np.zeros(10_000, np.float32)})
    assert (raised.value.errno, raised.value.strerror) == (errno.EFBIG, os.strerror(errno.EFBIG))
