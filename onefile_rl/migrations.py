"""Reading the files of an older format as those of the present one. Nothing on the disk is changed."""

import math
from pathlib import Path
from typing import Any

import torch

from onefile_rl.folders import is_released_script

# What a run did without a flag that is newer than it is.
WITHOUT_THE_FLAG: dict[str, dict[str, Any]] = {
    "ppo": {
        "activation": "tanh",
        "init_gain": math.sqrt(2),
        "critic_layer_norm": False,
        "weight_decay": 0.0,
        "stagger_envs": False,
        "wait_for_reward": False,
        "obs_clip": 10.0,
        "reward_clip": 10.0,
        "extend_horizon": False,
        "correlated_steps": 0,
        "steer_kl": 0.0,
        "soap": False,
    },
    "sac": {
        "n_step": 1,
        "action_emphasis": 1.0,
        "raw_alpha": False,
        "obs_clip": 10.0,
        "reward_clip": 10.0,
        "extend_horizon": False,
        "entropy_drop": 0.0,
        "warm_up_hold": 1,
        "critic_layer_norm": False,
        "soap": False,
        "recency": 0.0,
    },
}


def upgrade(script: Any, path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """One file of an older format, as the present one."""
    if content["format_version"] == 1:
        content = upgrade_format_1(path, content)
    if path.name == "config.json":
        content["args"] = WITHOUT_THE_FLAG[content["algorithm"]] | content["args"]
    if path.name == "checkpoint.pt" and content["algorithm"] == "ppo" and content["format_version"] < 3:
        split_off_the_actor(content["state"])
    return content


def split_off_the_actor(state: dict[str, Any]) -> None:
    """Adam had one group, which numbered the weights in the order of the agent's state. Now the actor has its own."""
    (group,) = state["optimizer"]["param_groups"]
    names = dict(zip(group["params"], state["agent"], strict=False))
    actor = [index for index, name in names.items() if name.startswith(("trunk.", "actor."))]
    others = [index for index in names if index not in actor]
    state["optimizer"]["param_groups"] = [group | {"params": others}, group | {"params": actor}]


def upgrade_format_1(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    if path.name == "config.json":
        return upgrade_config(content, path.parent)
    if path.name == "checkpoint.pt":
        return upgrade_checkpoint(content)
    return upgrade_policy(content) if path.suffix == ".pt" else content


def upgrade_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    # Format 1 stored --cuda unless it was turned off, so it does not show that anyone asked for a GPU.
    flags = config["args"] | {"cuda": False}
    name = Path(config["script"]).name
    copies = [] if is_released_script(folder / name) else [name]  # Any later release may continue a release's run.
    return config | {"args": flags, "copies": copies, "command": None, "cwd": "", "script_path": None, "wrappers": None}


def upgrade_agent(agent: dict[str, Any]) -> dict[str, Any]:
    """The scalers gained state that a run with clips never uses."""
    kept = {name: value for name, value in agent.items() if name not in ("normalize.shift", "scale_reward.shift")}
    return kept | {
        "normalize._extra_state": [],
        "normalize.last_usual": torch.full_like(agent["normalize.mean"], 1e100),
        "scale_reward.largest": torch.zeros(5),
        "scale_reward.peak": torch.tensor(1.0),
    }


def upgrade_policy(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"agent": upgrade_agent(record["agent"]), "longest_episode": 0}


def upgrade_envs(envs: dict[str, Any], action_shape: tuple[int, ...]) -> dict[str, Any]:
    """Each env had its own list of actions. Now there is one table, whose last row is the latest step."""
    episodes, actions, lengths, _, obs = zip(*envs["episodes"], strict=True)
    columns = [column["__array__"] for column in actions]
    table = torch.zeros(max(map(len, columns)), len(columns), *action_shape)
    for index, column in enumerate(columns):
        table[len(table) - len(column) :, index] = column.reshape(len(column), *action_shape)
    return {
        "global_step": envs["global_step"],
        "episodes": list(episodes),
        "lengths": list(lengths),
        "actions": {"__array__": table},
        "obs": torch.stack([row["__array__"] for row in obs]),
    }


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state, progress = checkpoint["state"], checkpoint["progress"]
    obs_dim, action_shape, *_ = checkpoint["policy"]["spaces"]
    state["envs"] = upgrade_envs(state["envs"], action_shape)
    state["agent"] = upgrade_agent(state["agent"])
    if checkpoint["algorithm"] == "sac":
        state["buffer"].setdefault("ended", True)
        state["buffer"]["origin"] = {"__array__": torch.zeros(obs_dim, dtype=torch.float64)}
        state["losses"].pop("alpha", None)
    progress = {
        "seconds": progress["seconds"],
        "last_returns": progress["last_returns"],
        "wandb_id": progress["wandb_id"],
        "evaluation": {"global_step": -1, "best_return": progress["best_return"]},
    }
    return checkpoint | {"progress": progress, "policy": upgrade_policy(checkpoint["policy"])}
