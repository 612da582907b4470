"""Flags as people type them, and the refusals."""

import dataclasses
import math
import sys
from pathlib import Path

import pytest
from helpers import python, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac

CLEANRL = """--exp-name x --seed 3 --no-torch-deterministic --no-cuda --no-track --wandb-project-name p --wandb-entity e
    --no-capture-video --env-id Hopper-v4 --total-timesteps 1000 --num-envs 1 --gamma 0.9 --save-model """
CLEANRL_OWN = {
    "ppo": """--learning-rate 1e-3 --num-steps 64 --no-anneal-lr --gae-lambda 0.9 --num-minibatches 4 --update-epochs 2
        --no-norm-adv --clip-coef 0.1 --no-clip-vloss --ent-coef 0.01 --vf-coef 1 --max-grad-norm 1 --target-kl 0.02""",
    "sac": """--buffer-size 1000 --tau 0.01 --batch-size 4 --learning-starts 100 --policy-lr 1e-3 --q-lr 1e-3
        --policy-frequency 3 --target-network-frequency 2 --alpha 0.1 --no-autotune""",
}


def refusal(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["script", *arguments])
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)  # So that it is put back.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", ".")  # Or main sets it for every later test.
    with pytest.raises(SystemExit) as stop:
        script.main()
    assert stop.value.code
    return str(stop.value.code)


def test_cleanrl_command_lines_parse(script):
    args = script.parse_args((CLEANRL + CLEANRL_OWN[script.ALGORITHM]).split())
    assert (args.seed, args.gamma, args.cuda, args.wandb_entity) == (3, 0.9, False, "e")


@pytest.mark.parametrize(
    "typed", ["--total-timesteps 2e6", "--total_timesteps=2_000_000", "--total-timesteps 2000000.0"]
)
def test_counts_as_people_type_them(script, typed):
    assert repr(script.parse_args(typed.split()).total_timesteps) == "2000000"


def test_the_reference_presets():
    expected = {
        ppo: {"num_envs": 1, "num_steps": 2048, "num_minibatches": 32, "update_epochs": 10, "learning_rate": 3e-4,
              "anneal_lr": True, "gamma": 0.99, "gae_lambda": 0.95, "clip_coef": 0.2, "clip_vloss": True,
              "norm_adv": True, "ent_coef": 0, "vf_coef": 0.5, "max_grad_norm": 0.5, "target_kl": None,
              "hidden_sizes": (64, 64), "log_std_init": 0, "norm_obs": True, "norm_reward": True,
              "recompute_adv": False, "scale_actions": False, "shared_trunk": False, "activation": "tanh",
              "init_gain": math.sqrt(2), "critic_layer_norm": False, "weight_decay": 0, "obs_clip": 10},
        sac: {"num_envs": 1, "buffer_size": 10**6, "gamma": 0.99, "tau": 0.005, "batch_size": 256,
              "learning_starts": 5000, "policy_lr": 3e-4, "q_lr": 1e-3, "policy_frequency": 2, "autotune": True,
              "target_network_frequency": 1, "hidden_sizes": (256, 256), "updates_per_step": 1, "actor_catch_up": True,
              "alpha_init": 1, "alpha": 0.2, "entropy_per_dim": -1, "norm_obs": False, "norm_reward": False,
              "anneal_lr": False, "max_grad_norm": 0},
    }  # fmt: skip
    for script, flags in expected.items():
        for args in script.Args(preset="reference"), script.parse_args(["--preset", "reference"]):
            assert {name: getattr(args, name) for name in flags} == flags


def test_a_flag_beats_the_preset_even_at_its_default(script):
    envs = script.Args().num_envs
    assert script.parse_args(["--num-envs", str(envs), "--preset=reference", "--norm-obs"]).num_envs == envs
    assert script.Args(preset="reference", num_envs=envs).num_envs == envs
    assert not ppo.parse_args(["--preset", "reference", "--no-clip-vloss"]).clip_vloss


