"""Courtesy, with CPU storages of one size standing in for the GPU's. tests/gpu has the real thing."""

import pytest
import torch
from torch import nn

from lightning_memprof import _native
from lightning_memprof._probes import selfcheck
from lightning_memprof.memlab import Courtesy, _courtesy

ELEMENTS = 7877


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(_courtesy, "_is_lent", lambda part: part.size == ELEMENTS * 8)


def numbers():
    return torch.arange(ELEMENTS, dtype=torch.float64)


def releases(action):
    assert selfcheck.obstacles().cpu is None
    return {address for address, size in _native.observe(lambda: action() or 0)[1] if size is None}


def test_storages_are_released_and_their_values_come_back():
    trained, frozen = nn.Parameter(numbers()), nn.Parameter(numbers())
    (trained * 3).sum().backward()
    view_of_an_unnamed_base = numbers()[5::2]
    with torch.inference_mode():
        inferred = numbers()
    addresses = {each.untyped_storage().data_ptr() for each in (trained, trained.grad, frozen, inferred)}
    addresses.add(view_of_an_unnamed_base.untyped_storage().data_ptr())
    courtesy = Courtesy()
    assert addresses <= releases(courtesy.yield_memory)
    copies = {each.data_ptr() for each in (trained, trained.grad, frozen, inferred)}
    assert copies <= releases(courtesy.restore)
    assert all(torch.equal(each, numbers()) for each in (trained, frozen, inferred))
    assert torch.equal(view_of_an_unnamed_base, numbers()[5::2])
    assert (trained.grad.unique().tolist(), frozen.grad, inferred.is_inference()) == ([3], None, True)


def test_views_still_share_and_changes_in_the_meantime_are_kept():
    whole = numbers()
    pairs = torch.view_as_complex(whole[:-1].view(-1, 2))
    conjugate, negated = pairs.conj(), pairs.conj().imag
    with Courtesy():
        whole[1] = 100
        assert pairs[0] == 100j
    whole[3] = 200
    assert (conjugate[:2].tolist(), negated[:2].tolist()) == ([-100j, 2 - 200j], [-100, -200])


def test_a_storage_that_autograd_holds_is_the_one_that_comes_back():
    weight = nn.Parameter(numbers() / ELEMENTS)
    result = weight.exp()
    address = result.data_ptr()
    with Courtesy():
        assert result.data_ptr() != address
    assert result.data_ptr() == address
    result.sum().backward()
    assert torch.equal(weight.grad, weight.detach().exp())


def test_training_goes_on_bit_for_bit():
    def train(pause):
        weight = nn.Parameter(numbers())
        optimizer = torch.optim.Adam([weight])
        for _ in range(2):
            weight.sin().sum().backward()
            if pause:
                with Courtesy():
                    pass
            optimizer.step()
        return weight

    assert torch.equal(train(pause=True), train(pause=False))


def test_a_restore_that_fails_can_be_tried_again(monkeypatch):
    tensors, courtesy = [numbers(), numbers()], Courtesy()
    courtesy.yield_memory()
    copies = {each.data_ptr() for each in tensors}
    with monkeypatch.context() as patch:
        patch.setattr(_courtesy, "_point", lambda *_: torch.empty(1 << 60))
        with pytest.raises(RuntimeError, match="allocate"):
            courtesy.restore()
    assert copies <= releases(courtesy.restore)
    assert all(torch.equal(each, numbers()) for each in tensors)


def test_ddps_parameters_stay(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(ELEMENTS, 1, dtype=torch.float64))
        loose = numbers()
        addresses = model.module.weight.data_ptr(), loose.data_ptr()
        with Courtesy():
            assert model.module.weight.data_ptr() == addresses[0]
            assert loose.data_ptr() != addresses[1]
    finally:
        torch.distributed.destroy_process_group()
    assert "leaves the parameters and gradients of DistributedDataParallel" in caplog.text


def test_the_search_for_objects_runs_no_metaclass():
    asked = []

    class Asking(type):
        def __subclasscheck__(cls, other):
            asked.append(other)
            return False

    class Base(metaclass=Asking):
        pass

    class Derived(Base):
        pass

    instance = Derived()
    assert (_native.instances_of(Base)[0], asked) == ([instance], [])
