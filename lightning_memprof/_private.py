"""Every private name of torch and Lightning that this package relies on.

`tests/test_private_names.py` fails when one of them moves. This module imports neither library at
the top, because every Trainer loads it.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from types import CodeType

    import torch

Function = TypeVar("Function", bound="Callable[..., Any]")

COMPILED = "torch.compile"

# Code that gives a label to the work under it: a path under the package's folder, a function or
# None for all of them, the label, and the kind of marker (see rust/recorder/src/sites/rules.rs).
LIGHTNING_MARKERS = (
    ("trainer/call.py", "_call_and_handle_interrupt", "lightning", "starts"),
    ("trainer/trainer.py", "_run", "lightning", "starts"),
    ("loops/optimization/automatic.py", "_optimizer_step", "optimizer.step", "starts"),
    ("loops/optimization/automatic.py", "closure", "lightning", "starts"),
    ("loops/optimization/automatic.py", "zero_grad_fn", "zero_grad", "starts"),
    ("loops/optimization/automatic.py", "backward_fn", "backward", "starts"),
    ("loops/fetchers.py", None, "dataloader", "names"),
    ("utilities/data.py", "has_len_all_ranks", "dataloader", "names"),
    ("strategies/strategy.py", "batch_to_device", "batch_to_device", "names"),
    ("strategies/strategy.py", "teardown", "model_to_device", "names"),
    ("strategies/", "model_to_device", "model_to_device", "names"),
    ("trainer/trainer.py", "save_checkpoint", "checkpoint", "names"),
    ("trainer/connectors/logger_connector/result.py", "metrics", "progress bar", "names"),
    ("trainer/connectors/logger_connector/", None, "logging", "names"),
    ("core/module.py", "log", "logging", "names"),
    ("loggers/", None, "logging", "names"),
    ("callbacks/progress/", None, "progress bar", "names"),
    ("callbacks/model_checkpoint.py", None, "checkpoint", "names"),
    ("callbacks/stochastic_weight_avg.py", None, "weight averaging", "names"),
    ("callbacks/early_stopping.py", None, "early stopping", "names"),
    ("loops/training_epoch_loop.py", "_broadcast_sigterm_tensor", "SIGTERM check", "names"),
    ("strategies/", "barrier", "barrier", "names"),
    ("overrides/distributed.py", "prepare_for_backward", "ddp", "communicates"),
)
TORCH_MARKERS = (
    ("utils/data/", None, "dataloader", "names"),
    ("optim/swa_utils.py", None, "weight averaging", "names"),
    ("amp/grad_scaler.py", None, "grad scaler", "names"),
    ("_inductor/", None, COMPILED, "names"),
    ("_functorch/_aot_autograd/", None, COMPILED, "names"),
    ("nn/parallel/distributed.py", None, "ddp", "communicates"),
    ("distributed/fsdp/", None, "fsdp", "communicates"),
    ("distributed/_composable/fsdp/", None, "fsdp", "communicates"),
    ("_compile.py", None, "", "wraps"),
    ("_dynamo/eval_frame.py", None, "", "wraps"),
)

# The last word of the names of Lightning's profiler actions, and what each action is.
_ACTIONS = {
    "on_fit_start": "fit_start",
    "train_dataloader_next": "fetch",
    "val_next": "fetch",
    "test_next": "fetch",
    "predict_next": "fetch",
    "on_before_batch_transfer": "before_transfer",
    "batch_to_device": "transfer",
    "training_step": "step",
    "validation_step": "step",
    "test_step": "step",
    "predict_step": "step",
}
_BARE_ACTIONS = {
    "run_training_batch": "training_batch",
    "optimizer_step": "manual_optimizer_step",
    "save_checkpoint": "checkpoint",
}

_LOOPS = ("fit_loop", "validate_loop", "test_loop", "predict_loop")

# What Lightning sets on every callback. They are bound methods of the model.
INJECTED_INTO_CALLBACKS = ("log", "log_dict")


def action_kind(action: str) -> str | None:
    if action.startswith("["):
        return _ACTIONS.get(action.rpartition(".")[2])
    return _BARE_ACTIONS.get(action)


def is_idle_action(profiler: object, action: str) -> bool:
    """Whether Lightning itself began this action, on the profiler that stands for having none."""
    kind = type(profiler)
    idle = kind.__name__ == "PassThroughProfiler" and is_part_of_the_trainer(kind)
    patched = not vars(profiler).keys().isdisjoint(("profile", "start", "stop")) if idle else False
    return idle and not patched and (action.startswith("[") or action in _BARE_ACTIONS)


def intercept_profiler_argument(namespace: str, prepare: Callable[[Any, Any], Any]) -> None:
    """Lightning's table of profiler names is a local variable, so its function has to be wrapped."""
    setup: Any = sys.modules[f"{namespace}.trainer.setup"]
    original = setup._init_profiler
    if getattr(original, "intercepted_by_memprof", False):
        return

    @functools.wraps(original)
    def init_profiler(trainer: Any, profiler: Any, *args: Any, **kwargs: Any) -> Any:
        return original(trainer, prepare(trainer, profiler), *args, **kwargs)

    vars(init_profiler)["intercepted_by_memprof"] = True
    setup._init_profiler = init_profiler


