"""The forks in examples/forks/. Each is applied to the present script."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from helpers import ROOT, curves, episodes, fresh, python, same, saved_state, summary, train

import ppo_continuous_action as ppo
from onefile_rl import cli
from onefile_rl.runs.scripts import import_file

CUE, BLIND = (f"benchmarks.small_tasks:small/{name}-v0" for name in ("Cue", "BlindPendulum"))
FLAGS = {
    "atari": {
        "env_id": "ALE/Pong-v5",
        "env_kwargs": {"max_episode_steps": 300},
        "channels": (2, 2),
        "num_envs": 1,
        "eval_episodes": 1,
    },
    "crossq": {"env_id": "Hopper-v5", "obs_history": 2},
    "discrete": {"env_id": "CartPole-v1", "obs_history": 2},
    "her": {"env_id": "toy_envs:Dial-v0"},
    "recurrent": {"env_id": BLIND, "sequence_length": 4},
    "trpo": {"env_id": "Hopper-v5", "obs_history": 2},
}


def patched(name):
    base = ROOT / f"{'sac' if name in ('crossq', 'her') else 'ppo'}_continuous_action.py"
    subprocess.run(["patch", "--fuzz=0", "-o", f"{name}.py", base, ROOT / f"examples/forks/{name}.patch"], check=True)
    assert Path(f"{name}.py").read_text().split("# ======== 6.")[1] == base.read_text().split("# ======== 6.")[1]
    return import_file(Path(f"{name}.py"))


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "examples/forks").glob("*.patch")))
def test_a_fork_resumes_exactly_evaluates_and_exports(name, capsys):
    fork, flags = patched(name), FLAGS[name] | {"anneal_lr": False}
    whole, resumed = train(fork, **flags, total_timesteps=256), train(fork, **flags)
    fork.train(fork.Args(resume=resumed, total_timesteps=256))
    assert same(saved_state(whole), saved_state(resumed)) and episodes(whole) == episodes(resumed)
    fork.evaluate_saved(resumed, fork.Args(evaluate=resumed))
    assert f"eval_return {summary(whole)['eval_return']:.2f}" in capsys.readouterr().out.splitlines()[-1]
    assert cli.run(["export", str(resumed)]) == 0 and (resumed / "policy.onnx").exists()
    assert "left out" not in capsys.readouterr().err


def test_refreshing_keeps_the_patches_or_follows_the_script_or_names_a_conflict():
    def refresh(old="", new=""):
        script.write_text(script.read_text().replace(old, new))
        status = subprocess.run(["examples/forks/refresh.sh"], capture_output=True).returncode
        return status, Path("examples/forks/trpo.patch").read_text()

    shutil.copytree(ROOT / "examples/forks", "examples/forks")
    shutil.copy(ROOT / "sac_continuous_action.py", ".")
    script = Path(shutil.copy(ppo.__file__, "."))
    assert refresh()[0] == 0
    for patch in Path("examples/forks").glob("*.patch"):
        assert patch.read_text() == (ROOT / patch).read_text(), "run examples/forks/refresh.sh"
    status, text = refresh("Copies of the task. Left out", "Envs. Left out")  # One of its lines of context.
    assert "Envs. Left out" in text
    assert refresh("loss = policy_loss + args.vf_coef", "loss = policy_loss + 2 * args.vf_coef") == (1, text)
    assert "<<<<<<<" in Path("runs/forks/trpo.py").read_text()


def test_the_discrete_fork_solves_cartpole_through_its_vector_entry_point():
    fork = patched("discrete")
    assert summary(fork.train(fork.Args(total_timesteps=60_000, vectorized=True, seed=101)))["eval_return"] >= 475


def test_trpo_solves_a_linear_system_and_fills_its_trust_region():
    fork, matrix = patched("trpo"), torch.tensor([[4.0, 1], [1, 3]])
    solution = fork.conjugate_gradients(lambda vector: matrix @ vector, torch.tensor([1.0, 2]), 2)
    assert solution.tolist() == pytest.approx([1 / 11, 7 / 11])
    folder = train(fork, env_id="Pendulum-v1", num_steps=128, total_timesteps=1024, max_kl=0.02)
    assert 0.01 < max(kl for _, kl in curves(folder)["losses/kl"]) <= 0.02


def test_the_recurrent_fork_remembers_a_cue_and_so_does_its_export():
    fork = patched("recurrent")
    folder = fork.train(fork.Args(env_id=CUE, num_envs=16, num_steps=16, total_timesteps=12_000, eval_episodes=32))
    assert summary(folder)["eval_return"] == 1
    assert cli.run(["export", str(folder)]) == 0
    assert "return 1.00" in python(ROOT / "examples/run_onnx.py", folder).stdout


@pytest.mark.parametrize("flags", [{"env_id": CUE}, {"env_id": "toy_batches:Relay", "vectorized": True}])
def test_an_update_unrolls_the_states_that_collecting_had(flags):
    fork = patched("recurrent")
    state, args = fresh(fork, **flags, num_envs=3, sequence_length=8, norm_obs=False)
    rollout = [fork.collect(state, args) for _ in range(2)][-1]
    sequences = (fork.as_sequences(column, args) for column in rollout[:3])
    features, _ = state.agent.remember(rollout.obs.flatten(0, 1), rollout.states.flatten(0, 1))
    assert torch.allclose(state.agent.unroll(*sequences), fork.as_sequences(features.view(16, 3, -1), args), atol=1e-6)
    is_first = rollout.obs[..., 0] != 0 if flags["env_id"] == CUE else rollout.obs[..., 2] == 0
    assert torch.equal(rollout.states.eq(0).all(dim=-1), is_first)


def test_a_rollout_is_rounded_up_to_whole_sequences():
    fork = patched("recurrent")
    fork.fill_in_flags(args := fork.Args(env_id=CUE, num_envs=20))
    assert (args.num_steps, args.sequence_length) == (112, 16)


def test_hindsight_draws_evenly_from_the_rest_of_the_same_episode():
    fork = patched("her")
    buffer = fork.ReplayBuffer(12, fork.Spaces(1, (1,), [-1.0], [1.0], 0), fork.Args(num_envs=2, norm_obs=False))
    for t in range(8):  # The ring holds steps 2 to 7. Env 0 ends an episode at step 4, and env 1 never.
        names, never = torch.tensor([[t], [100 + t]]), torch.zeros(2, dtype=bool)
        buffer.add(names, names, names, never, never, torch.tensor([t == 4, False]))
    for slot, expected in (4, [2, 3, 4]), (8, [4]), (10, [5, 6, 7]), (9, [104, 105, 106, 107]), (3, [107]):
        drawn, counts = np.unique(buffer.later_obs(np.full(6000, slot)), return_counts=True)
        assert drawn.tolist() == expected and counts == pytest.approx(6000 / len(expected), rel=0.15)


def test_a_swapped_goal_brings_its_own_reward_and_ending():
    fork = patched("her")
    obs = torch.tensor([[0.0, 0, 9, 9]] * 3, dtype=torch.float64)
    next_obs = obs + torch.tensor([1, 2, 0, 0])
    batch = fork.Batch(obs, None, next_obs, -torch.ones(3), torch.zeros(3, dtype=bool), None, None)
    task = fork.Env(fork.Args(**FLAGS["her"]), 0).task
    fork.swap_goals(batch, np.array([[1.0, 2, 9, 9], [3, 4, 9, 9]]), task)
    assert batch.obs[:, 2:].tolist() == batch.next_obs[:, 2:].tolist() == [[1, 2], [3, 4], [9, 9]]
    assert (batch.rewards.tolist(), batch.terminated.tolist()) == ([0, -1, -1], [True, False, False])
    task.unwrapped.compute_reward = lambda achieved, goal, _: -np.linalg.norm(achieved - goal)
    with pytest.raises(fork.UserError, match="a reward for each row"):
        fork.swap_goals(batch, np.zeros((2, 4)), task)


def test_hindsight_learns_a_goal_that_is_hardly_ever_met_and_refuses_other_tasks():
    fork = patched("her")
    small = {"hidden_sizes": (32, 32), "batch_size": 64, "eval_episodes": 20, "total_timesteps": 8000}
    small |= {"policy_lr": 3e-3, "q_lr": 3e-3, "policy_frequency": 1}
    assert summary(fork.train(fork.Args(**FLAGS["her"], **small)))["success_rate"] >= 0.8
    with pytest.raises(fork.UserError, match="no goal env"):
        train(fork, env_id="Pendulum-v1")


def test_the_atari_fork_learns_from_bytes_and_signs_and_scores_in_full():
    fork = patched("atari")
    fork.make_env = lambda _args: toy_envs.Lamp()
    rollout = fork.collect(*fresh(fork))
    assert rollout.obs.dtype == torch.uint8 and set(rollout.rewards.flatten().tolist()) == {0, 1}
    assert summary(train(fork, total_timesteps=512, eval_episodes=10))["eval_return"] == 5


def test_the_atari_fork_names_its_packages_and_the_script_names_the_forks(monkeypatch):
    with pytest.raises(ppo.UserError, match="atari.patch"):
        train(ppo, env_id="ale_py:ALE/Pong-v5")
    with pytest.raises(ppo.UserError, match="discrete.patch"):
        train(ppo, env_id="CartPole-v1")
    fork = patched("atari")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "cv2")
    with pytest.raises(fork.UserError, match="pip install ale-py opencv-python-headless"):
        train(fork, **FLAGS["atari"])
