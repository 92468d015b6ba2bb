"""A leak's size and holder leave out what the same line makes anew in every step."""

import contextlib
import random

import planted
import pytest
import torch
from product import MIB, merge
from torch import nn
from verdicts import assert_at, found, on_each_device, only_warning

import lightning_memprof

pytestmark = pytest.mark.usefixtures("no_other_models")
STEPS = 20
# CUDA's smallest block, so that both devices agree.
LABELS = 512


@pytest.fixture(autouse=True)
def no_workspaces():
    if torch.cuda.is_initialized():
        planted.empty_gpu()


def batches(where, mebibytes=lambda: 40, steps=STEPS):
    """Like a loader, it makes the inputs and the labels on one line."""
    for _ in range(steps):
        sizes = (mebibytes() * MIB, LABELS)
        yield [torch.ones(size, dtype=torch.uint8, device=where) for size in sizes]  # collate


class Unsized:
    def __iter__(self):
        return batches("cpu", lambda: 4, 2 * STEPS)


class Sized(Unsized):
    def __len__(self):
        return 2 * STEPS


def train(folder, where, data, keep):
    with lightning_memprof.record(folder):
        model, kept = nn.Linear(8, 8).to(where), []
        optimizer = torch.optim.SGD(model.parameters())
        for step, (inputs, labels) in enumerate(data):
            model(inputs[:8].float()).sum().backward()
            keep(kept, step, inputs, labels)
            optimizer.step()
    return merge(folder)


def figures(leak):
    return leak["holder"], leak["bytes"], leak["figures"]["blocks"], leak["figures"]["bytes_per_step"]


@on_each_device
def test_labels_that_are_kept_beside_inputs_that_are_not(tmp_path, accelerator):
    report = train(tmp_path, accelerator, batches(accelerator), lambda kept, _, x, y: kept.append(y))
    assert_at(found(report, "leak"), __file__, "collate")
    assert figures(found(report, "leak")) == ("kept[*]", STEPS * LABELS, STEPS, LABELS)


@pytest.mark.parametrize("sizes", [range(1, 61, 3), [*range(40, 22, -1), 50, 60]], ids=["rising", "jumping"])
def test_labels_beside_inputs_of_varying_size(tmp_path, sizes):
    report = train(
        tmp_path, "cpu", batches("cpu", iter(sizes).__next__), lambda kept, _, x, y: kept.append(y)
    )
    assert figures(found(report, "leak")) == ("kept[*]", STEPS * LABELS, STEPS, LABELS)


def test_inputs_of_varying_size_that_are_kept_beside_labels_that_are_not(tmp_path):
    sizes = random.Random(0).choices(range(1, 9), k=STEPS)
    report = train(
        tmp_path, "cpu", batches("cpu", iter(sizes).__next__), lambda kept, _, x, y: kept.append(x)
    )
    assert figures(only_warning(report, "leak"))[:3] == ("kept[*]", sum(sizes) * MIB, STEPS)


@pytest.mark.parametrize("first", [0, 3, 4])
def test_inputs_that_are_kept_in_every_fifth_step(tmp_path, first):
    def keep(kept, step, inputs, _):
        if step % 5 == first:
            kept.append(inputs)

    report = train(tmp_path, "cpu", batches("cpu", lambda: 5, 40), keep)
    assert figures(only_warning(report, "leak")) == ("kept[*]", 40 * MIB, 8, MIB)


def test_labels_that_something_unseen_keeps_are_not_put_down_to_the_inputs(tmp_path):
    hidden = torch._C.ScriptList([torch.ones(1)])
    report = train(tmp_path, "cpu", batches("cpu"), lambda kept, _, x, y: hidden.append(y))
    leak = found(report, "leak")
    assert (leak["holder"], leak["figures"]["bytes_per_step"]) == (None, LABELS)
    # A variable still holds the latest step's, so with no holder to go by those are not known to be kept.
    assert leak["bytes"] == (STEPS - 1) * LABELS


@pytest.mark.parametrize(
    "wrap", [list, tuple, lambda batch: {"all": list(batch)}], ids=["list", "tuple", "nested"]
)
def test_whole_batches_that_are_kept_include_the_one_that_a_variable_still_holds(tmp_path, wrap):
    with lightning_memprof.record(tmp_path):
        model, kept = nn.Linear(8, 8), []
        optimizer = torch.optim.SGD(model.parameters())
        for batch in map(wrap, batches("cpu", lambda: 2)):
            model(torch.ones(8)).sum().backward()
            kept.append(batch)
            optimizer.step()
    leak = only_warning(merge(tmp_path), "leak")
    assert (leak["bytes"], leak["figures"]["blocks"]) == (STEPS * (2 * MIB + LABELS), 2 * STEPS)


@on_each_device
def test_the_gradients_of_a_bias_that_are_kept_beside_those_of_the_weights(tmp_path, accelerator):
    with lightning_memprof.record(tmp_path):
        model, kept = nn.Linear(4096, 4096).to(accelerator), []
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(torch.ones(2, 4096, device=accelerator)).sum().backward()
            kept.append(model.bias.grad)
            optimizer.step()
    report = merge(tmp_path)
    assert figures(found(report, "leak")) == ("kept[*]", STEPS * 4096 * 4, STEPS, 4096 * 4)


