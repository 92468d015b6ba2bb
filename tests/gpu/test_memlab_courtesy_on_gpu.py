"""Courtesy between a GPU and the CPU. Values are compared on the CPU, so most of it needs no kernel."""

import gc

import pytest
import torch
from product import MIB
from torch import nn

from lightning_memprof.memlab import Courtesy

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("empty_gpu")]
GPU = torch.device("cuda:0")


def test_the_memory_is_handed_back_and_the_values_return():
    values = torch.arange(16 * MIB, dtype=torch.int32)
    # A new stream has segments of its own, which nothing else keeps reserved.
    with torch.cuda.stream(torch.cuda.Stream()):
        whole = values.cuda()
    tail, no_gradient = whole[-3:], nn.Parameter(torch.ones(4).cuda())
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    with Courtesy():
        assert all(each.is_cpu for each in (whole, tail, no_gradient))
        assert allocated - torch.cuda.memory_allocated() >= 64 * MIB + 512
        assert reserved - torch.cuda.memory_reserved() >= 64 * MIB
        tail[2] = values[-1] = -1
    assert {each.device for each in (whole, tail, no_gradient)} == {GPU}
    assert torch.equal(whole.cpu(), values)
    assert tail.data_ptr() == whole[-3:].data_ptr()


def test_a_sparse_tensor_goes_and_returns():
    sparse = torch.eye(3).to_sparse().cuda()
    with Courtesy():
        assert sparse.is_cpu
    assert (sparse.device, sparse.cpu().to_dense().tolist()) == (GPU, torch.eye(3).tolist())


def test_a_gradient_made_in_the_meantime_goes_along():
    linear = nn.Linear(8, 8).cuda()
    with Courtesy():
        linear(torch.ones(8)).sum().backward()
    assert (linear.bias.grad.device, linear.bias.grad.tolist()) == (GPU, [1] * 8)


def test_backward_can_follow_a_pause():
    weight = nn.Parameter(torch.zeros(MIB).cuda())
    result = weight.sin().exp()
    address, loss = result.data_ptr(), result.sum()
    with Courtesy():
        assert loss.is_cpu
    loss.backward()
    assert (result.data_ptr(), weight.grad.device, weight.grad.shape) == (address, GPU, weight.shape)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_tensor_returns_to_its_own_gpu():
    tensors = [torch.tensor([index]).cuda(index) for index in range(2)]
    with Courtesy():
        assert all(each.is_cpu for each in tensors)
    assert [(each.device.index, each.tolist()) for each in tensors] == [(0, [0]), (1, [1])]


def test_it_refuses_to_move_what_a_cuda_graph_may_read():
    tensor, graph = torch.ones(1).cuda(), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="while a CUDA graph exists"):
        Courtesy().yield_memory()
    assert tensor.is_cuda
    del graph
    gc.collect()
    with Courtesy():
        assert tensor.is_cpu


@pytest.mark.hardware
def test_training_goes_on_bit_for_bit():
    def train(pause):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(torch.ones(8, 64, device=GPU)).square().mean()
            for action in (loss.backward, optimizer.step):
                if pause:
                    with Courtesy():
                        assert model[0].weight.is_cpu
                action()
        return [each.detach().cpu() for each in model.parameters()]

    assert all(map(torch.equal, train(pause=True), train(pause=False)))


@pytest.mark.hardware
def test_cudnns_flat_weights_stay_flat():
    lstm = nn.LSTM(8, 8).cuda()
    with Courtesy():
        assert lstm.weight_hh_l0.is_cpu
    assert len({each.untyped_storage().data_ptr() for each in lstm.parameters()}) == 1
