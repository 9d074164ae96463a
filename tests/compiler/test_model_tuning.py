import pytest

from ffncc.compiler.model_tuning import _checked_batches
from ffncc.support.interface import Interface


@pytest.mark.parametrize("threads", [2, 16])
def test_a_schedule_is_checked_both_with_shared_steps_and_with_whole_groups(threads):
    few, many = _checked_batches(Interface("embedder", 8, 999, 512), threads)
    assert len(few.ids) < 96 * threads <= len(many.ids)


def test_a_language_models_checked_answers_stay_small():
    many = _checked_batches(Interface("language model", 150_000, 150_000, 512), 64)[1]
    assert 4 * 150_000 * len(many.ids) < 400e6
