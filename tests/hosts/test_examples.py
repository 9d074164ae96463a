import numpy as np

from ffncc.hosts.examples import split_calls


def test_repeated_calls_count_once_however_they_are_padded():
    calls = [
        {"input_ids": np.array([[n, 9] + [0] * pad]), "attention_mask": np.array([[1, 1] + [0] * pad])}
        for n in range(1, 7)
        for pad in range(70)
    ]
    assert split_calls(calls, lambda _: True).counts == [3, 0, 3]


def test_repeated_calls_that_cannot_be_split_count_once():
    calls = [{"x": np.full((2, 3), n % 4)} for n in range(400)]
    assert split_calls(calls, lambda _: False).counts == [2, 0, 2]