def test_every_number_has_a_range(script):
    numbers = [
        f.name
        for f in dataclasses.fields(script.Args)
        if f.type.split()[0] not in ("bool", "str", "Path", "JsonObject")
    ]
    assert len(numbers) > 20
    for name in numbers:
        for bad in math.nan, math.inf, -1e40:
            with pytest.raises(script.UserError, match=script.flag(name)):
                script.Args(**{name: (bad,) if name == "hidden_sizes" else bad})


@pytest.mark.parametrize(("arguments", "message"), [
    (["--gamma", "1.5"], "--gamma must be a number from 0 to 1"),
    (["--num-envs", "0"], "--num-envs must be"),
    (["--total-timesteps", "1.5"], "--total-timesteps must be a whole number"),
    (["--total-timesteps", "nan"], "--total-timesteps must be"),
    (["--env-id", "HalfChetah-v5"], "did you mean HalfCheetah-v5?"),
    (["--env-id", "hopper-v5"], "did you mean Hopper-v5?"),
    (["--env-id", "Hopper-v9"], "did you mean Hopper-v5?"),
    (["--env-id", "Hopper-v2"], "cannot make Hopper-v2"),
    (["--env-id", "no_such_module:Thing-v0"], "no_such_module"),
    (["--env-id", "CartPole-v1"], "continuous Box"),
    (["--env-id", "toy_envs:Pictures-v0"], "images"),
    (["--env-id", "toy_envs:Pictures-v0", "--env-kwargs", '{"nested": true}'], "images"),
    (["--env-kwargs", '{"no_such_option": 1}'], "no_such_option"),
    (["--env-kwargs", '{"xml_file": "./missing.xml"}'], "missing.xml"),
    (["--resume", "nowhere"], "does not exist"),
    (["--evaluate", "nowhere"], "does not exist"),
    (["--resume", "a", "--evaluate", "a"], "not both"),
    (["--best"], "--evaluate"),
    (["--env-id", "Pendulum-v1", "--run-dir", "/dev/null/run"], "another --run-dir"),
], ids=lambda value: value[-1] if isinstance(value, list) else "")  # fmt: skip
def test_mistakes_get_a_message_and_no_folder(script, monkeypatch, tmp_path, arguments, message):
    assert message in refusal(script, monkeypatch, *arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["{xml_file: 1}", "[1]"])
def test_env_kwargs_must_be_a_json_object(monkeypatch, capsys, text):
    refusal(ppo, monkeypatch, "--env-kwargs", text)
    assert "JSON" in capsys.readouterr().err


@pytest.mark.parametrize(("option", "what"), [("nan_reward_at", "a reward"), ("nan_obs_at", "an observation")])
def test_non_finite_numbers_stop_the_run_and_spare_the_checkpoint(script, option, what):
    with pytest.raises(script.UserError, match=f"{what} went non-finite at step 80"):
        train(script, env_kwargs={option: 40}, checkpoint_every=64, run_dir="run")
    assert saved_state(Path("run"))["envs"]["global_step"] == 64 and not Path("run/summary.json").exists()


def test_a_huge_learning_rate_ends_in_a_message(script):
    rates = {"learning_rate": 1e20} if script is ppo else {"q_lr": 1e20, "prioritized_replay": True}
    result = python(script.__file__, *words(small(script, env_id="Pendulum-v1", run_dir="run", **rates)))
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "went non-finite at step" in result.stderr
    assert all(parameter.isfinite().all() for parameter in script.load_policy("run").parameters())


def test_a_bug_in_the_users_env_keeps_its_traceback(script, monkeypatch, tmp_path):
    (tmp_path / "needs_more.py").write_text("import a_missing_library")
    for flags, error in [
        ({"env_id": "toy_envs:Broken-v0"}, KeyError),
        ({"env_kwargs": {"bug_at": 5}}, FileNotFoundError),
        ({"env_id": "needs_more:Thing-v0"}, ModuleNotFoundError),
    ]:
        with pytest.raises(error):
            refusal(script, monkeypatch, *words(small(script, **flags)))


def test_a_folder_that_holds_a_run_is_refused(script):
    before = summary(train(script, run_dir="run"))
    with pytest.raises(script.UserError, match="already holds a run"):
        train(script, run_dir="run", seed=2)
    assert summary(Path("run")) == before
