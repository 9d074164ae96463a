"""The autotuner, for any kernel that is `Tunable`."""

from ffncc.tuning.records import recall, recall_model
from ffncc.tuning.result import RangeResult, Tuning
from ffncc.tuning.tuner import tune

__all__ = ["RangeResult", "Tuning", "recall", "recall_model", "tune"]
