import pytest

from ffncc.backend import Abilities
from ffncc.ir import Format, Precision
from ffncc_backends import numpy as numpy_backend


@pytest.fixture(autouse=True)
def integers_are_faster(monkeypatch):
    """NumPy computes every precision on any CPU. With made-up costs, tiny matrices are worth rounding."""
    times = {("int16", "int16"): 0.7, ("int16", "int12"): 0.7, ("int8", "int8"): 0.3}
    precisions = {Precision(*map(Format, kinds)): time for kinds, time in times.items()}
    abilities = Abilities(precisions, byte_time=0, value_time=0, guards=True)
    monkeypatch.setattr(numpy_backend, "abilities", lambda options: abilities)
