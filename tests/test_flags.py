"""Flags as people type them, and the refusals."""

import dataclasses
import math
import re
import sys
from pathlib import Path

import pytest
from helpers import python, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl.extras.memory import memory_limit

CLEANRL = """--exp-name x --seed 3 --no-torch-deterministic --no-cuda --no-track --wandb-project-name p --wandb-entity e
    --no-capture-video --env-id Hopper-v4 --total-timesteps 1000 --num-envs 1 --gamma 0.9 --save-model """
CLEANRL_OWN = {
    "ppo": """--learning-rate 1e-3 --num-steps 64 --no-anneal-lr --gae-lambda 0.9 --num-minibatches 4 --update-epochs 2
        --no-norm-adv --clip-coef 0.1 --no-clip-vloss --ent-coef 0.01 --vf-coef 1 --max-grad-norm 1 --target-kl 0.02""",
    "sac": """--buffer-size 1000 --tau 0.01 --batch-size 4 --learning-starts 100 --policy-lr 1e-3 --q-lr 1e-3
        --policy-frequency 3 --target-network-frequency 2 --alpha 0.1 --no-autotune""",
}


def refusal(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["script", *map(str, arguments)])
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
        ppo: {"num_envs": 1, "steps_per_env": 2048, "num_minibatches": 32, "update_epochs": 10, "learning_rate": 3e-4,
              "anneal_lr": True, "gamma": 0.99, "gae_lambda": 0.95, "clip_coef": 0.2, "clip_vloss": True,
              "norm_adv": True, "ent_coef": 0, "vf_coef": 0.5, "max_grad_norm": 0.5, "target_kl": None,
              "hidden_sizes": (64, 64), "log_std_init": 0, "norm_obs": True, "norm_reward": True,
              "recompute_adv": False, "scale_actions": False, "shared_trunk": False, "activation": "tanh",
              "init_gain": math.sqrt(2), "critic_layer_norm": False, "weight_decay": 0, "obs_clip": 10,
              "adv_eps": 1e-8},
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
    others = bool, str, str | None, Path | None, script.JsonObject, tuple[str, ...]
    numbers = [flag.name for flag in dataclasses.fields(script.Args) if flag.type not in others]
    assert len(numbers) > 20
    for name in numbers:
        for bad in math.nan, math.inf, -1e40:
            with pytest.raises(script.UserError, match=name.replace("_", "-")):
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
    (["--env-id", "CartPole-v1"], "try Pendulum-v1, or for discrete actions the fork"),
    (["--env-id", "hard_envs:BareReset-v0"], "must return (observation, info)"),
    (["--env-id", "hard_envs:NoSeed-v0"], "reset(self, *, seed=None, options=None)"),
    (["--env-id", "hard_envs:OldStep-v0"], "must return (observation, reward, terminated, truncated, info)"),
    (["--env-id", "hard_envs:Echo-v0", "--env-kwargs", '{"declared": 5}'], "observes 2 numbers but declares 5"),
    (["--env-id", "toy_envs:Counter-v0", "--env-kwargs", '{"low": 0, "high": 0}'], "ctrlrange"),
    (["--env-id", "hard_envs:OneWorld-v0"], "share state"),
    (["--num-envs", "1", "--env-id", "hard_envs:OnePort-v0"], "--num-envs 1 --eval-episodes 0"),
    (["--env-id", "Pendulum-v1", "--hidden-sizes", *["4096"] * 4000], "--hidden-sizes"),
    (["--env-id", "Pendulum-v1", "--eval-env-kwargs", '{"no_such_option": 2}'], "no_such_option"),
    (["--env-id", "Pendulum-v1", "--wrappers", "toy_envs:NoSuchWrapper"], "NoSuchWrapper"),
    (["--env-id", "Pendulum-v1", "--wrappers", "gymnasium.wrappers:TimeLimit"], "max_episode_steps"),
    (["--env-id", "Pendulum-v1", "--wrappers", "builtins:id"], "it returned"),
    (["--env-kwargs", '{"a": ' + "[" * 200 + "]" * 200 + "}"], "32 levels"),
    (["--env-kwargs", "[1]"], "--env-kwargs must be a dict"),
    (["--init-from", "nowhere"], "does not exist"),
    (["--env-id", "toy_envs:Pictures-v0"], "images"),
    (["--env-id", "toy_envs:Pictures-v0", "--env-kwargs", '{"nested": true}'], "images"),
    (["--env-kwargs", '{"no_such_option": 1}'], "no_such_option"),
    (["--env-kwargs", '{"xml_file": "./missing.xml"}'], "missing.xml"),
    (["--resume", "nowhere"], "does not exist"),
    (["--evaluate", "nowhere"], "does not exist"),
    (["--resume", "a", "--evaluate", "a"], "not both"),
    (["--best"], "--evaluate"),
    (["--env-id", "Pendulum-v1", "--run-dir", "/dev/null/run"], "another --run-dir"),
], ids=lambda value: value[-1][:30] if isinstance(value, list) else "")  # fmt: skip
def test_mistakes_get_a_message_and_no_folder(script, monkeypatch, tmp_path, arguments, message):
    assert message in refusal(script, monkeypatch, *arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["{xml_file: 1}", "[" * 100_000], ids=["unquoted", "deep"])
