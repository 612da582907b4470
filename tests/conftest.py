import importlib
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Nothing that a test starts may call out, or listen beyond loopback.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex(),
)  # fmt: skip


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["ppo", "sac"])
def script(request):
    return importlib.import_module(f"{request.param}_continuous_action")


@pytest.fixture
def created():
    """The toy envs made with keep=True, in order."""
    toys = importlib.import_module("toy_envs")
    toys.CREATED.clear()
    return toys.CREATED
