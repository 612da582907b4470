"""--compile: a script's whole gradient step, from the loss to the optimiser, as one compiled graph."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.optim.adam import adam

from onefile_rl.errors import UserError
from onefile_rl.extras.console import warn

SETTINGS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
OPTIONS: dict[str, Any] = {
    "size_asserts": False,  # The guards have already checked every shape.
    "fallback_random": True,  # Torch's own generator is several times as fast as the compiled one.
}


def use_the_users_cache() -> None:
    """So that a second run starts in seconds. A folder that the user chose stays."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()))
    if folder == Path(default_cache_dir()):
        # The code is built for this very CPU, and unlike ones may share a home.
        abilities = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
        cpu = hashlib.sha256(" ".join(abilities).encode()).hexdigest()[:8]
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onefile-rl" / "compiled" / cpu
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        advice = "name another folder in TORCHINDUCTOR_CACHE_DIR"
        raise UserError(f"--compile cannot keep its code in {folder} ({error.strerror}): {advice}") from error
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.absolute())
    torch._inductor.config.cpp_cache_precompile_headers = False  # Torch would keep 147 MB in the temporary folder.


class TraceableAdam:
    """Stands in for an Adam's two methods, which torch wraps in code that would split the graph."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.rates = [group["params"][0].new_zeros(()) for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if not optimizer.state[weight]:  # Adam would create these in its first step.
                    moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
                    optimizer.state[weight] = moments | {"step": torch.zeros((), device=weight.device)}

    def __enter__(self) -> None:
        """For one call. The rates become tensors, since each new float would mean compiling again."""
        self.floats = [group["lr"] for group in self.optimizer.param_groups]
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate.fill_(group["lr"])
        vars(self.optimizer).update(step=self.step, zero_grad=self.zero_grad)

    def __exit__(self, *_: object) -> None:
        del vars(self.optimizer)["step"], vars(self.optimizer)["zero_grad"]
        for group, rate in zip(self.optimizer.param_groups, self.floats, strict=True):
            group["lr"] = rate
        self.zero_grad()  # So would a gradient that was left over.

    def zero_grad(self) -> None:
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        if all(weight.grad is None for group in self.optimizer.param_groups for weight in group["params"]):
            # The tracer loses them if a step reads the optimiser's weights before its networks do.
            raise RuntimeError("no gradient reached the optimiser")
        for group in self.optimizer.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            states = [self.optimizer.state[weight] for weight in weights]
            adam(
                weights,
                [weight.grad for weight in weights],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                foreach=False,
                fused=False,
                capturable=group["params"][0].is_cuda,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in SETTINGS},
            )


class CompiledStep:
    """A step whose first argument is the TrainState: as one graph, or else as it is.

    There is no middle way, since a backward pass that is traced apart from its loss silently loses gradients.
    """

    def __init__(self, step: Callable[..., Any], cuda: bool) -> None:
        self.plain = step
        # Calling the kernels from C++ is faster, and builds a few files instead of a hundred. On a GPU it would need
        # the CUDA toolkit.
        options = OPTIONS | {"cpp_wrapper": not cuda}
        self.compiled: Callable[..., Any] | None = torch.compile(step, fullgraph=True, dynamic=False, options=options)
        self.adams: list[TraceableAdam] | None = None

    def __call__(self, state: Any, *arguments: Any) -> Any:
        if self.adams is None:
            self.adams = [TraceableAdam(value) for value in vars(state).values() if is_plain_adam(value)]
        if self.compiled:
            try:
                with contextlib.ExitStack() as stack:
                    stack.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True))
                    for optimizer in self.adams:
                        stack.enter_context(optimizer)
                    return self.compiled(state, *arguments)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:  # Nothing of the step has run yet.
                reason = str(error).strip().partition("\n")[0]
                warn(f"{self.plain.__name__} cannot be compiled ({reason}), so it runs as it is")
                self.compiled = None
        return self.plain(state, *arguments)


def is_plain_adam(value: Any) -> bool:
    is_adam = type(value) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and not value.defaults["amsgrad"] and "step" not in vars(value)  # A scheduler wraps `step`.


def prepare() -> None:
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if not any(map(shutil.which, compilers)):
        raise UserError(f"--compile needs a C++ compiler: install {compilers[0]}, or leave the flag out")
    use_the_users_cache()
    torch.compiler.reset()  # Graphs of earlier runs in this process would count against the limit on recompiling.