def test_env_kwargs_must_be_a_json_object(monkeypatch, capsys, text):
    assert re.search("JSON|double quotes", refusal(ppo, monkeypatch, "--env-kwargs", text) + capsys.readouterr().err)


@pytest.mark.parametrize(("option", "what"), [("nan_reward_at", "a reward"), ("nan_obs_at", "an observation")])
def test_non_finite_numbers_stop_the_run_with_a_good_checkpoint(script, option, what):
    with pytest.raises(script.UserError, match=f"{what} went non-finite at step 80"):
        train(script, env_kwargs={option: 40}, checkpoint_every=64, run_dir="run")
    assert saved_state(Path("run"))["envs"]["global_step"] == 78 and not Path("run/summary.json").exists()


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
        ({"env_kwargs": {"bug_at": 1}}, FileNotFoundError),
        ({"wrappers": ("toy_envs:broken",)}, KeyError),
    ]:
        with pytest.raises(error):
            refusal(script, monkeypatch, *words(small(script, **flags)))


def test_a_folder_that_holds_a_run_is_refused(script):
    before = summary(train(script, run_dir="run"))
    with pytest.raises(script.UserError, match="already holds a run"):
        train(script, run_dir="run", seed=2)
    assert summary(Path("run")) == before


@pytest.mark.parametrize(
    "flags", [{"gamma": None}, {"gamma": "0.9"}, {"hidden_sizes": 64}, {"anneal_lr": "no"}], ids=str
)
def test_a_value_of_the_wrong_type_is_refused_by_name(script, flags):
    with pytest.raises(script.UserError, match=next(iter(flags)).replace("_", "-")):
        script.Args(**flags)


def test_work_without_end_is_refused():
    with pytest.raises(ppo.UserError, match="--update-epochs"):
        ppo.Args(update_epochs=10**12)
    with pytest.raises(sac.UserError, match="a batch would take .* lower --batch-size"):
        train(sac, batch_size=10**6, hidden_sizes=(2048,) * 20)


@pytest.mark.parametrize(("cgroup", "file"), [
    ("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/docker/x\n3:cpu:/", "memory/memory.limit_in_bytes"),
])  # fmt: skip
def test_a_containers_memory_limit_counts(tmp_path, cgroup, file):
    files = {"proc/self/cgroup": cgroup, "proc/self/limits": "", "sys/fs/cgroup/memory.max": "max"}
    for name, text in (files | {f"sys/fs/cgroup/{file}": "400000000\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == 4e8


def test_the_rollout_keeps_its_size_whichever_flag_is_given():
    def shape(args):
        ppo.fill_in_flags(args)
        return args.num_envs, args.num_steps

    assert shape(ppo.parse_args(["--num-steps", "2048"])) == (1, 2048)
    assert shape(ppo.Args(num_steps=128)) == (16, 128)
    assert shape(dataclasses.replace(ppo.Args(), num_envs=1)) == (1, 2048)
    assert shape(dataclasses.replace(ppo.Args(num_steps=8), num_envs=1, num_minibatches=1)) == (1, 8)
    assert shape(ppo.Args(preset="reference", num_steps=128)) == (1, 128)


def test_replace_changes_one_flag_and_no_other(script):
    for preset in "fast", "reference":
        args = script.Args(preset=preset)
        assert dataclasses.asdict(dataclasses.replace(args, gamma=0.9)) == dataclasses.asdict(args) | {"gamma": 0.9}


def test_the_cpu_is_the_default(script):
    assert not script.Args().cuda


def test_help_is_grouped_with_the_task_first_and_shows_the_reference(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    with pytest.raises(SystemExit):
        script.parse_args(["--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert text.index("Task and budget") < text.index("--total-timesteps") < text.index("--gamma") < text.index("Speed")
    assert f"reference: {script.REFERENCE['hidden_sizes']})" in text and "Discount per step" in text
