"""Knows nothing of the profiler. Rank 1 makes 48 MiB before anything else. The argument is how it trains."""

import os
import subprocess
import sys

assert "torch" not in sys.modules or __name__ != "__main__"
import torch  # noqa: E402

how = sys.argv[1]
if os.environ.get("LOCAL_RANK") == "1":
    early = torch.ones(48 << 20, dtype=torch.uint8)  # early
if how == "exit":
    subprocess.run([sys.executable, "-c", "import torch; torch.ones(1)"], check=True)
    print(sys.argv[1:], __name__, sys.path[0] == os.path.dirname(__file__))  # noqa: PTH120
    sys.exit(7)
if how == "oom":
    torch.empty(1 << 50)  # oom


def train(rank=None):
    where = {} if rank is None else {"rank": rank, "world_size": 2}
    torch.distributed.init_process_group("gloo", **where)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(512, 512)))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        model(torch.ones(2, 512)).sum().backward()
        optimizer.step()
    torch.distributed.destroy_process_group()


if how == "plain":
    train()
elif __name__ == "__main__" and how == "spawn":
    torch.multiprocessing.spawn(train, nprocs=2)
elif __name__ == "__main__":
    import planted

    trainer = planted.L.Trainer(
        accelerator="cpu", devices=2, strategy=how, max_epochs=1, logger=False, **planted.QUIET
    )
    trainer.fit(planted.Tiny(), planted.loader(8))
