"""Reading the files of formats 1 and 4 as those of the present one. Nothing on the disk is changed."""

import math
from pathlib import Path

import torch
from torch import Tensor

from onefile_rl.errors import UserError
from onefile_rl.runs.folders import FORMAT_VERSION, read_episodes
from onefile_rl.runs.protocol import JsonObject

# What a run did without a flag that is newer than it is.
WITHOUT_THE_FLAG: dict[str, JsonObject] = {
    "both": {
        "env_seeds": 2**32,
        "wrappers": [],
        "vectorized": False,
        "critic_only": [],
        "eval_env_kwargs": {},
        "obs_clip": 10.0,
        "reward_clip": 10.0,
        "critic_layer_norm": False,
    },
    "ppo": {
        "adv_eps": 1e-8,
        "soap": False,
        "activation": "tanh",
        "init_gain": math.sqrt(2),
        "weight_decay": 0.0,
        "stagger_envs": False,
        "wait_for_reward": False,
        "correlated_steps": 0,
    },
    "sac": {
        "n_step": 1,
        "atoms": 1,
        "pessimism": 1.0,
        "critic_width": 1,
        "action_emphasis": 1.0,
        "entropy_drop": 0.0,
        "warm_up_hold": 1,
        "noise_hold": 1,
        "recency": 0.0,
    },
}
SCALERS = ("normalize.", "scale_reward.", "to_task_units.")


def upgrade(path: Path, content: JsonObject) -> JsonObject:
    if content["format_version"] not in (1, 4):
        raise UserError(f"{path} has the format {content['format_version']}, which no release wrote: start anew")
    if path.name == "config.json":
        content = upgrade_config(content, path.parent)
    elif path.name == "checkpoint.pt":
        content = upgrade_checkpoint(content, path.parent)
    elif path.suffix == ".pt":
        content = upgrade_policy(content)
    return content | {"format_version": FORMAT_VERSION}


def old_checkpoint(folder: Path) -> JsonObject | None:
    """A folder without a sound one can still be scored and exported."""
    try:
        checkpoint = torch.load(folder / "checkpoint.pt", "cpu", weights_only=True, mmap=True)
    except Exception:
        return None
    return checkpoint if checkpoint["format_version"] < FORMAT_VERSION else None


def upgrade_config(config: JsonObject, folder: Path) -> JsonObject:
    """Where a rule chose a value, the flag gets the value that it had come to."""
    flags = WITHOUT_THE_FLAG["both"] | WITHOUT_THE_FLAG[config["algorithm"]] | config["args"]
    if config["format_version"] == 1:  # It stored --cuda unless that was turned off, so nobody need have asked for it.
        flags["cuda"], config = False, config | {"cwd": "", "command": None}
    checkpoint = old_checkpoint(folder)
    state = checkpoint["state"] if checkpoint else {}
    horizon = state.get("horizon", {})
    if config["algorithm"] == "ppo":
        flags["actor_lr_factor"] = 3.0 if flags.get("steer_kl") else 1.0  # Its limit: a finished run had steered to 0.
        if horizon.get("is_long"):
            flags["gamma"] = 1 - 0.1 / horizon["limit"]
        if flags["gae_lambda"] is None:
            came_late = horizon.get("has_terminated") or horizon.get("is_long") or 0 < horizon.get("limit", 0) <= 100
            flags["gae_lambda"] = 0.95 if came_late and len(state["agent"].get("log_std", ())) <= 6 else 0.8
    else:
        flags["gamma"] = horizon.get("gamma", flags["gamma"])
        flags["adam_beta2"] = 0.99 if flags.pop("soap", False) else 0.999
        if not flags.get("raw_alpha") and not flags["autotune"] and state:  # --alpha was in scaled rewards.
            flags["alpha"] /= state["agent"]["scale_reward.scale"].item()
    if checkpoint:
        config = config | {"wandb_id": checkpoint["progress"]["wandb_id"]}
    gone = ("extend_horizon", "steer_kl", "raw_alpha")
    return config | {"args": {name: value for name, value in flags.items() if name not in gone}}


def upgrade_statistics(agent: JsonObject, old: str, new: str) -> dict[str, Tensor]:
    """The moments are those that give the saved scale, so that training goes on without a jump."""
    count, mean, var, scale = (agent[old + name].double() for name in ("count", "mean", "var", "scale"))
    spread = torch.where(var > 0, 1 / scale, 0)
    values = {"count": count, "mean": mean, "var": spread.square(), "distance": spread, "scale": scale}
    return {new + name: value for name, value in values.items()}


def upgrade_agent(agent: JsonObject) -> JsonObject:
    networks = {name: value for name, value in agent.items() if not name.startswith(SCALERS)}
    return networks | upgrade_statistics(agent, "normalize.", "normalize.")


def upgrade_policy(record: JsonObject) -> JsonObject:
    changes = {"agent": upgrade_agent(record["agent"]), "spaces": (*record["spaces"], 0)}  # No critic-only features.
    return {"longest_episode": 0} | record | changes


