"""A small Llama trains on a GPU with printed code pasted in, and saves its weights: `FOLDER NODES [CODE]`."""

import os
import sys

if __name__ == "__main__":
    folder, nodes, code = sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:])
    if "os.environ" in code:
        exec(code, {"os": os})

    import architectures
    import following

    def save(module):
        module.trainer.save_checkpoint(f"{folder}/weights.ckpt", weights_only=True)

    options = {"arguments": {"num_nodes": nodes}, "hooks": {"on_train_end": save}}
    job = following.Job(lambda: architectures.BY_NAME["llama"](8), device="cuda", samples=32, **options)
    following.train(folder, job, code)
