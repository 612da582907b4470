import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[1]
ENVIRON = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
SMALL = {
    "ppo": {"num_steps": 16, "num_minibatches": 2, "update_epochs": 2},
    "sac": {"learning_starts": 32, "batch_size": 16, "updates_per_step": 0.25},
}


def small(script, **flags):
    """Flags for a run that takes a fraction of a second."""
    base = {"env_id": "toy_envs:Counter-v0", "num_envs": 2, "total_timesteps": 128, "hidden_sizes": (16, 16)}
    return base | {"eval_episodes": 2, "cuda": False} | SMALL[script.ALGORITHM] | flags


def train(script, **flags):
    return script.train(script.Args(**small(script, **flags)))


def words(flags):
    result = []
    for name, value in flags.items():
        values = [] if isinstance(value, bool) else value if isinstance(value, tuple) else [value]
        result += [f"--{'no-' * (value is False)}{name.replace('_', '-')}"]
        result += [json.dumps(item) if isinstance(item, dict) else str(item) for item in values]
    return result


def python(*arguments, **environ):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=ENVIRON | environ, capture_output=True, text=True, timeout=300)


def fresh(script, **flags):
    """A state that no run holds, and its flags."""
    args = script.Args(**small(script, **flags))
    script.fill_in_flags(args)
    return script.TrainState(args, script.Envs(args, script.first_cuts(args))), args


def episodes(folder):
    with open(folder / "episodes.csv") as file:
        return [(int(row["global_step"]), float(row["return"]), int(row["length"])) for row in csv.DictReader(file)]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def curves(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def saved_state(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["state"]


def same(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b, strict=True))
    if isinstance(a, torch.Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    return a == b


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
