"""Writing a policy in a form that runs without our code."""

import importlib.util
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from onefile_rl.errors import UserError
from onefile_rl.folders import read_config
from onefile_rl.grid import installed_script

Runner = Callable[[np.ndarray], np.ndarray]


def load_with_script(folder: Path, best: bool, script: Path | None) -> torch.nn.Module:
    """The folder's own copy of the script runs only if the user names it, since a folder may come from anyone."""
    config = read_config(folder)
    name = Path(config["script"]).name
    if script is None:
        local = Path(name).is_file() and not Path.cwd().is_relative_to(folder.resolve())
        script = Path(name) if local else installed_script(f"{config['algorithm']}_continuous_action")
    way_out = f"name the fork with --script; if you trust the folder, its copy is {folder / name}"
    spec = importlib.util.spec_from_file_location("exported_script", script) if script and script.is_file() else None
    if spec is None or spec.loader is None:
        raise UserError(f"{script or name} is not a Python file: {way_out}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode = True
    spec.loader.exec_module(module)
    if not hasattr(module, "load_policy"):
        raise UserError(f"{script} has no load_policy: {way_out}")
    try:
        return module.load_policy(folder, best=best)
    except getattr(module, "UserError", ()) as error:
        raise UserError(f"{error}. To do so, {way_out}" if "fork" in str(error) else str(error)) from error


def as_onnx_file(program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names = {"input_names": ["obs"], "output_names": ["action"]}
    exported = torch.onnx.export(program, dynamic_shapes=[{0: "batch"}], verbose=False, **names)  # type: ignore[arg-type]
    assert exported is not None
    content = exported.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda obs: session.run(None, {"obs": obs})[0]


def as_torch_file(program: torch.export.ExportedProgram) -> tuple[bytes, Runner]:
    torch.export.save(program, file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda obs: module(torch.from_numpy(obs)).numpy()


def largest_difference(policy: torch.nn.Module, runner: Runner, typical: np.ndarray) -> float:
    """Over several batch sizes of observations spread like `typical`, as a share of the actions' size."""
    rng, differences, sizes = np.random.default_rng(0), [], []
    for batch in 1, 3, 256:
        obs = rng.normal(typical.mean(0), 2 * typical.std(0), (batch, typical.shape[1])).astype(np.float32)
        expected, actual = policy(torch.from_numpy(obs)).numpy(), runner(obs)
        differences.append(np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf)
        sizes.append(np.abs(expected).max())
    return float(np.max(differences) / (max(sizes) + 1e-12))


@torch.no_grad()
def export(folder: Path, as_onnx: bool, out: Path | None, best: bool, script: Path | None) -> None:
    stem, suffix = "best_policy" if best else "policy", ".onnx" if as_onnx else ".pt2"
    out = out or folder
    out = out / (stem + suffix) if out.is_dir() else out
    policy = load_with_script(folder, best, script)
    if out.suffix != suffix:  # This also keeps the run's own files from being overwritten.
        raise UserError(f"--out {out} must end in {suffix}")
    saved = torch.load(folder / f"{stem}.pt", weights_only=True)
    example, actions = saved["probe"]

    with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings(action="ignore"):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        program = torch.export.export(policy, (example,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
        content, runner = (as_onnx_file if as_onnx else as_torch_file)(program)
    difference = largest_difference(policy, runner, example.numpy())
    if not difference <= 1e-3:
        raise UserError(
            f"the export differs from load_policy by {difference:.1e}, so it was not written: try the other --format"
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(content)

    print(f"wrote {out}: the policy at step {saved['global_step']}, within {difference:.0e} of load_policy")
    action_shape = ", ".join(map(str, actions.shape[1:]))
    print(
        f"obs: float32 [batch, {example.shape[1]}], raw; action: float32 [batch, {action_shape}], in the task's units"
    )
    if (history := read_config(folder)["args"].get("obs_history", 1)) > 1:
        print(
            f"history: obs is the last {history} observations and the actions between them, oldest first: "
            "[obs, action, ..., obs]. At an episode's start, repeat its first observation, with zeros as the actions."
        )
