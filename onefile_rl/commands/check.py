"""`onefile-rl check`: whether a task will train and resume, and what to mend if not."""

import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env

from onefile_rl.commands.describe import describe_task, show_layout
from onefile_rl.errors import UserError
from onefile_rl.extras import trial
from onefile_rl.runs.protocol import Env, Episode, Flags, Script
from onefile_rl.runs.scripts import find_script, import_script

MAX_STEPS, MAX_SECONDS = 3000, 3.0
# gymnasium's advice on these does not apply: the scripts scale observations and actions themselves.
IRRELEVANT = "infinity|symmetric and normalized|different from the unwrapped|alternative render modes"


class Finding(NamedTuple):
    level: str  # ok, note or FAIL.
    text: str


class Sample(NamedTuple):
    """Some steps of random actions."""

    actions: list[np.ndarray]
    obs: np.ndarray
    rewards: np.ndarray
    episodes: list[Episode]
    seconds: float


def play_randomly(env: Env) -> Sample:
    space = env.task.action_space
    space.seed(0)
    env.reset(0)
    taken: list[np.ndarray] = []
    obs, rewards, episodes, seconds = [env.obs], [], [], 0.0
    while len(taken) < MAX_STEPS and seconds < MAX_SECONDS:
        taken.append(np.asarray(space.sample()))
        start = time.perf_counter()
        next_obs, reward, _, _, _, episode = env.step_and_reset(taken[-1])
        seconds += time.perf_counter() - start
        obs.append(next_obs)
        rewards.append(reward)
        episodes += [episode] if episode else []
    return Sample(taken, np.array(obs), np.array(rewards), episodes, seconds)


def examine_spaces(task: gym.Env[Any, Any]) -> Iterator[Finding]:
    description = describe_task(task)
    yield Finding("ok", f"observations are flattened as {show_layout(description['observation'])}")
    yield Finding("ok", f"actions are {' '.join(str(task.action_space).split())}")
    low, high = (np.array(description.get(key, []), float) for key in ("action_low", "action_high"))
    if not (np.abs([low, high]) < 1e30).all():
        yield Finding("note", "some actions have no bounds: PPO trains, but give them bounds for SAC")
    if fixed := np.flatnonzero(low == high).tolist():
        yield Finding("note", f"the actions {fixed} cannot move: give their actuators a ctrlrange")
    if description["wrappers"]:
        yield Finding("ok", f"wrappers: {', '.join(description['wrappers'])}")
    if description["control_period"]:
        yield Finding("ok", f"a step lasts {description['control_period']:g} s")


def ask_gymnasium(task: gym.Env[Any, Any]) -> Iterator[Finding]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_env(task, skip_render_check=True, skip_close_check=True)
            complaints = []
        except Exception as error:
            complaints = [f"{type(error).__name__}: {error}"]
    complaints += [str(warning.message) for warning in caught if not re.search(IRRELEVANT, str(warning.message))]
    for complaint in dict.fromkeys(complaints):
        plain = " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", complaint).split())
        yield Finding("note", f"gymnasium's checker objects, and other libraries may too: {plain[:300]}")
    if not complaints:
        yield Finding("ok", "gymnasium's checker has no complaint")


def examine_numbers(sample: Sample) -> Iterator[Finding]:
    for name, values in ("an observation", sample.obs), ("a reward", sample.rewards[:, None]):
        for step, feature in np.argwhere(~np.isfinite(values))[:1]:
            where = f" in feature {feature}" if values is sample.obs else ""
            yield Finding("FAIL", f"{name} is not finite{where} at step {step}: look for a division by 0 in the env")
            return
    spreads = sample.obs.std(axis=0)
    constant = spreads <= 1e-13 * np.abs(sample.obs).max(axis=0)
    if constant.all():
        yield Finding("note", "no feature ever varies, so the policy is blind: check what step returns")
    else:
        sizes = f"from {sample.obs.min():.3g} to {sample.obs.max():.3g}"
        scales = f"standard deviations from {spreads[~constant].min():.3g} to {spreads.max():.3g}"
        yield Finding("ok", f"observations lie {sizes}, with {scales}; the default preset standardises them")
        if constant.any():
            features = np.flatnonzero(constant).tolist()
            listed = str(features) if len(features) <= 12 else f"{features[:12]} and {len(features) - 12} more"
            yield Finding(
                "note", f"the features {listed} never vary under random actions: check that they are wired up"
            )
    rewards = sample.rewards
    if not rewards.any():
        yield Finding("note", "random actions earned no reward, so learning may never start: add a shaping term")
    else:
        share = f"{np.mean(rewards != 0):.0%} of steps pay"
        yield Finding("ok", f"rewards lie from {rewards.min():.3g} to {rewards.max():.3g}, and {share}")


