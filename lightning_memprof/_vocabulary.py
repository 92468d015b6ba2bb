"""The closed sets of names that are passed to the recorder.

`rust/format` defines them. These copies let mypy check each use, and a test holds them equal.
"""

from typing import Literal

Phase = Literal[
    "setup",
    "data",
    "transfer",
    "forward",
    "backward",
    "optimizer",
    "validation",
    "test",
    "predict",
    "checkpoint",
    "between",
]
Category = Literal[
    "parameters",
    "buffers",
    "gradients",
    "optimizer_state",
    "inputs",
    "communication",
    "before_recording",
    "retained",
    "activations",
    "temporaries",
    "unexplained",
]
StageKind = Literal["fit", "validate", "test", "predict", "tune", "script"]
Framework = Literal["lightning", "script", "fabric", "transformers"]
Status = Literal["finished", "unfinished", "failed", "oom"]
HolderKind = Literal[
    "model",
    "buffer",
    "dataset",
    "bounded",
    "metric",
    "deliberate",
    "graph",
    "cycle",
    "shared",
    "objects",
    "other",
]
RootKind = Literal[
    "optimizer",
    "loader",
    "model",
    "data_module",
    "callback",
    "predictions",
    "trainer",
    "batch",
    "variable",
    "garbage",
    "exception_frame",
]
Contents = Literal["objects", "native", "graph", "garbage", "unknown"]
