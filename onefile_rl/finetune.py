"""--init-from: a new run that starts from another run's networks and normalisers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# These belong to one run alone, as do the script's OPERATING_FLAGS.
NOT_INHERITED = {"seed", "total_timesteps", "exp_name", "best", "sampled"}


def inherit_flags(script: Any, args: Any) -> Any:
    """The source's flags, under those that were given."""
    source: Path = args.init_from
    if args.run_dir and args.run_dir.resolve().is_relative_to(source.resolve()):
        raise script.UserError(f"--init-from never writes to {source}: choose a --run-dir outside it")
    given = script.given_flags(args)
    saved = vars(script.saved_args(source, script.Args(), set()))
    dropped = NOT_INHERITED | script.OPERATING_FLAGS | {"given"}
    if given.keys() & {"num_envs", "num_steps"}:  # The one that was left out follows the other.
        dropped |= {"num_envs", "num_steps"}
    if "gamma" in given and "extend_horizon" not in given:  # As in a new run.
        dropped |= {"extend_horizon"}
    if given.get("preset", saved["preset"]) != saved["preset"]:
        dropped |= script.REFERENCE.keys()
    if given.get("env_id", saved["env_id"]) == saved["env_id"]:
        given |= {name: saved[name] | given.get(name, {}) for name in ("env_kwargs", "eval_env_kwargs")}
    else:
        dropped |= {"env_kwargs", "eval_env_kwargs"}
    return script.Args(**{name: value for name, value in saved.items() if name not in dropped} | given)


def load_networks(script: Any, args: Any, state: Any) -> None:
    """Every network in the state, and every learned tensor. Optimisers, replay and schedules start afresh."""
    source: Path = args.init_from
    checkpoint = script.read_run_file(source / "checkpoint.pt")
    theirs, ours = script.Spaces(*script.unpack(checkpoint["policy"]["spaces"])), state.envs.spaces
    if (theirs.obs_dim, theirs.action_dim) != (ours.obs_dim, ours.action_dim):
        raise script.UserError(
            f"{source} has {theirs.obs_dim} observations and {theirs.action_dim} actions, but this task has "
            f"{ours.obs_dim} and {ours.action_dim}: give --init-from a run of the same spaces"
        )
    saved = script.unpack(checkpoint["state"])
    own_bounds = {name: value.clone() for name, value in state.agent.state_dict().items() if "to_task_units" in name}
    saved["agent"]["scale_reward.running"] = state.agent.scale_reward.running  # It has an entry for each env.
    advice = f"the networks in {source} do not fit these flags: leave out those that shape them, such as --hidden-sizes"
    for name, live in vars(state).items():
        if isinstance(live, nn.Module) and name in saved:
            try:
                live.load_state_dict(saved[name])
            except RuntimeError as error:
                raise script.UserError(advice) from error
        elif (
            isinstance(live, Tensor) and live.requires_grad and name in saved and is_learned(name, args, source, script)
        ):
            live.detach().copy_(saved[name].detach())

    if "horizon" in saved:
        state.horizon.inherit(saved["horizon"])

    obs, actions = checkpoint["policy"]["probe"]
    with torch.no_grad():  # The same weights under another activation or scaling would be another policy.
        difference = (state.agent(obs.to(state.envs.device)).cpu() - actions).abs().max()
    if difference > 1e-3 * actions.abs().max() + 1e-6 and not scaling_was_changed(script, args):
        raise script.UserError(advice)
    state.agent.load_state_dict(own_bounds, strict=False)


def is_learned(name: str, args: Any, source: Path, script: Any) -> bool:
    """SAC's temperature carries over only if both runs learn it. A fixed one is the flag's."""
    return name != "log_alpha" or (args.autotune and script.saved_flags(source)["autotune"])


def scaling_was_changed(script: Any, args: Any) -> bool:
    """Another clip keeps the statistics, and changes only what becomes of outliers."""
    return script.saved_flags(args.init_from)["obs_clip"] != args.obs_clip