def examine_episodes(sample: Sample, time_limit: int | None) -> Iterator[Finding]:
    episodes = sample.episodes
    if episodes:
        length, total = np.mean([(episode.length, episode.total_reward) for episode in episodes], axis=0)
        yield Finding("ok", f"a random episode lasts {length:.0f} steps and returns {total:.4g}")
        if terms := sorted({key for episode in episodes for key in episode.terms}):
            yield Finding("ok", f"TensorBoard will show {', '.join(f'info/{key}' for key in terms)}")
    if not time_limit:
        yield Finding("note", "it declares no time limit: unless it ends by itself, register it with max_episode_steps")
    if unstable := sum(episode.ending == "unstable" for episode in episodes):
        advice = "lower the gears or the timestep"
        yield Finding("note", f"the simulation went unstable in {unstable} of {len(episodes)} episodes: {advice}")
    rate = len(sample.rewards) / sample.seconds
    advice = "; try --num-workers, or SAC, which needs fewer steps" if rate < 3000 else ""
    yield Finding(
        "ok", f"{rate:.0f} steps per second, so 1M steps take {1e6 / rate / 60:.1f} minutes in the env{advice}"
    )


def examine_replay(script: Script, args: Flags, sample: Sample) -> Iterator[Finding]:
    """As resuming does: a new copy goes straight to a later episode, with other global generators."""
    lengths = [episode.length for episode in sample.episodes]
    number = max(0, len(lengths) - 1)
    first = sum(lengths[:number])
    stop = min(first + 300, sum(lengths) or len(sample.actions))
    env = script.env(args, 1)
    with env.task, trial.seeded(1):
        env.reset(number)
        for step in range(first, stop):
            obs, reward, _, _ = env.step(sample.actions[step])
            if not np.array_equal(obs, sample.obs[step + 1]) or reward != sample.rewards[step]:
                advice = "draw only from self.np_random, and keep nothing across resets"
                yield Finding("note", f"an episode does not replay, so a run cannot resume exactly: {advice}")
                return
    yield Finding("ok", "an episode replays exactly, so runs resume exactly")


def examine(script: Script, args: Flags) -> Iterator[Finding]:
    env = trial.open_env(script, args)
    with env.task as task:
        trial.try_one_step(env, args)
        trial.refuse_normalising_wrappers(task)
        yield from examine_spaces(env.task.env)
        if trial.keeps_state(env):
            yield Finding("note", f"it {trial.KEEPS_STATE}")
        if reason := trial.why_only_one_copy(script, env, args):
            yield Finding("FAIL", f"{reason}. As it is, it trains only with --num-envs 1 --eval-episodes 0")
        else:
            yield Finding("ok", "copies run side by side, and share no state")
        yield from ask_gymnasium(env.task.env)
    env = script.env(args, 1)
    with env.task, trial.seeded(0):
        sample = play_randomly(env)
    yield from examine_numbers(sample)
    yield from examine_episodes(sample, env.task.spec.max_episode_steps if env.task.spec else None)
    if args.vectorized:
        yield Finding("note", "all that was of a batch of one. A batched env resumes with fresh episodes")
    else:
        yield from examine_replay(script, args, sample)


def check(script_path: Path, env_id: str, **flags: Any) -> int:
    """Prints the findings, and returns the exit status."""
    script, failed = import_script(find_script(script_path)), False
    try:
        for finding in examine(script, script.args(env_id=env_id, **flags)):
            print(f"{finding.level:5}{finding.text}", flush=True)
            failed |= finding.level == "FAIL"
    except (UserError, script.error) as error:
        print(f"FAIL {error}")
        failed = True
    print(f"{env_id} cannot be trained on as it is." if failed else f"{env_id} is ready to train.")
    return int(failed)
