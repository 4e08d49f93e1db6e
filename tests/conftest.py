"""Every test gets its own working directory, and so its own MLflow store."""

import os

import pytest
from hypothesis import HealthCheck, settings

for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
    del os.environ[name]
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
os.environ["OMP_NUM_THREADS"] = "1"  # test files run side by side

settings.register_profile(
    "lowtail",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("lowtail")


@pytest.fixture(scope="session", autouse=True)
def _shared_directory(tmp_path_factory):
    """Keeps fixtures that outlive a test out of the checkout too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("shared"))
        yield


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def untracked():
    """Spares a module's runs the seconds that MLflow takes to start."""
    from lowtail.adapters.tracking import Tracker

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tracker, "_has_news", lambda self: False)
        yield