def upgrade_reward_scale(agent: JsonObject, algorithm: str) -> dict[str, Tensor]:
    scaler = upgrade_statistics(agent, "scale_reward.", "statistics.") | {"running": agent["scale_reward.running"]}
    if algorithm == "ppo":
        size = scaler["statistics.distance"].item() if scaler["statistics.count"] else 0
        scaler["sizes"] = torch.full((31,), 3 * size or math.nan, dtype=torch.float64)
    return scaler


def without_array_marks(saved: JsonObject) -> JsonObject:
    return {name: value.get("__array__", value) if isinstance(value, dict) else value for name, value in saved.items()}


def upgrade_envs(envs: JsonObject) -> JsonObject:
    """Neither format kept the episodes' returns, and format 1 kept observations rounded, so those go unchecked."""
    if "actions" in envs:  # One table for all the envs, whose last row is the latest step.
        table, episodes = envs["actions"]["__array__"], []
        for index, (number, length) in enumerate(zip(envs["episodes"], envs["lengths"], strict=True)):
            actions = table[-length:, index].clone() if length else torch.zeros(0)
            episodes.append((number, actions, envs["obs"][index].tolist(), None))
    else:
        episodes = [(number, actions["__array__"], None, None) for number, actions, *_ in envs["episodes"]]
    ended = sum(number for number, *_ in episodes)
    return {"global_step": envs["global_step"], "episodes_ended": ended, "episodes": episodes}


def split_off_the_actor(state: JsonObject) -> None:
    """PPO's Adam had one group, which numbered the weights in the agent's order. Now the actor has its own."""
    (group,) = state["optimizer"]["param_groups"]
    names = dict(zip(group["params"], state["agent"], strict=False))
    actor = [index for index, name in names.items() if name.startswith(("trunk.", "actor."))]
    others = [index for index in names if index not in actor]
    state["optimizer"]["param_groups"] = [group | {"params": others}, group | {"params": actor}]


def leave_soaps_bases(adam: JsonObject, soap: dict[int, Tensor]) -> None:
    """SAC's Adam kept a matrix's moments in a rotated basis, unless it had one output or over 512 inputs."""
    bases = iter(list(soap.values())[len(soap) // 2 :])
    for index in adam["param_groups"][0]["params"] if soap else ():
        moments = adam["state"].get(index)
        shape = list(moments["exp_avg"].shape) if moments else []
        if len(shape) == 2 and shape[0] > 1 and shape[1] <= 512:
            back = next(bases).T
            moments["exp_avg"], moments["exp_avg_sq"] = moments["exp_avg"] @ back, moments["exp_avg_sq"] @ back.square()


def upgrade_buffer(buffer: JsonObject, obs_dim: int) -> JsonObject:
    buffer = without_array_marks(buffer)
    absent = {"ended": torch.ones(len(buffer["rows"]), dtype=torch.bool), "origin": torch.zeros(obs_dim)}
    return absent | {"counts": (buffer.pop("added"), buffer.pop("size"))} | buffer


def stored_episodes(folder: Path, step: int) -> Tensor:
    """Only episodes.csv had them. They have no success."""
    if not (folder / "episodes.csv").exists():
        return torch.zeros(0)
    try:
        rows = torch.from_numpy(read_episodes(folder, ("global_step", "return", "length", "seconds")))
    except UserError as error:
        raise UserError(f"{error}. Mend it, or move it away to go on without those episodes") from error
    return torch.nn.functional.pad(rows[rows[:, 0] <= step], (0, 1), value=math.nan)


def upgrade_checkpoint(checkpoint: JsonObject, folder: Path) -> JsonObject:
    algorithm, progress, policy = checkpoint["algorithm"], checkpoint["progress"], checkpoint["policy"]
    gone = ("horizon", "boost", "episode_length", "gamma")
    state = {name: value for name, value in checkpoint["state"].items() if name not in gone}
    if algorithm == "ppo":
        state["kl_coef"] = torch.tensor(state["kl_coef"], dtype=torch.float32)
        if checkpoint["format_version"] == 1:
            split_off_the_actor(state)
    else:
        state["buffer"] = upgrade_buffer(state["buffer"], policy["spaces"][0])
        state["losses"].pop("alpha", None)
        for name in "actor", "critic":
            leave_soaps_bases(state[f"{name}_optimizer"], state.pop(f"{name}_soap", {}))
    state["envs"] = upgrade_envs(state["envs"])
    state["scale_rewards"] = upgrade_reward_scale(state["agent"], algorithm)
    state["agent"] = upgrade_agent(state["agent"])
    best = progress.get("best_return", -math.inf)  # Format 1 had no evaluation.json.
    return {
        "algorithm": algorithm,
        "migrated_from": checkpoint["format_version"],
        "state": state,
        "policy": upgrade_policy(policy),
        "episodes": stored_episodes(folder, policy["global_step"]),
        "unstable_episodes": progress.get("unstable_episodes", 0),
        "seconds": progress["seconds"],
    } | ({"best_return": best} if math.isfinite(best) else {})
