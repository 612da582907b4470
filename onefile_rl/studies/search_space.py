"""The flags that `onefile-rl tune` searches, from --search FLAG KIND VALUE..."""

import math
from typing import Any, NamedTuple

from onefile_rl.errors import UserError
from onefile_rl.studies.grid import flag_name, split_values

USAGE = "as in --search learning-rate log 1e-4 1e-2; the kinds are log, linear, int and choice"


class Axis(NamedTuple):
    flag: str
    kind: str
    values: list[Any]  # The two bounds, or the choices.

    def suggest(self, trial: Any) -> str:
        """The flag's value for an Optuna trial, as it is typed."""
        if self.kind == "choice":
            return trial.suggest_categorical(self.flag, self.values)
        if self.kind == "int":
            return str(trial.suggest_int(self.flag, *map(int, self.values)))
        low, high = self.values
        value = trial.suggest_float(self.flag, low, high, log=self.kind == "log")
        return f"{min(max(float(f'{value:.4g}'), low), high):.10g}"


def parse_axis(words: list[str]) -> Axis:
    typed = " ".join(words)
    if len(words) < 4 and words[1:2] != ["choice"] or words[1] not in ("log", "linear", "int", "choice"):
        raise UserError(f"--search {typed} needs a flag, a kind and its values, {USAGE}")
    name, kind = flag_name(words[0]), words[1]
    values = split_values(name, words[2:])
    if kind == "choice":
        if len(values) < 2:
            raise UserError(f"--search {typed} needs two choices or more")
        return Axis(name, kind, values)
    try:
        low, high = map(float, values)
    except ValueError:
        raise UserError(f"--search {typed} needs two different numbers, {USAGE}") from None
    if not -math.inf < low < high < math.inf:
        raise UserError(f"--search {typed} needs the lower bound first")
    if kind == "log" and low <= 0:
        raise UserError(f"--search {typed}: a log scale cannot reach 0, so raise the lower bound or use linear")
    if kind == "int" and not (low.is_integer() and high.is_integer()):
        raise UserError(f"--search {typed} needs whole numbers")
    return Axis(name, kind, [low, high])
