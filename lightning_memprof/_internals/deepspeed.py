"""Where DeepSpeed keeps the model's state. Its partitions belong to no module."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from lightning_memprof._internals.library import Library, Marker
from lightning_memprof._internals.python import package_of
from lightning_memprof._vocabulary import Category

_LABEL = "deepspeed"
_MAKE_BUCKETS = ("setup_buckets", "allreduce_bucket", "average_tensor", "allreduce_and_scatter")
LIBRARY = Library(
    ("deepspeed",),
    ("deepspeed",),
    (
        *(Marker("runtime/zero/stage_1_and_2.py", name, _LABEL, "communicates") for name in _MAKE_BUCKETS),
        Marker("runtime/zero/stage3.py", "__avg_scatter_contiguous_grads", _LABEL, "communicates"),
        Marker("runtime/comm/", None, _LABEL, "communicates"),
        # ZeRO-3 gathers each layer's weights under this, as FSDP does.
        Marker("runtime/zero/partitioned_param_coordinator.py", None, _LABEL, "communicates"),
        Marker("runtime/zero/stage_1_and_2.py", None, _LABEL, "names"),
        Marker("runtime/zero/stage3.py", None, _LABEL, "names"),
        Marker("runtime/engine.py", None, _LABEL, "names"),
    ),
)

# The attributes of its optimizers, over all stages of ZeRO. The weights include their copy in float32.
_ATTRIBUTES: dict[Category, tuple[str, ...]] = {
    "parameters": (
        "bit16_groups_flat",
        "single_partition_of_fp32_groups",
        "fp16_partitioned_groups_flat",
        "fp32_partitioned_groups_flat",
        "fp32_groups_flat",
        "fp32_groups_flat_partition",
    ),
    "gradients": (
        "averaged_gradients",
        "grads_in_partition",
        "grad_partitions_flat_buffer",
        "grad_partitions_flat_buffers",
        "fp32_groups_gradients_flat",
        "accumulated_grads_in_cpu",
    ),
}
# Under ZeRO-3, a parameter is empty between its uses, and this attribute has the rank's part of it.
PARTITION = "ds_tensor"


def are_partitioned(parameters: Iterable[Any]) -> bool:
    return any(each is not None and PARTITION in vars(each) for each in parameters)


def optimizers_of(holders: Iterable[Any]) -> list[Any]:
    """DeepSpeed's optimizers among `holders`, and those of the engines among them."""
    ours = (each for each in holders if package_of(type(each)) == "deepspeed")
    both = (each for holder in ours for each in (holder, vars(holder).get("optimizer")))
    return [each for each in both if package_of(type(each)) == "deepspeed" and "_modules" not in vars(each)]


def state(optimizers: Iterable[Any], category: Category) -> Iterator[tuple[str, Any]]:
    """Tensors or containers of them, each with its name."""
    for optimizer in optimizers:
        attributes, name = vars(optimizer), type(optimizer).__name__
        if category == "communication":
            buckets = attributes.get("ipg_buckets", {}).values()
            yield f"{name}.ipg_buckets", [vars(bucket).get("buffer") for bucket in buckets]
        for key in _ATTRIBUTES.get(category, ()):
            yield f"{name}.{key}", attributes.get(key)
