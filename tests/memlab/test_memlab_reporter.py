"""MemReporter against planted sizes. Other tests' tensors live too, so rows are found by name or shape."""

import copy
import gc
import re
import weakref

import numpy as np
import planted
import pytest
import torch
from product import MIB, line_of
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from lightning_memprof.memlab import MemReporter


def inventory(reporter):
    (only,) = reporter._take(torch.device("cpu"))
    return only


def sizes(reporter):
    return {entry.name: entry.size for entry in inventory(reporter).entries}


def with_shape(reporter, *shape):
    return [entry for entry in inventory(reporter).entries if entry.shape == shape]


def test_the_table_has_true_sizes_in_pytorch_memlabs_layout(capsys):
    model = nn.Linear(1024, 1024)
    model(torch.ones(1024)).sum().backward()
    MemReporter(model).report(device="cpu")
    lines = capsys.readouterr().out.splitlines()
    assert lines[:7] == [
        "Element type                                            Size  Used MEM",
        "-" * 79,
        "Storage on cpu",
        "weight                                          (1024, 1024)     4.00M",
        "weight.grad                                     (1024, 1024)     4.00M",
        "bias                                                 (1024,)     4.00K",
        "bias.grad                                            (1024,)     4.00K",
    ]
    assert lines[-5].startswith("Total Tensors: ")
    assert lines[-3].startswith("To list it by line, report while a recording is on")


def test_the_total_rises_by_what_was_allocated():
    reporter = MemReporter(pre_collect=True)
    before = inventory(reporter).used
    kept = [torch.empty(1001, dtype=dtype) for dtype in (torch.uint8, torch.bfloat16, torch.complex128)]
    kept += [kept[0][5:], kept[1].expand(9, -1), torch.empty(500)[:0]]
    assert inventory(reporter).used - before == 1001 * (1 + 2 + 16) + 2000


def test_tied_weights_and_shared_storages_count_once(capsys):
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False))
    model[1].weight = model[0].weight
    model[1].register_buffer("row", model[0].weight.detach()[3])
    reporter = MemReporter(model)
    found = sizes(reporter)
    assert (found["0.weight"], found["1.row"], "1.weight" in found) == (4096, 0, False)
    reporter.report(verbose=True, device="cpu")
    assert [line.split() for line in capsys.readouterr().out.splitlines()[3:6]] == [
        ["0.weight", "(32,", "32)", "4.00K"],
        ["1.weight(->0.weight)", "(32,", "32)", "0.00B"],
        ["1.row(->0.weight)", "(32,)", "0.00B"],
    ]


def test_two_storages_over_the_same_bytes_count_once():
    array = np.zeros(7919, dtype=np.uint8)
    kept = [torch.from_numpy(array[:5003]), torch.from_numpy(array[2916:])]
    assert sorted(entry.size for entry in with_shape(MemReporter(), len(kept[0]))) == [0, 7919]


def test_optimizer_state_is_named_even_if_it_came_later():
    model, outsider = nn.Linear(16, 8, bias=False), nn.Parameter(torch.ones(7907))
    optimizer, reporter = torch.optim.Adam([model.weight, outsider]), MemReporter(model)
    reporter.add_optimizer(optimizer)
    (model.weight.sum() + outsider.sum()).backward()
    optimizer.step()
    found = sizes(reporter)
    assert [found[f"Adam.weight.{key}"] for key in ("step", "exp_avg", "exp_avg_sq")] == [4, 512, 512]
    name = with_shape(reporter, 7907)[0].name
    assert [entry.name for entry in with_shape(reporter, 7907)] == [
        name,
        f"{name}.grad",
        f"Adam.{name}.exp_avg",
        f"Adam.{name}.exp_avg_sq",
    ]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_are_listed_by_their_parts():
    model = nn.Embedding(1000, 16, sparse=True)
    model(torch.arange(10)).square().sum().backward()
    parts = torch.tensor([0, 1, 2]), torch.tensor([0, 1]), torch.ones(2)
    model.register_buffer("matrix", torch.sparse_csr_tensor(*parts))
    found = sizes(MemReporter(model))
    assert (found["weight.grad.indices"], found["weight.grad.values"]) == (80, 640)
    assert [found[f"matrix.{part}"] for part in ("crow_indices", "col_indices", "values")] == [24, 16, 8]


def test_a_tensor_keeps_its_number_and_a_new_one_gets_another():
    reporter, kept = MemReporter(), [torch.empty(7901)]
    (first,) = with_shape(reporter, 7901)
    kept.append(torch.empty(7901))
    names = [entry.name for entry in with_shape(reporter, 7901)]
    assert first.name in names
    assert len(set(names)) == 2


