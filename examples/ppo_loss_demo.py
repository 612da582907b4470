"""PPO's clipped loss on eight samples that you can check by hand.

python examples/ppo_loss_demo.py
"""

import math
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a clone, with nothing installed.
from ppo_continuous_action import compute_ppo_loss

OLD = torch.tensor([-0.5, -0.5, -0.5, -0.5, -1, -1, -2, -2])
CURRENT = torch.tensor([-0.5, -0.5, -0.5, -0.5, -0.5, -1.5, -1, -3])
ADVANTAGES = torch.tensor([1.0, 1, -1, -1, 1, 1, -1, -1])


def row(name: str, values: torch.Tensor) -> str:
    return f"  {name:14}" + "".join(f"{value:9.4f}" for value in values)


def main() -> None:
    print(f"  {'sample':14}" + "".join(f"{index:9}" for index in range(len(OLD))))
    print(row("old log π", OLD), row("current log π", CURRENT), row("advantage", ADVANTAGES), sep="\n")
    for epsilon in 0, 0.1, 0.2, 0.5, math.inf:
        loss, ratio, clipped_ratio = compute_ppo_loss(CURRENT, OLD, ADVANTAGES, epsilon)
        bound = (clipped_ratio * ADVANTAGES < ratio * ADVANTAGES).nonzero().flatten().tolist()
        print(f"\n{'unclipped' if epsilon == math.inf else f'epsilon {epsilon}'}: loss {loss:.5f}")
        print(row("ratio", ratio), row("clipped ratio", clipped_ratio), sep="\n")
        print(f"  the clip binds on {f'samples {bound}, which give no gradient' if bound else 'no sample'}")
    print("\nThe min keeps the unclipped term whenever it is worse, as it is for samples 5 and 6.")


if __name__ == "__main__":
    main()
