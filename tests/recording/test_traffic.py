"""The traffic estimate, with known sizes, and its promise to leave the job as it was."""

from concurrent.futures import ThreadPoolExecutor

import lightning as L
import planted
import pytest
import torch
import workloads
from product import MIB, QUIET, cli, device, labelled, merge, row_at, table
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_memprof import MemProfCallback

ROWS = COLUMNS = 512  # 1 MiB of float32
OPTIONS = {"accelerator": "cpu", "max_epochs": 1, "logger": False, **QUIET}


def fit(folder, model, loader=None, traffic=True, **options):
    trainer = L.Trainer(callbacks=[MemProfCallback(folder, traffic)], **options, **OPTIONS)
    trainer.fit(model, planted.loader(6) if loader is None else loader)
    return device(merge(folder))


def moved(row):
    return row["read_bytes"], row["written_bytes"]


class Operators(planted.Tiny):
    def __init__(self):
        super().__init__()
        self.x, self.y, self.out = (torch.ones(ROWS, COLUMNS) for _ in range(3))
        self.row, self.ids, self.labels = torch.ones(COLUMNS), torch.arange(10), torch.arange(ROWS)

    def training_step(self, batch, batch_idx):
        x, y, out, row, ids = self.x, self.y, self.out, self.row, self.ids
        x + y  # add
        x * x  # square
        x.view(-1)[5:].unsqueeze(0).t().detach().chunk(2), x.reshape(4, -1), torch.empty_like(x)  # views
        out.mul_(y)  # in place
        torch.add(x, y, out=out)  # out
        out.copy_(x)  # copy
        torch.zeros_like(x)  # zeros
        x + row.expand(ROWS, COLUMNS)  # broadcast
        x[: ROWS // 4].clone()  # slice
        x.sum()  # reduction
        x @ y  # product
        nn.functional.embedding(ids, x)  # embedding
        out.index_add_(0, ids, y[:10])  # scatter
        out[ids] = y[:10]  # put
        nn.functional.nll_loss(x, self.labels)  # picks
        torch._foreach_add_([out], [x])  # foreach
        return super().training_step(batch, batch_idx)


@pytest.fixture(scope="module")
def operators(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    return folder, fit(folder, Operators())


TEN_ROWS, IDS = 10 * COLUMNS * 4, 10 * 8


@pytest.mark.parametrize(
    ("mark", "read", "written"),
    [
        ("add", 2 * MIB, MIB),
        ("square", MIB, MIB),
        ("in place", 2 * MIB, MIB),
        ("out", 2 * MIB, MIB),
        ("copy", MIB, MIB),
        ("zeros", 0, MIB),
        ("broadcast", MIB + COLUMNS * 4, MIB),
        ("slice", MIB // 4, MIB // 4),
        ("reduction", MIB, 4),
        ("product", 2 * MIB, MIB),
        ("embedding", TEN_ROWS + IDS, TEN_ROWS),
        ("scatter", 2 * TEN_ROWS + IDS, TEN_ROWS),
        ("put", TEN_ROWS + IDS, TEN_ROWS),
        ("picks", ROWS * (4 + 8), 8),
        ("foreach", 2 * MIB, MIB),
    ],
)
def test_an_operator_moves_what_it_touches(operators, mark, read, written):
    assert moved(row_at(operators[1]["traffic"], __file__, mark)) == (read, written)


def test_views_move_nothing(operators):
    with pytest.raises(ValueError, match="not enough values"):
        row_at(operators[1]["traffic"], __file__, "views")


def test_the_three_rankings_add_up_alike_and_the_text_calls_them_an_estimate(operators):
    folder, cpu = operators
    totals = [
        [sum(moved(row)) for row in cpu[key]]
        for key in ("traffic", "traffic_by_module", "traffic_by_operator")
    ]
    assert all(sizes == sorted(sizes, reverse=True) and sum(sizes) == sum(totals[0]) for sizes in totals)
    assert (cpu["traffic_step"], cpu["transfers"], cpu["waits"]) == (3, [], [])
    assert "estimate from tensor sizes" in " ".join(cli("traffic", folder).stdout.split())


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()  # sine


class Differentiated(planted.Tiny):
    def __init__(self):
        super().__init__()
        self.layer, self.weight = Sine(), nn.Parameter(torch.ones(ROWS, COLUMNS))

    def training_step(self, batch, batch_idx):
        return self.layer(self.weight).sum()


def test_backward_is_booked_to_its_forward_line_and_module(tmp_path):
    cpu = fit(tmp_path, Differentiated())
    row = row_at(cpu["traffic"], __file__, "sine")
    # Forward is a sine. Backward is a cosine, and its product with one broadcast number.
    assert (*moved(row), row["backward_bytes"]) == (3 * MIB + 4, 3 * MIB, 4 * MIB + 4)
    assert moved(next(row for row in cpu["traffic_by_module"] if row["module"] == "layer")) == moved(row)
    assert moved(labelled(cpu["traffic"], "optimizer.step")) == (2 * MIB, MIB)


def test_a_checkpoints_second_forward_is_counted_at_its_line(tmp_path):
    class Checkpointed(Differentiated):
        def training_step(self, batch, batch_idx):
            return checkpoint(self.layer, self.weight, use_reentrant=True).sum()

    assert moved(row_at(fit(tmp_path, Checkpointed())["traffic"], __file__, "sine")) == (4 * MIB + 4, 4 * MIB)


def test_under_accumulation_a_step_with_the_optimizer_is_sampled(tmp_path):
    cpu = fit(tmp_path, Differentiated(), planted.loader(12), accumulate_grad_batches=4)
    assert cpu["traffic_step"] == 7
    assert moved(labelled(cpu["traffic"], "optimizer.step")) == (2 * MIB, MIB)


class Recurrent(workloads.Workload):
    def __init__(self):
        super().__init__()
        self.net = nn.LSTM(32, 64, 2, dropout=0.1)

    def make_batch(self):
        return torch.randn(20, 8, 32)

    def loss(self, batch):
        return self.net(batch)[0].square().mean()


class Product(workloads.Workload):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(300, 30))

    def make_batch(self):
        return torch.randn(30)

    def loss(self, batch):
        """torch has other formulas for all of these when it notices a dispatch mode."""
        scaled = self.weight * batch
        (slope,) = torch.autograd.grad(scaled.prod(1).sum(), scaled, create_graph=True)
        norm = torch.linalg.svdvals(scaled.detach()).sum() + torch.linalg.eigvalsh(scaled.detach()[:30]).sum()
        return (slope.mean() + scaled.clone().cumprod_(1).mean() + scaled.prod(1).mean()) * norm


@pytest.mark.parametrize(
    ("make", "precision"),
    [
        (lambda: workloads.SmallTransformer(layers=2), "32-true"),
        (lambda: workloads.SmallTransformer(layers=1), "bf16-mixed"),
        (lambda: workloads.ResNet("resnet18", batch_size=4, pixels=64), "32-true"),
        (
            lambda: workloads.GPT2(batch_size=1, length=16, n_layer=2, n_embd=64, n_head=2, vocab_size=5000),
            "32-true",
        ),
        (Recurrent, "32-true"),
        (Product, "32-true"),
    ],
)
def test_weights_and_peaks_are_as_they_were(tmp_path, make, precision):
    def train(traffic):
        torch.manual_seed(0)
        model = make()
        cpu = fit(
            tmp_path / str(traffic),
            model,
            workloads.repeat(model.make_batch(), 6),
            traffic,
            precision=precision,
        )
        peaks = {name: phase["peak_bytes"] for name, phase in cpu["phases"].items()}
        return nn.utils.parameters_to_vector(model.parameters()), (peaks, cpu["peak"]), cpu

    (weights, peaks, plain), (sampled_weights, sampled_peaks, sampled) = train(False), train(True)
    assert torch.equal(weights, sampled_weights)
    assert peaks == sampled_peaks
    # Nothing was hidden to get there: the sampled steps differ by a few scalars at most.
    rows = zip(table(tmp_path / "False", "phases"), table(tmp_path / "True", "phases"), strict=True)
    assert all(0 <= watched["peak_bytes"] - row["peak_bytes"] <= 64 for row, watched in rows)
    assert "traffic=True" in plain["traffic_reason"]
    assert sampled["traffic"]


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_is_skipped_with_the_reason(tmp_path, whole):
    compiled = torch.compile(lambda x: x.sin() * 2, backend="eager")

    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            return self.layer(batch if whole else compiled(batch)).sum()

    model = Model()
    if whole:
        model.layer = torch.compile(model.layer, backend="eager")
    cpu = fit(tmp_path, model)
    assert cpu["traffic"] is None
    assert "the model is compiled" in cli("traffic", tmp_path).stdout


@pytest.mark.parametrize("step", [2, 3])
def test_a_small_spike_in_a_sampled_step_is_still_the_peak(tmp_path, step):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            planted.spike(101 if batch_idx == step else 100)
            return super().training_step(batch, batch_idx)

    peak = fit(tmp_path, Model())["peak"]
    assert (peak["bytes"] // MIB, peak["step"]) == (101, step)


def test_a_mode_on_another_thread_sees_what_it_would_without_us(tmp_path):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.operators.append(str(func))
            return func(*args, **(kwargs or {}))

    def operators():
        """`prod` has another backward when torch notices a mode."""
        leaf = torch.ones(3, 3, requires_grad=True)
        with Listing() as mode:
            mode.operators = []
            leaf.prod(1).sum().backward()
        return mode.operators

    class Asking(planted.Tiny):
        def training_step(self, batch, batch_idx):
            with ThreadPoolExecutor() as pool:
                self.kept.append(pool.submit(operators).result())
            return super().training_step(batch, batch_idx)

    alone = operators()
    assert fit(tmp_path, model := Asking())["traffic"]
    assert model.kept == [alone] * 6


def test_a_mode_of_the_users_own_sees_what_it_would_without_us(tmp_path):
    class Counting(planted.Tiny):
        def training_step(self, batch, batch_idx):
            with FlopCounterMode(display=False) as counter:
                loss = super().training_step(batch, batch_idx)
            self.kept.append(counter.get_total_flops())
            return loss

    assert fit(tmp_path, model := Counting())["traffic"]
    assert model.kept == [2 * 2 * 8 * 8] * 6


def test_a_fit_too_short_to_sample_says_so(tmp_path):
    cpu = fit(tmp_path, planted.Tiny(), planted.loader(2))
    assert (cpu["traffic"], "from step 2" in cpu["traffic_reason"]) == (None, True)


def test_an_exception_in_a_sampled_step_leaves_no_mode_behind(tmp_path):
    class Failing(planted.Tiny):
        def training_step(self, batch, batch_idx):
            return self.layer(batch[:, :5] if batch_idx == 2 else batch).sum()

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(tmp_path, Failing())
    assert torch._C._len_torch_dispatch_stack() == 0