def add_callback(trainer: Any, callback: object) -> None:
    """Keeps checkpoint callbacks last, as Lightning does."""
    trainer.callbacks = trainer._callback_connector._reorder_callbacks([*trainer.callbacks, callback])


def trainer_of_profiler(profiler: Any) -> Any:
    """Only known from just before Lightning calls the profiler's `setup`."""
    return profiler._lightning_module.trainer


def only_tunes(trainer: Any) -> bool:
    """Whether the Tuner began this stage, and will end it after its trials."""
    finders = (
        each for each in trainer.callbacks if type(each).__name__ in ("BatchSizeFinder", "LearningRateFinder")
    )
    return any(finder._early_exit for finder in finders)


def only_accumulates(trainer: Any) -> bool:
    """Whether the running batch ends without an optimizer step."""
    return bool(trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate())


def step_to_log(trainer: Any) -> int | None:
    """The loggers' step, if Lightning is about to log the training batch that has just ended."""
    step: int = trainer.fit_loop.epoch_loop._batches_that_stepped
    # Asking Lightning takes several times as long as ruling most steps out.
    if (step + 1) % (trainer.log_every_n_steps or 1) and not trainer.should_stop:
        return None
    return step if trainer._logger_connector.should_update_logs and not only_accumulates(trainer) else None


def never_compiled(function: Function) -> Function:
    """Keeps torch.compile out of a function, which must use `compiler_switch` for what it calls.

    `torch.compiler.disable` would import the compiler before the job has configured it, and costs more
    than most hooks do.
    """
    skip_in_compiler(function.__code__)
    vars(function)["_torchdynamo_disable"] = True
    return function


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The user's module inside DDP's or torch.compile's."""
    import torch

    wraps = isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    inner = vars(module).get("_modules", {}).get("module" if wraps else "_orig_mod")
    return module if inner is None else unwrapped(inner)


def takes_step_hooks(optimizer: object) -> bool:
    """A wrapper that skips `Optimizer.__init__` has the methods, and not the tables behind them."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def hear_of_new_optimizers(hear: Callable[[], None]) -> Callable[[], None]:
    """Returns how to stop. torch has no hook for this, but each optimizer calls one method as it is made."""
    import torch

    base, name = torch.optim.Optimizer, "_patch_step_function"
    if (original := getattr(base, name, None)) is None:
        return lambda: None

    def wrapper(optimizer: torch.optim.Optimizer) -> None:
        original(optimizer)
        hear()

    def undo() -> None:
        if getattr(base, name) is wrapper:
            setattr(base, name, original)

    setattr(base, name, wrapper)
    return undo


def daemon_children() -> list[int]:
    """`multiprocessing.active_children` would also reap them, behind the data loader's back."""
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return [child.pid for child in children if child.daemon]


def worker_process_name() -> str | None:
    """What torch calls a data loader's worker, from version 2.5."""
    import torch.multiprocessing

    return "pt_data_worker" if hasattr(torch.multiprocessing, "_set_thread_name") else None


def default_store() -> Any:
    import torch.distributed

    return torch.distributed.distributed_c10d._get_default_store()


def module_call_code() -> CodeType:
    """The code that every module call runs, with the module as its first local variable."""
    import torch

    return torch.nn.Module._wrapped_call_impl.__code__


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def is_built(module: torch.nn.Module) -> bool:
    """Whether `Module.__init__` has run, and the module is not TorchScript's."""
    return isinstance(vars(module).get("_modules"), dict)


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    managed = ("_parameters", "_buffers", "_modules", "_trainer")
    return {name: value for name, value in vars(module).items() if name not in managed}


def without_torch_function() -> AbstractContextManager[Any]:
    """Keeps tensor subclasses and modes, which are users' code, from seeing our reads."""
    import torch

    disabled: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return disabled


def is_compiled(module: torch.nn.Module) -> bool:
    import torch

    state = vars(module)
    dynamo = state.get("_compiled_call_impl") or state.get("_compiler_ctx") or "_orig_mod" in module._modules
    return bool(dynamo) or isinstance(module, torch.jit.ScriptModule)


