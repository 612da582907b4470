"""--cuda. These tests are skipped without a GPU."""

from pathlib import Path

import pytest
import torch
from helpers import episodes, python, same, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HOPPER = {"env_id": "Hopper-v5", "anneal_lr": False}
FEATURES = {
    "ppo": {"objective": "adaptive-kl", "shared_trunk": True, "obs_history": 3, "clip_vloss": True},
    "sac": {"prioritized_replay": True, "obs_history": 3, "max_grad_norm": 1.0, "importance_exponent": 1.0},
}


@pytest.mark.parametrize("kind", ["default", "reference", "features", "compiled"])
def test_resuming_on_the_gpu_is_exact(script, kind, capsys):
    kinds = {
        "reference": {"preset": "reference"},
        "features": FEATURES[script.ALGORITHM],
        "compiled": {"compile": True},
    }
    flags = HOPPER | kinds.get(kind, {}) | {"cuda": True}
    whole = train(script, **flags, total_timesteps=1024)  # Long enough for SOAP to renew its bases in each half.
    resumed = train(script, **flags, total_timesteps=512)
    script.train(script.Args(resume=resumed, total_timesteps=1024, num_workers=2))
    assert same(saved_state(whole), saved_state(resumed)) and episodes(whole) == episodes(resumed)
    printed = capsys.readouterr()
    assert printed.out.count("(cuda)") == 3 and "cannot be compiled" not in printed.err


@pytest.mark.parametrize("compiled", [False, True])
def test_a_seed_repeats_at_the_default_sizes(script, compiled):
    """Small batches hide sums whose order varies."""
    length = {"total_timesteps": 4096} if script is ppo else {"total_timesteps": 1000, "learning_starts": 200}
    flags = HOPPER | length | {"cuda": True, "compile": compiled, "eval_episodes": 1}
    first, second = (script.train(script.Args(**flags)) for _ in range(2))
    assert same(saved_state(first), saved_state(second))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_run_moves_between_the_cpu_and_the_gpu(script, capsys):
    folder = train(script, **HOPPER)
    for steps, flag, device in [(256, "--cuda", "(cuda)"), (384, "--no-cuda", "(cpu)"), (512, "--cuda", "(cuda)")]:
        result = python(script.__file__, "--resume", folder, "--total-timesteps", steps, flag)
        assert (result.returncode, result.stderr) == (0, "") and device in result.stdout
        assert summary(folder)["global_step"] == steps


def test_a_run_from_the_gpu_opens_on_a_machine_without_one(script):
    folder = train(script, **HOPPER, cuda=True)
    scored = python(script.__file__, "--evaluate", folder, CUDA_VISIBLE_DEVICES="")
    assert f"eval_return {summary(folder)['eval_return']:.2f}" in scored.stdout
    resumed = python(script.__file__, "--resume", folder, "--total-timesteps", 256, CUDA_VISIBLE_DEVICES="")
    assert resumed.returncode == 0 and "(cpu)" in resumed.stdout


def test_fine_tuning_on_the_gpu_starts_from_the_saved_policy(script):
    first = train(script, **HOPPER)
    frozen = {"learning_rate": 0.0} if script is ppo else {"policy_lr": 0.0}
    second = train(script, **HOPPER, **frozen, init_from=first, cuda=True, seed=2)
    before, after = (script.load_policy(folder).actor.state_dict() for folder in (first, second))
    assert same(before, after)


def test_a_sweep_trains_on_the_gpu():
    flags = words({name: value for name, value in small(ppo, cuda=True).items() if name != "env_id"})
    arguments = ["--script", ppo.__file__, "--out", "out", "--env-ids", "Hopper-v5", "--seeds", 1, 2, "--jobs", 2]
    assert python("-m", "onefile_rl", "sweep", *arguments, "--", *flags).returncode == 0
    assert ["(cuda)" in log.read_text() for log in Path("out").rglob("*.log")] == [True, True]


def test_ppo_learns_on_the_gpu():
    folder = ppo.train(ppo.Args(env_id="InvertedPendulum-v5", total_timesteps=50_000, eval_episodes=3, cuda=True))
    assert summary(folder)["eval_return"] > 950


def test_sac_learns_on_the_gpu():
    folder = sac.train(sac.Args(env_id="Pendulum-v1", total_timesteps=14_000, learning_starts=1000, cuda=True))
    assert summary(folder)["eval_return"] > -300
