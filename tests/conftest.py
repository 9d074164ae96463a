import os

import pytest
from hypothesis import HealthCheck, settings

import ffncc.support.ort  # noqa: F401 (turns telemetry off before a test imports ONNX Runtime)
from ffncc.tuning.load_monitor import LoadMonitor

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One build cache for the whole run, shared by its workers, and never the user's own."""
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "FFNCC_CACHE_DIR", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache")
        )
        yield


@pytest.fixture(autouse=True)
def calm_machine(monkeypatch):
    """The other workers keep the cores busy, and the tuner would rightly record nothing."""
    monkeypatch.setattr("ffncc.tuning.tuner.LoadMonitor", CalmMonitor)


class CalmMonitor(LoadMonitor):
    def was_calm(self):
        return True