def skip_in_compiler(code: CodeType) -> None:
    """Makes torch.compile run this code as it is. Unlike `torch.compiler.disable`, it adds no frame."""
    import torch

    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(code)
    else:
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))


def compiler_switch() -> Callable[[Any], Any]:
    """It sets what compiles this thread's new frames, or None for nothing, and returns what did."""
    import torch

    return torch._C._dynamo.eval_frame.set_eval_frame


def dispatch_mode_class() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def current_dispatch_mode() -> object:
    from torch.utils._python_dispatch import _get_current_dispatch_mode

    return _get_current_dispatch_mode()


def schema(operator: Any) -> Any:
    return operator._schema


def running_autograd_node() -> int | None:
    """The sequence number of the node that backward is running on this thread."""
    import torch

    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def newest_autograd_node() -> int:
    import torch

    return torch._C._autograd._get_sequence_nr() - 1


def graph_of(tensor: torch.Tensor) -> Any:
    """`grad_fn`, past any property of a subclass."""
    import torch

    return vars(torch._C.TensorBase)["grad_fn"].__get__(tensor)


def gradient_of(leaf: torch.Tensor) -> torch.Tensor | None:
    import torch

    gradient: torch.Tensor | None = vars(torch._C.TensorBase)["grad"].__get__(leaf)
    return gradient


def saved_by(node: Any) -> list[torch.Tensor] | None:
    """What an autograd node holds, or None if this torch only shows that through the unpack hooks."""
    import torch

    held = list(getattr(node, "__dict__", {}).values())
    for name in _saved_names(cast(type, type(node))):
        saved = getattr(node, name)
        for each in saved if type(saved) is tuple else (saved,):
            if not hasattr(type(each), "data"):
                return None
            held.append(each.data)
    if type(node).__name__ == "AccumulateGrad":
        held.append(node.variable)
    return [each for each in held if issubclass(type(each), torch.Tensor)]


@functools.lru_cache(maxsize=1024)
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def storages_from_other_processes() -> int:
    """How many of the storages that arrived through shared memory are still alive."""
    cache = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", {})
    return sum(not reference.expired() for reference in list(dict.values(cache)))


def allocator_settings() -> str:
    """What the CUDA allocator was last told. Older versions of torch cannot say."""
    import torch

    # Asking earlier would make torch read its variables before the job has set them.
    if not torch.cuda.is_initialized():
        return ""
    return str(getattr(torch._C, "_accelerator_getAllocatorSettings", str)())


def module_members(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as its code sees them, given its `__dict__`."""
    tables = [attributes.pop(name, None) for name in ("_parameters", "_buffers", "_modules")]
    return {
        name: item for table in tables if issubclass(type(table), dict) for name, item in dict.items(table)
    } | attributes


def package_of(kind: type) -> str:
    module = type.__getattribute__(kind, "__dict__").get("__module__")
    return module.partition(".")[0] if type(module) is str else ""


def is_metric(kind: type) -> bool:
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    return any(base is metric for base in type.__getattribute__(kind, "__mro__"))


def is_part_of_the_trainer(kind: type) -> bool:
    return package_of(kind) in ("lightning", "pytorch_lightning")


def loaders_of(trainer: Any) -> list[tuple[str, Any]]:
    """The data loaders that are set up, and the iterators over them, which hold prefetched batches."""
    names = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")
    return [
        *((name, getattr(trainer, name)) for name in names),
        *((f"{name}._data_fetcher", getattr(trainer, name)._data_fetcher) for name in _LOOPS),
    ]


def loops_of(trainer: Any) -> list[tuple[str, Any]]:
    epochs = trainer.fit_loop.epoch_loop
    inner = [("fit_loop.epoch_loop", epochs), ("fit_loop.epoch_loop.val_loop", epochs.val_loop)]
    return [*((name, getattr(trainer, name)) for name in _LOOPS), *inner]


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The public accessors refuse a tensor that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def storage_has_other_users(storage: torch.UntypedStorage) -> bool:
    """Whether anything holds it besides this Python object."""
    import torch

    return torch._C._storage_Use_Count(storage._cdata) > 1


def unwrapped_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """What `LightningModule.optimizers()` returns has no state of its own."""
    inner: torch.optim.Optimizer = vars(optimizer).get("_optimizer", optimizer)
    return inner


def cuda_stats(index: int) -> dict[str, Any]:
    """`torch.cuda.memory_stats` without its flattening, which takes six times as long."""
    import torch

    return torch._C._cuda_memoryStats(index)


def has_cuda_context(index: int) -> bool:
    import torch

    return torch._C._cuda_hasPrimaryContext(index)