def test_it_keeps_nothing_alive_even_with_no_garbage_collector(capsys):
    model, loose = nn.Linear(4, 4), torch.ones(3)
    optimizer, reporter = torch.optim.SGD(model.parameters()), MemReporter(model)
    reporter.add_optimizer(optimizer)
    references = [weakref.ref(each) for each in (model, model.weight, optimizer, loose)]
    gc.disable()
    try:
        reporter.report()
        del model, optimizer, loose
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
    reporter.report()
    assert capsys.readouterr().out.count("\nweight ") == 1


def test_garbage_is_listed_unless_it_is_collected_first():
    gc.disable()
    try:
        cycle = [torch.empty(7883)]
        cycle.append(cycle)
        del cycle
        assert len(with_shape(MemReporter(), 7883)) == 1
        assert with_shape(MemReporter(pre_collect=True), 7883) == []
    finally:
        gc.enable()


@pytest.mark.filterwarnings("error", "ignore:.*(nested|quantize)")
def test_odd_objects_are_survived_and_no_user_code_runs():
    ran = []

    class Lazy:
        @property
        def __class__(self):
            ran.append("__class__")

    class Nosy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            ran.append("__torch_function__")

        shape = grad = layout = device = property(lambda _: ran.append("property"))

        def untyped_storage(self):
            ran.append("method")

    model = nn.Module()
    model.register_buffer("nosy", torch.empty(100).as_subclass(Nosy))
    model.register_buffer("pair", TwoTensor(torch.empty(10), torch.empty(10)))
    model.register_buffer("meta", torch.empty(MIB, device="meta"))
    model.register_buffer("fake", FakeTensorMode().from_tensor(torch.empty(MIB)))
    model.register_buffer("emptied", torch.empty(MIB))
    model.register_buffer("nested", torch.nested.nested_tensor([torch.empty(2), torch.empty(3)]))
    model.emptied.untyped_storage().resize_(0)
    model.lazy = nn.LazyLinear(3)
    kept = [
        Lazy(),
        weakref.proxy(torch.ones(1)),
        torch.ones(2, requires_grad=True) * 2,
        torch.ones(2).to_mkldnn(),
    ]
    found = {}
    torch.vmap(lambda row: found.update(sizes(MemReporter(model))) or row)(torch.ones(2, 2))
    del kept
    assert ran == []
    assert [found[name] for name in ("nosy", "pair.part0", "pair.part1", "nested")] == [400, 40, 40, 20]
    assert not {"meta", "fake", "emptied", "lazy.weight"} & found.keys()


def test_a_name_stays_text(capsys):
    model = nn.ParameterDict({"a(b)\x1b[2J": torch.ones(1)})
    MemReporter(model).report(device="cpu")
    assert capsys.readouterr().out.splitlines()[3].split() == ["a(b)\\x1b[2J", "(1,)", "4.00B"]


def test_a_copied_models_reporter_names_the_copy():
    model = nn.Linear(4, 4)
    model.reporter = MemReporter(model)
    other = copy.deepcopy(model)
    other.weight = nn.Parameter(torch.ones(100))
    assert (sizes(model.reporter)["weight"], sizes(other.reporter)["weight"]) == (64, 400)


def test_bad_input_is_explained():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or None, not dict"):
        MemReporter({})
    with pytest.raises(TypeError, match=r"optimizer must be a torch\.optim\.Optimizer, not list"):
        MemReporter().add_optimizer([])
    with pytest.raises(ValueError, match="there is no GPU 99"):
        MemReporter().report(device=99)


def test_a_recording_itemises_what_autograd_saved(tmp_path, capsys):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            loss = self.layer(batch).sum()
            loss = loss + (loss * torch.ones(MIB)).sum()  # saves one
            loss = loss + nn.functional.dropout(loss.expand(MIB // 4)).sum()  # saves a mask
            if batch_idx == 1:
                reporter = MemReporter(self)
                reporter.add_optimizer(self.optimizers())
                found.append(inventory(reporter))
                reporter.report(device="cpu")
                reporter.report(device="mps")
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    found = []
    planted.trainer(tmp_path).fit(Model(), planted.loader(2))
    (taken,) = found
    tensor, mask, *_ = taken.origins
    assert (tensor.file, tensor.line, tensor.size) == (__file__, line_of(__file__, "saves one"), 4 * MIB)
    assert (mask.line, mask.category) == (line_of(__file__, "saves a mask"), "activations")
    assert (mask.size - mask.listed, taken.unexplained) == (MIB, 0)
    assert 5 * MIB < taken.allocated < 5 * MIB + 4096
    assert "Adam.layer.weight.exp_avg" in [entry.name for entry in taken.entries]
    text = capsys.readouterr().out
    assert re.search(rf"1.00M +1.00M .*test_memlab_reporter.py:{mask.line}  loss = loss \+ nn", text)
    assert "The allocated memory on cpu: 5.00M" in text
    assert "To list it by line" not in text
