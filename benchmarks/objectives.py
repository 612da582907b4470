"""Scores PPO's four objectives as the paper's Table 1 does (Schulman et al., 2017).

benchmarks/studies.sh ppo-objectives   # trains the runs, then calls this
python benchmarks/objectives.py runs/ppo-objectives

A run's result is the mean return of its last 100 training episodes; one that diverged counts as it stood then. On each
task, uniformly random actions score 0 and the best run 1. Each run's score goes to --out.
"""

import statistics
import sys
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ppo_continuous_action as ppo
from onefile_rl.reports.groups import find_runs

PAPER = {"clip": 0.82, "adaptive-kl": 0.74, "fixed-kl": 0.72, "none": -0.39}


def random_return(task: str, episodes: int = 100) -> float:
    env, total = ppo.make_env(ppo.Args(env_id=task)), 0.0
    env.action_space.seed(0)
    for episode in range(episodes):
        env.reset(seed=episode)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, ended = total + float(reward), terminated or truncated
    return total / episodes


def main(study: Path, /, out: Path = Path(__file__).parent / "results" / "ppo-objectives-scores.csv") -> None:
    """Print a Markdown table."""
    runs = find_runs([study])[0]
    tasks = sorted({run.task for run in runs})
    scores: dict[str, dict[str, list[float]]] = {name: {task: [] for task in tasks} for name in PAPER}
    rows = ["task,objective,seed,finished,global_step,train_return,random_return,score"]
    for task in tasks:
        results = [(run, run.episodes[-100:, 1].mean()) for run in runs if run.task == task]
        zero, one = random_return(task), max(result for _, result in results)
        for run, result in results:
            objective, score = run.settings["objective"], (result - zero) / (one - zero)
            scores[objective][task].append(score)
            ending = f"{run.summary is not None},{run.episodes[-1, 0]:.0f}"
            rows.append(f"{task},{objective},{run.seed},{ending},{result:.2f},{zero:.2f},{score:.3f}")
    out.write_text("\n".join(rows) + "\n")

    print(f"| `--objective` | Score | The paper's | {' | '.join(tasks)} |\n|{'---|' * (3 + len(tasks))}")
    for objective, by_task in scores.items():
        mean = statistics.mean(score for seeds in by_task.values() for score in seeds)
        cells = [", ".join(f"{score:.2f}" for score in seeds) for seeds in by_task.values()]
        print(f"| `{objective}` | {mean:.2f} | {PAPER[objective]} | {' | '.join(cells)} |")


if __name__ == "__main__":
    tyro.cli(main)
