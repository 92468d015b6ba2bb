"""The memlab API on a GPU, against planted sizes, torch's own counters and, if installed, pytorch_memlab."""

import gc
import importlib.util
import json

import planted
import pytest
import torch
from product import MIB, TESTS, line_of, run
from torch import nn

from lightning_memprof.memlab import Courtesy, LineProfiler, MemReporter

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu")]
needs_theirs = pytest.mark.skipif(
    importlib.util.find_spec("pytorch_memlab") is None, reason="pytorch_memlab is not installed"
)
GPU = torch.device("cuda:0")


def take(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=GPU)


def above_entry(profiler, name):
    figures = [row[name] for row in profiler.display(columns=[name]).rows]
    return [(figure - figures[0]) / MIB for figure in figures]


def planted_lines():
    kept = take(20)
    take(64)
    count = 1
    torch.cuda.empty_cache()
    del kept
    return count


def test_the_default_columns_are_exact_and_reset_nothing():
    take(256)
    torch.cuda.empty_cache()
    highest = torch.cuda.max_memory_allocated()
    with LineProfiler(planted_lines) as profiler:
        planted_lines()
    assert above_entry(profiler, "active_bytes.all.peak") == [0, 20, 84, 20, 20, 20, 0]
    assert above_entry(profiler, "reserved_bytes.all.peak") == [0, 20, 84, 84, 84, 20, 20]
    assert above_entry(profiler, "net_bytes") == [0, 20, 0, 0, 0, -20, 0]
    assert above_entry(profiler, "reserved_bytes.all.freed") == [0, 0, 0, 0, 64, 0, 0]
    assert torch.cuda.max_memory_allocated() == highest


def test_every_key_of_memory_stats_is_a_column_and_exact_if_named():
    keys = list(torch.cuda.memory_stats())
    with LineProfiler(planted_lines, columns=keys) as profiler:
        planted_lines()
    assert all(row[key] is not None for row in profiler.display().rows for key in keys)
    assert above_entry(profiler, "requested_bytes.all.peak") == [0, 20, 84, 20, 20, 20, 0]


def test_backward_on_autograds_thread_belongs_to_its_line():
    def step(loss):
        loss.backward()

    weight = nn.Parameter(torch.ones(8 * MIB, device=GPU))
    loss = weight.sin().exp().sum()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with LineProfiler(step) as profiler:
        step(loss)
    row = profiler.display().rows[1]
    assert row["active_bytes.all.peak"] == torch.cuda.max_memory_allocated() > before + 32 * MIB
    assert row["net_bytes"] == torch.cuda.memory_allocated() - before


@needs_theirs
def test_each_lines_peak_is_pytorch_memlabs():
    done = run("line_profilers_agree.py")
    ours, theirs = json.loads(done.stdout)
    assert len(ours) == 8
    assert ours == theirs


@needs_theirs
def test_it_adds_at_most_a_fifth_of_pytorch_memlabs_time(tmp_path):
    print(run(TESTS / "bench" / "line_profilers.py", "--json", tmp_path / "ratios.json").stdout)
    ratios = json.loads((tmp_path / "ratios.json").read_text())
    assert ratios["resnet50"] <= 0.2
    assert ratios["small-transformer"] <= 0.2


def test_the_reporter_counts_blocks_and_shows_what_it_cannot_list(capsys):
    model = nn.LSTM(256, 256).cuda()
    model.odd = nn.Parameter(torch.ones(3, device=GPU))
    reporter = MemReporter(model, pre_collect=True)
    (before,) = reporter._take(GPU)
    sizes = {entry.name: entry.size for entry in before.entries}
    assert (sizes["odd"], sizes["weight_ih_l0"], sizes["weight_hh_l0"]) == (512, 2 * MIB + 8192, 0)

    loss = nn.functional.dropout(model.odd[0].expand(4 * MIB)).sum()
    (after,) = reporter._take(GPU)
    assert (after.allocated, after.foreign) == (torch.cuda.memory_allocated(), 0)
    assert after.unlisted - before.unlisted == 4 * MIB
    reporter.report(device=0)
    assert "To list it by line" in capsys.readouterr().out
    del loss


def test_with_a_recording_the_reporters_total_is_torchs(tmp_path):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            loss = self.layer(batch).sum()
            loss = nn.functional.dropout(loss.expand(4 * MIB)).sum()  # saves a mask
            found.append((*MemReporter(self)._take(GPU), torch.cuda.memory_allocated()))
            return loss

    found = []
    planted.trainer(tmp_path, accelerator="cuda").fit(Model(), planted.loader(2))
    taken, allocated = found[1]
    assert taken.used + sum(origin.size - origin.listed for origin in taken.origins) == allocated
    (mask,) = [each for each in taken.origins if each.place.endswith(f":{line_of(__file__, 'saves a mask')}")]
    assert mask.size - mask.listed == 4 * MIB


def test_courtesy_frees_the_gpu_and_training_goes_on_bit_for_bit():
    def train(pause):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(4096, 1024, sparse=True), nn.Linear(1024, 1024), nn.Linear(8, 8)])
        optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.1)
        for _ in range(2):
            model[1](model[0](torch.arange(8, device=GPU))).square().mean().backward()
            if pause:
                gc.collect()
                allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
                with Courtesy():
                    assert all(each.is_cpu for each in (*model.parameters(), model[0].weight.grad))
                    assert allocated - torch.cuda.memory_allocated() >= 24 * MIB
                    assert torch.cuda.memory_reserved() < reserved
            optimizer.step()
        assert all(each.is_cuda for each in (*model.parameters(), model[1].weight.grad))
        return [each.detach().cpu() for each in model.parameters()]

    assert all(map(torch.equal, train(pause=True), train(pause=False)))


def test_courtesy_keeps_flat_weights_flat_and_takes_new_gradients_along():
    lstm, linear = nn.LSTM(8, 8).cuda(), nn.Linear(8, 8).cuda()
    with Courtesy():
        linear(torch.ones(8)).sum().backward()
    assert len({each.untyped_storage().data_ptr() for each in lstm.parameters()}) == 1
    assert (linear.bias.grad.device, linear.bias.grad.tolist()) == (GPU, [1] * 8)
