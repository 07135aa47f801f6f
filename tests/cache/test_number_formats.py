import numpy as np
import pytest

from tunnelprobe import InputError
from tunnelprobe.cache.number_formats import blurs, overflows, quantize


@pytest.mark.parametrize(
    ("mean", "spread", "expected"),
    [
        (0, 1, False),
        (100, 1, False),
        (2000, 1, True),
        (0, 1e-4, False),
        (0.1, 0, False),
        (1e-8, 1e-12, False),
    ],
)
def test_one_blurred_column_is_enough_unless_it_is_dead(mean, spread, expected):
    values = np.random.default_rng(0).normal(size=(300, 20)).astype(np.float32)
    values[:, 7] = mean + spread * values[:, 7]
    assert blurs(values, "float16") is expected


def test_overflow_is_found_on_either_side():
    assert not overflows(np.float32([[65504, -65504]]), "float16")
    assert overflows(np.float32([[0, -65520]]), "float16")
    assert overflows(np.float32([[65520, 0]]), "float16")


def test_uint8_keeps_zeros_and_constants_exactly():
    values = np.maximum(np.random.default_rng(0).normal(size=(64, 3)), 0).astype(np.float32)
    values[:, 1] = -0.3
    codes, scale, offset = quantize(values, 64)
    restored = codes * scale + offset
    assert (restored[values <= 0] == values[values <= 0]).all()
    assert codes[:, 0].max() >= 253


def test_uint8_refuses_a_range_beyond_float32():
    with pytest.raises(InputError, match="--store float32"):
        quantize(np.float32([[-3e38], [3e38]]), 2)
