"""--init-from: a new run that starts from another run's networks."""

from pathlib import Path

from torch import Tensor, nn

from onefile_rl.errors import UserError
from onefile_rl.extras.flags import KWARGS, vet_saved_flags
from onefile_rl.runs.protocol import Flags, JsonObject, Script, State

# These belong to one run alone, as do the script's operating flags.
NOT_INHERITED = {"seed", "total_timesteps", "exp_name", "best", "sampled"}


def inherit_flags(script: Script, args: Flags, source: Path) -> Flags:
    """The source's flags, under those that were given."""
    if args.run_dir and args.run_dir.resolve().is_relative_to(source.resolve()):
        raise UserError(f"--init-from never writes to {source}: choose a --run-dir outside it")
    given = dict(args.given)
    saved = vet_saved_flags(script, source, given)
    dropped = NOT_INHERITED | script.operating_flags
    if given.keys() & {"num_envs", "num_steps"}:  # The one that was left out follows the other.
        dropped |= {"num_envs", "num_steps"}
    if given.get("preset", saved["preset"]) != saved["preset"]:
        dropped |= {"num_steps", *script.reference}
    if given.get("env_id", saved["env_id"]) == saved["env_id"]:
        given |= {name: saved[name] | given.get(name, {}) for name in KWARGS}
    else:
        dropped |= {*KWARGS, "env_seeds", "vectorized"}
    return script.args(**{name: value for name, value in saved.items() if name not in dropped} | given)


def load_networks(script: Script, args: Flags, source: Path, state: State) -> None:
    """Whatever has learned weights. The rest starts afresh, the rewards' scale too, since their units may be new."""
    checkpoint = script.read_run_file(source / "checkpoint.pt")
    theirs, ours = checkpoint["policy"]["spaces"], state.envs.source.sample.spaces
    if tuple(theirs[:2]) != ours[:2]:
        raise UserError(
            f"{source} has {theirs[0]} observations and actions of the shape {theirs[1]}, but this task has "
            f"{ours[0]} and {ours[1]}: give --init-from a run of the same spaces"
        )
    saved_flags = script.read_run_file(source / "config.json")["args"]
    try:  # The same weights under another activation would be another policy. Another clip changes only outliers.
        as_saved = {name: saved_flags[name] for name in saved_flags.keys() & {"obs_clip", "num_envs"}}
        script.rebuild_policy(checkpoint["policy"], script.args(**args.given | as_saved))
        for name, live in vars(state).items():
            saved = checkpoint["state"].get(name)
            if isinstance(live, nn.Module) and saved and list(live.parameters()):
                load_network(live, saved)
            elif isinstance(live, Tensor) and live.requires_grad and saved is not None and saved.isfinite().all():
                live.detach().copy_(saved.detach())
    except (RuntimeError, script.error) as error:
        advice = "leave out those that shape them, such as --hidden-sizes, and keep any --critic-only entries"
        raise UserError(f"the networks in {source} do not fit these flags: {advice}") from error


def load_network(network: nn.Module, saved: JsonObject) -> None:
    """A buffer of another shape has an entry for each env, and stays as it is."""
    buffers = {name: buffer for name, buffer in network.named_buffers() if name in saved}
    network.load_state_dict(saved | {name: own for name, own in buffers.items() if own.shape != saved[name].shape})
