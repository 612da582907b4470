"""Writing a policy in a form that runs without our code, and says what it takes and gives."""

import contextlib
import functools
import io
import json
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from onefile_rl.commands.describe import describe_task, show_layout
from onefile_rl.commands.saved import saved_args, saved_policy
from onefile_rl.errors import UserError
from onefile_rl.runs.folders import read_config
from onefile_rl.runs.protocol import Policy, Recurrent, Script
from onefile_rl.runs.scripts import script_of_run

Runner = Callable[..., list[np.ndarray]]  # From the file's inputs to its outputs.
INPUTS, OUTPUTS = ["obs", "state"], ["action", "next_state"]  # A policy with no memory has only the first of each.


class WithState(torch.nn.Module):
    """A file keeps nothing between calls, so whoever runs a recurrent policy carries its state."""

    def __init__(self, policy: Recurrent) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.policy.step(obs, state)


def outputs(module: Callable[..., Any], *inputs: np.ndarray) -> list[np.ndarray]:
    result = module(*map(torch.from_numpy, inputs))
    return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]


def as_onnx_file(program: torch.export.ExportedProgram, description: str) -> tuple[bytes, Runner]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read as onnxruntime is imported.
    import onnx
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    count = len(program.graph_signature.user_inputs)
    names: dict[str, Any] = {"input_names": INPUTS[:count], "output_names": OUTPUTS[:count]}
    shapes = [{0: "batch"}] * count
    exported = torch.onnx.export(program, opset_version=18, verbose=False, dynamic_shapes=shapes, **names)
    assert exported is not None
    model = exported.model_proto
    graph = model.graph
    for part in graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer:
        part.ClearField("metadata_props")  # They hold this machine's paths, and need version 10.
    model.ir_version = 8  # Older runtimes, which robots often have, refuse a later one.
    onnx.helper.set_model_props(model, {"onefile_rl": description})
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda *inputs: session.run(None, dict(zip(INPUTS, inputs, strict=False)))


def as_torch_file(program: torch.export.ExportedProgram, description: str) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, file := io.BytesIO(), extra_files={"onefile_rl": description})
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), functools.partial(outputs, module)


def largest_difference(policy: Policy, runner: Runner, typical: np.ndarray) -> float:
    """Over three steps at several batch sizes, of observations spread like `typical`, as a share of actions' size."""
    rng, differences, sizes = np.random.default_rng(0), [], []
    for batch in 1, 3, 256:
        policy.reset()
        state = [np.zeros((batch, policy.state_size), np.float32)] if isinstance(policy, Recurrent) else []
        for _ in range(3):
            obs = rng.normal(typical.mean(0), 2 * typical.std(0), (batch, *typical.shape[1:])).astype(typical.dtype)
            expected = policy(torch.from_numpy(obs)).numpy()
            actual, *state = runner(obs, *state)
            differences.append(np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf)
            sizes.append(np.abs(expected).max())
    return float(np.max(differences) / (max(sizes) + 1e-12))


def describe_run(script: Script, folder: Path) -> dict[str, Any]:
    """The task is built to be looked at. Where it cannot be, the run's own record of its wrappers has to do."""
    flags = script.read_run_file(folder / "config.json")["args"]
    description = {"env_id": flags["env_id"], "history": flags["obs_history"], "critic_only": flags["critic_only"]}
    try:
        if Path.cwd().is_relative_to(folder.resolve()):
            raise UserError("a module in the run's folder could be imported; run this from outside it")
        with contextlib.chdir("."), script.make_env(saved_args(script, folder)) as env:
            description |= describe_task(env, flags["critic_only"])
    except Exception as error:
        print(f"warning: the layout and the bounds are left out, as the task was not built: {error}", file=sys.stderr)
    if (recorded := read_config(folder).get("wrappers")) is not None:
        description["wrappers"] = recorded
    return description


def show(description: dict[str, Any]) -> None:
    wrappers = description.get("wrappers")
    form = "as the wrappers give it" if wrappers else "raw" if wrappers == [] else "as the task gives it"
    action_shape = ", ".join(map(str, ["batch", *description["action_shape"]]))
    print(f"obs: {description['obs_dtype']} [batch, {description['obs_size']}], {form}")
    if wrappers:
        print(
            f"wrappers: the input must first pass through {', then '.join(wrappers)}; the action goes back the same way"
        )
    if "observation" in description:
        print(f"layout of one observation: {show_layout(description['observation'])}")
    if description["critic_only"]:
        print(f"left out, as only the critics saw them: {', '.join(description['critic_only'])}")
    if description["state_size"]:
        print(f"state: float32 [batch, {description['state_size']}], zeros as an episode begins, and then next_state")
    if description["history"] > 1:
        print(
            f"history: obs is the last {description['history']} observations and the actions between them, oldest "
            "first: [obs, action, ..., obs]. An episode starts with its first observation repeated, and zero actions."
        )
    print(f"action: [{action_shape}], in the task's units")
    if "action_low" in description:
        low, high = (
            " ".join("none" if x is None else f"{x:g}" for x in description[f"action_{side}"])
            for side in ("low", "high")
        )
        print(f"bounds: from [{low}] to [{high}]")
    if description.get("control_period"):
        print(f"control period: {description['control_period']:g} s")


@torch.no_grad()
def export(folder: Path, as_onnx: bool, out: Path | None, best: bool, named_script: Path | None) -> None:
    stem, suffix = "best_policy" if best else "policy", ".onnx" if as_onnx else ".pt2"
    out = out or folder
    out = out / (stem + suffix) if out.is_dir() else out
    with script_of_run(folder, named_script) as script:
        policy, saved = saved_policy(script, folder, best)
        if out.suffix != suffix:  # This also keeps the run's own files from being overwritten.
            raise UserError(f"--out {out} must end in {suffix}")
        description = describe_run(script, folder)
    example, actions = saved["probe"]
    if example.is_floating_point() and (policy(example.float()) - actions).abs().max() <= 1e-2 * actions.abs().max():
        example = example.float()  # Otherwise the task has small changes in large readings, which need float64.
    example = torch.cat([example, example])  # A batch of one would be exported as the only size.
    description |= {
        "global_step": saved["global_step"],
        "obs_dtype": example.numpy().dtype.name,
        "obs_size": example.shape[1],
        "action_shape": list(actions.shape[1:]),
        "state_size": policy.state_size if isinstance(policy, Recurrent) else 0,
    }

    with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings(action="ignore"):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        policy.reset()
        module, inputs = cast(torch.nn.Module, policy), [example]
        if isinstance(policy, Recurrent):
            module, inputs = WithState(policy).eval(), [example, torch.zeros(len(example), policy.state_size)]
        shapes = [{0: torch.export.Dim("batch")}] * len(inputs)
        program = torch.export.export(module, tuple(inputs), dynamic_shapes=shapes)
        content, runner = (as_onnx_file if as_onnx else as_torch_file)(program, json.dumps(description))
    difference = largest_difference(policy, runner, example.numpy())
    if not difference <= 1e-3:
        raise UserError(
            f"the export differs from load_policy by {difference:.1e}, so it was not written: try the other --format"
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(content)
    print(f"wrote {out}: the policy at step {saved['global_step']}, within {difference:.0e} of load_policy")
    show(description)