@pytest.mark.parametrize(("part", "size"), [(0, 4 * MIB), (1, LABELS)], ids=["inputs", "labels"])
@pytest.mark.parametrize("sized", [True, False], ids=["sized", "read ahead"])
def test_a_part_of_lightnings_batch(tmp_path, part, size, sized):
    class Keeping(planted.Tiny):
        def training_step(self, batch, batch_idx):
            self.kept.append(batch[part])
            return self.layer(batch[0][:8].float()).sum()

    planted.trainer(tmp_path, max_steps=STEPS).fit(Keeping(), Sized() if sized else Unsized())
    assert figures(found(merge(tmp_path), "leak")) == ("model.kept[*]", STEPS * size, STEPS, size)


def test_a_retained_graph_counts_the_step_that_a_variable_still_holds(tmp_path):
    with lightning_memprof.record(tmp_path):
        model, total = nn.Linear(8, 8), 0
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(STEPS):
            model(torch.ones(8)).sum().backward()
            side = model(torch.ones(8)).repeat(1 << 16).tanh().mean()
            total = total + side
            optimizer.step()
    graph = only_warning(merge(tmp_path), "retained-graph")
    assert (graph["holder"], graph["bytes"] // MIB) == ("total", STEPS * 2)


def test_a_leak_is_at_the_line_that_makes_the_most_in_all_its_layers(tmp_path):
    class Layer(nn.Module):
        def forward(self, kept):
            kept.append(torch.ones(MIB // 4))  # layer

    class Deep(planted.Tiny):
        def training_step(self, batch, batch_idx):
            self.kept.append(torch.ones(MIB // 2))
            for layer in self.layers:
                layer(self.kept)
            return super().training_step(batch, batch_idx)

    model = Deep()
    model.layers = nn.ModuleList(Layer() for _ in range(3))
    planted.trainer(tmp_path).fit(model, planted.loader(STEPS))
    leak = only_warning(merge(tmp_path), "leak")
    assert_at(leak, __file__, "layer")
    assert leak["bytes"] == STEPS * 5 * MIB


@pytest.mark.parametrize("recorded", [False, True], ids=["callback", "record"])
@on_each_device
def test_a_fits_leak_is_not_also_the_tests_leftover(tmp_path, accelerator, recorded):
    class Keeping(planted.Tiny):
        def training_step(self, batch, batch_idx):
            self.kept.append(torch.ones(MIB // 2, device=self.device))
            return super().training_step(batch, batch_idx)

    model = Keeping()
    with lightning_memprof.record(tmp_path) if recorded else contextlib.nullcontext():
        trainer = planted.trainer(tmp_path, accelerator=accelerator)
        trainer.fit(model, planted.loader(STEPS))
        trainer.test(model, planted.loader(4), verbose=False)
    report = merge(tmp_path)
    assert only_warning(report, "leak")["bytes"] == STEPS * 2 * MIB
    assert "leftover" not in [finding["code"] for finding in report["findings"]]


def test_labels_in_a_list_that_is_too_long_to_walk(tmp_path):
    data = batches("cpu", lambda: 1, 5000)
    report = train(tmp_path, "cpu", data, lambda kept, _, x, y: kept.append(y))
    assert figures(found(report, "leak")) == ("kept[*]", 5000 * LABELS, 5000, LABELS)


@pytest.mark.parametrize("failing", [6, 13, 19])
def test_labels_in_a_job_that_fails_between_two_walks(tmp_path, failing):
    class Keeping(planted.Tiny):
        def training_step(self, batch, batch_idx):
            if batch_idx == failing:
                raise KeyError
            self.kept.append(batch[1])
            return self.layer(batch[0][:8].float()).sum()

    with pytest.raises(KeyError):
        planted.trainer(tmp_path).fit(Keeping(), Sized())
    assert figures(found(merge(tmp_path), "leak")) == ("model.kept[*]", failing * LABELS, failing, LABELS)


def test_a_small_leak_does_not_hide_what_its_list_began_with(tmp_path):
    class Keeping(planted.Tiny):
        def training_step(self, batch, batch_idx):
            self.kept.append(torch.ones(LABELS // 4))
            return super().training_step(batch, batch_idx)

    model = Keeping()
    model.kept.append(torch.ones(10 * MIB))
    planted.trainer(tmp_path).fit(model, planted.loader(STEPS))
    report = merge(tmp_path)
    assert only_warning(report, "leftover")["bytes"] == 40 * MIB
    assert found(report, "leak")["bytes"] == STEPS * LABELS


@pytest.mark.parametrize("holder", ["model.kept[*]", None])
def test_a_workspace_that_the_line_made_once(tmp_path, holder):
    workspaces, hidden = torch._C.ScriptList([torch.ones(1)]), torch._C.ScriptList([torch.ones(1)])

    class Keeping(planted.Tiny):
        def training_step(self, batch, batch_idx):
            made = [torch.ones(size // 4) for size in (LABELS, 40 * MIB)[: 1 if batch_idx else 2]]
            (self.kept if holder else hidden).append(made[0])
            workspaces.extend(made[1:])
            return super().training_step(batch, batch_idx)

    planted.trainer(tmp_path).fit(Keeping(), planted.loader(STEPS))
    assert figures(found(merge(tmp_path), "leak"))[:2] == (holder, STEPS * LABELS)


@on_each_device
def test_the_output_of_the_first_line_that_multiplies(tmp_path, accelerator):
    class Keeping(planted.Tiny):
        def training_step(self, batch, batch_idx):
            output = self.layer(torch.ones(1024, 8, device=self.device))
            self.kept.append(output.detach())
            return output.sum()

    planted.trainer(tmp_path, accelerator=accelerator).fit(Keeping(), planted.loader(STEPS))
    size = 1024 * 8 * 4
    assert figures(found(merge(tmp_path), "leak")) == ("model.kept[*]", STEPS * size, STEPS, size)
