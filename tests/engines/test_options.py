import math
from enum import IntEnum, StrEnum

import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions, Sampling


@pytest.mark.parametrize(
    ("kind", "name", "value", "allowed"),
    [
        (Sampling, "temperature", -0.1, "from 0 to 5"),
        (Sampling, "temperature", math.nan, "from 0 to 5"),
        (Sampling, "temperature", "0.5", "a number"),
        (Sampling, "temperature", None, "a number"),
        (Sampling, "top_p", math.inf, "from 0 to 1"),
        (Sampling, "top_k", 1.5, "whole number"),
        (Sampling, "top_k", True, "whole number"),
        (Sampling, "repetition_penalty", 0, "from 0.1"),
        (Sampling, "seed", 2**64, "whole number"),
        (Sampling, "max_tokens", 0, "from 1"),
        (LoadOptions, "device", "gpu", "cuda:N"),
        (LoadOptions, "device", "cpu\n", "cuda:N"),
        (LoadOptions, "engine", "\udc80", "native"),
        (LoadOptions, "quant", "int3", "int8"),
        (LoadOptions, "bf16", "yes", "true or false"),
        (LoadOptions, "threads", 0, "from 1"),
        (LoadOptions, "template", 3, "text"),
    ],
)
def test_a_bad_value_is_refused_with_what_is_allowed(kind, name, value, allowed):
    with pytest.raises(ChatuiError, match=f"{name} must be .*{allowed}"):
        kind(**{name: value})


def test_subclasses_of_the_plain_types_are_taken():
    class Chance(float):
        pass

    assert Sampling(top_p=Chance(0.5)).top_p == 0.5
    assert LoadOptions(quant=StrEnum("Quant", "int8").int8, threads=IntEnum("Threads", "one").one).threads == 1
