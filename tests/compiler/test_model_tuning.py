import numpy as np

import ffncc
from tests.tiny_checkpoints import random_ids, write_checkpoint


def test_tuning_a_model_reports_both_searches_and_changes_no_bit(tmp_path):
    model, ids = ffncc.load_model(write_checkpoint(tmp_path, "bert", tokenizer=False)), random_ids()
    plain, tuned = ffncc.compile(model, threads=2), ffncc.compile(model, threads=2, tune=2)
    assert tuned.report.tuning_table.count("speedup") == 2
    assert "wrong" not in tuned.report.tuning_table
    np.testing.assert_array_equal(tuned(ids), plain(ids))
