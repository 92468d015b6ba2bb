"""The traffic estimate against the GPU's own counters of DRAM bytes. It needs Nsight Compute.

    python tests/bench/traffic_against_ncu.py [--json FILE] [operators gpt2]

The script runs itself under `ncu`. In the step that the report shows, each operator's kernels are
put in an NVTX range that names its site, so both sides are summed by the same lines.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import lightning as L
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import planted
import workloads
from product import device, line_of, merge, table

from lightning_memprof._probes import traffic

SAMPLED_STEP = 3
OPERATORS = (
    "add",
    "in place",
    "broadcast",
    "gelu",
    "cast",
    "copy",
    "softmax",
    "long softmax",
    "product",
    "thin product",
)


class Operators(planted.Tiny):
    def on_train_start(self):
        # 1 GiB each, against an L2 cache of about 50 MiB.
        self.x, self.y = (torch.randn(1 << 18, 1024, device="cuda") for _ in range(2))
        self.square = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)

    def training_step(self, batch, batch_idx):
        x, y = self.x, self.y
        x + y  # add
        y.add_(x)  # in place
        x * y[0]  # broadcast
        torch.nn.functional.gelu(x)  # gelu
        x.bfloat16()  # cast
        x[:, :512].contiguous(), y.flip(0)  # copy
        x.softmax(1)  # softmax
        x.view(-1, 1 << 17).softmax(1)  # long softmax
        self.square[0] @ self.square[1]  # product
        x @ y[:1024, :64]  # thin product
        return super().training_step(batch, batch_idx)


class Counters(L.Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx == SAMPLED_STEP:
            torch.cuda.synchronize()
            torch.cuda.profiler.start()

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx == SAMPLED_STEP:
            torch.cuda.synchronize()
            torch.cuda.profiler.stop()


def train(folder, name):
    dispatch = traffic._Watcher.__torch_dispatch__

    def in_a_range(watcher, func, types, args=(), kwargs=None):
        with torch.cuda.nvtx.range(f"site@{watcher._site()[0]}@"):
            return dispatch(watcher, func, types, args, kwargs)

    # Otherwise this wrapper would be the line of every operator.
    in_a_range.__code__ = in_a_range.__code__.replace(co_filename=traffic.__file__)
    traffic._Watcher.__torch_dispatch__ = in_a_range
    model = workloads.GPT2() if name == "gpt2" else Operators()
    loader = workloads.repeat(model.make_batch(), 5) if name == "gpt2" else planted.loader(5)
    options = {"accelerator": "cuda", "precision": "bf16-mixed" if name == "gpt2" else "32-true"}
    planted.trainer(folder, [Counters()], profiler="memlab", **options).fit(model, loader)


def measure(folder, name):
    """The estimate and the counters, by line."""
    folder.mkdir(parents=True)
    log = folder / "ncu.csv"
    # Replaying each kernel instead would save and restore all of the GPU's memory each time.
    ncu = [
        *("ncu", "--csv", "--nvtx", "--print-units=base", f"--log-file={log}", "--replay-mode=application"),
        *("--profile-from-start=off", "--clock-control=none", "--cache-control=none"),
        "--metrics=dram__bytes_read.sum,dram__bytes_write.sum",
    ]
    subprocess.run([*ncu, sys.executable, __file__, name, "--folder", folder, "--train"], check=True)
    by_site = Counter()
    for row in csv.reader(line for line in log.read_text().splitlines() if line.startswith('"')):
        if found := re.search(r"site@(\d+)@", ",".join(row)):
            by_site[int(found[1])] += int(float(row[-1].replace(",", "")))

    def place(row):
        return row["label"] or f"{Path(row['file']).name}:{row['line']}"

    report = merge(folder)
    assert device(report)["traffic_step"] == SAMPLED_STEP
    estimate, counted = Counter(), Counter()
    for row in device(report)["traffic"]:
        estimate[place(row)] += row["read_bytes"] + row["written_bytes"]
    for site in table(folder / "memprof" / report["run"]["id"], "sites"):
        counted[place(site)] += by_site[site["site"]]
    return estimate, counted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["operators", "gpt2"])
    parser.add_argument("--json", type=Path)
    parser.add_argument("--folder", type=Path, help="where to keep the recordings and the counters")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        train(arguments.folder, *arguments.workloads)
        return
    ratios = {}
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            estimate, counted = measure((arguments.folder or Path(scratch)) / name, name)
        if name == "operators":
            places = {mark: f"{Path(__file__).name}:{line_of(__file__, mark)}" for mark in OPERATORS}
            rows = {mark: (estimate[place], counted[place]) for mark, place in places.items()}
        else:
            rows = {"GPT-2 step": (estimate.total(), counted.total())}
            rows |= {place: (estimate[place], size) for place, size in counted.most_common(8)}
            for side, sizes in (("estimate", estimate), ("counters", counted)):
                print(f"Top five lines by {side}:", *(place for place, _ in sizes.most_common(5)))
        print(f"{'':30}{'estimate':>12}{'counters':>12}  counters / estimate")
        for row, (estimated, size) in rows.items():
            ratios[row] = size / estimated
            print(f"{row:30}{estimated / 2**30:8.2f} GiB{size / 2**30:8.2f} GiB  {ratios[row]:.3f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(ratios))


if __name__ == "__main__":
    main()
