"""What earlier releases stored, and forks of them, must keep working."""

import gzip
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, contents, episodes, python, same, saved_state, small, summary, train, words

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from onefile_rl import cli

OLD_SCALING = {"ppo": {"obs_clip": 3, "reward_clip": 10}, "sac": {"obs_clip": 10, "reward_clip": 10}}


def released(script, name=None):
    path = Path("old", name or Path(script.__file__).name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.decompress((ROOT / f"tests/fixtures/release-0.1/{script.__name__}.py.gz").read_bytes()))
    return path


def evaluated(script, folder, capsys):
    capsys.readouterr()
    script.evaluate_saved(folder, script.Args(evaluate=folder))
    printed = capsys.readouterr()
    return float(printed.out.split("eval_return")[1].split()[0]), printed.err


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/fixtures").glob("format-*/*")), ids=lambda path: path.name)
def test_stored_runs_of_every_format_open(stored, capsys):
    script, folder = {"ppo": ppo, "sac": sac}[stored.name], Path(shutil.copytree(stored, "run"))
    before, rows, files = summary(folder), episodes(folder), contents(folder)
    assert evaluated(script, folder, capsys) == (pytest.approx(before["eval_return"], rel=1e-3), "")
    assert script.load_policy(folder, best=True)(torch.zeros(1, 7)).shape == (1, 1) and contents(folder) == files
    script.train(script.Args(resume=folder, total_timesteps=2 * before["global_step"]))
    assert episodes(folder)[: len(rows)] == rows and len(episodes(folder)) > len(rows) > 0


def test_a_run_from_before_a_flag_existed_goes_on_without_it():
    folder = Path(shutil.copytree(ROOT / "tests/fixtures/format-1/ppo", "run"))
    ppo.train(ppo.Args(resume=folder, total_timesteps=512))
    args = ppo.saved_args(folder, ppo.Args(), set())
    assert (args.activation, args.critic_layer_norm, args.weight_decay, args.obs_clip) == ("tanh", False, 0, 10)
    with pytest.raises(ppo.UserError, match="--weight-decay 0.2 contradicts"):
        ppo.train(ppo.Args(resume=folder, weight_decay=0.2))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_older_sac_run_keeps_adam_and_uniform_replay(version):
    args = sac.saved_args(ROOT / f"tests/fixtures/format-{version}/sac", sac.Args(), set())
    assert (args.soap, args.recency) == (False, 0)


def test_a_run_of_the_last_release_goes_on_exactly_as_it_would_have(script, capsys):
    flags = small(script, env_id="Hopper-v5", obs_history=2, anneal_lr=False, total_timesteps=256)
    flags |= {"autotune": False, "alpha": 0.003} if script is sac else {}
    for name, steps in ("half", 256), ("whole", 512):
        assert python(released(script), *words(flags | {"run_dir": name, "total_timesteps": steps})).returncode == 0
    assert evaluated(script, Path("half"), capsys) == (round(summary(Path("half"))["eval_return"], 2), "")
    resumed = script.train(script.Args(resume="half", total_timesteps=512))
    fresh = script.train(script.Args(**script.saved_flags(resumed)))
    assert script.saved_flags(resumed).items() >= OLD_SCALING[script.ALGORITHM].items()
    for folder in resumed, fresh:
        assert episodes(folder) == episodes(Path("whole"))
        assert same(*(saved_state(path)["agent"]["actor.0.weight"] for path in (folder, Path("whole"))))


def test_the_changelogs_flags_bring_back_the_last_releases_default(script):
    rows = [
        row
        for row in (ROOT / "CHANGELOG.md").read_text().splitlines()
        if f"{script.ALGORITHM.upper()}'s default" in row
    ]
    flags = small(script, env_id="Hopper-v5", total_timesteps=256)
    flags.pop("update_epochs", None)
    assert python(released(script), *words(flags | {"run_dir": "old-run"})).returncode == 0
    upgrade_step = rows[0].split("`")[-2].split() + words(OLD_SCALING[script.ALGORITHM])
    assert episodes(script.train(script.parse_args(words(flags) + upgrade_step))) == episodes(Path("old-run"))


def test_the_reference_preset_gives_the_last_releases_episodes(script):
    flags = {"env_id": "Hopper-v5", "preset": "reference", "total_timesteps": 256}
    assert python(released(script), *words(small(script, run_dir="run", **flags))).returncode == 0
    assert episodes(train(script, **flags)) == episodes(Path("run"))


def test_a_fork_of_the_last_release_is_swept_reported_and_exported(capsys):
    fork = released(ppo, "fork.py")
    wrapped = "return gym.wrappers.ClipAction(gym.make(args.env_id, **args.env_kwargs | kwargs))\n#"
    fork.write_text(fork.read_text().replace("return gym.make(args.env_id,", wrapped))
    flags = ["--script", fork, "--out", "out", "--env-ids", "Pendulum-v1", "--", "--total-timesteps", 64]
    assert python("-m", "onefile_rl", "sweep", *flags).returncode == 0
    folder = Path("out/Pendulum-v1__seed=1")
    assert (
        cli.run(["report", "out"]) == cli.run(["export", str(folder), "--format", "torch", "--script", str(fork)]) == 0
    )
    printed = capsys.readouterr().out
    assert "| fork | 1 seed |" in printed and "must first pass through ClipAction" in printed
