"""Records code that is not inside a Trainer, for `record()` and the `run` command."""
