"""`chunk` gives the job's own loss and gradients, and any other use of the logits gets the true tensor."""

import copy
import logging
import pickle

import lightning
import pytest
import torch
from product import device as training_device
from torch import nn
from torch.nn import functional as F

import lightning_memprof

WORDS = 50
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hardware])]
)


class Net(nn.Module):
    def __init__(self, words=WORDS):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(words, 8), nn.Linear(8, 8), nn.Linear(8, words)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)).tanh())


def flat(logits, targets, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.reshape(-1), **options)


def weights(like):
    return torch.linspace(0.1, 2, WORDS, device=like.device, dtype=like.dtype)


def with_accuracy(logits, targets):
    with torch.no_grad():
        right = (logits[:, :-1].argmax(-1) == targets[:, 1:]).sum() + logits.detach().argmax(
            dim=2, keepdim=True
        ).sum()
    return flat(logits, targets) + right / 100


IN_PIECES = {
    "plain": flat,
    "ignore_index": lambda x, y: flat(x, y, ignore_index=0),
    "smoothing and weights": lambda x, y: flat(x, y, weight=weights(x), label_smoothing=0.1, ignore_index=0),
    "sum": lambda x, y: flat(x.float(), y, reduction="sum") / 7,
    "masked mean": lambda x, y: (flat(x, y, reduction="none") * (y > 9).flatten()).mean(),
    "soft cap": lambda x, y: flat(torch.tanh(x / 3) * 3, y),
    "scale and bias": lambda x, y: flat(2 * x + weights(x)[None] - torch.tensor(1.0), y),
    "shift": lambda x, y: flat(x[..., :-1, :].contiguous(), y[:, 1:]),
    "last token": lambda x, y: nn.CrossEntropyLoss()(x[:, -1], y[:, -1]),
    "mask": lambda x, y: F.cross_entropy(x[y > 9], y[y > 9]),
    "indices": lambda x, y: F.cross_entropy(x[torch.tensor([0, 0, 2]), torch.tensor([1, 1, 4]), :], y[0, :3]),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "permuted": lambda x, y: F.cross_entropy(input=x.permute(1, 2, 0), target=y.T, reduction="none").std(),
    "nll": lambda x, y: F.nll_loss(F.log_softmax(x, dim=-1).flatten(0, 1), y.flatten()),
    "two losses": lambda x, y: flat(x, y) + flat(x / 2, y.flip(0)),
    "accuracy": with_accuracy,
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def changes_in_place(logits, targets):
    view, scaled = logits.view(-1, WORDS), logits * 2
    logits[..., 0] = -9
    logits /= 2
    return F.cross_entropy(view, targets.flatten()) + flat(scaled, targets)


WHOLE = {
    "z-loss": lambda x, y: flat(x, y) + x.logsumexp(-1).square().mean(),
    "soft targets": lambda x, y: F.cross_entropy(x.flatten(0, 1), F.one_hot(y.flatten(), WORDS).to(x.dtype)),
    "some classes": lambda x, y: flat(x[..., :20].contiguous(), y % 20),
    "rows as classes": lambda x, y: F.cross_entropy(x[0].T, y.flatten()[:1].repeat(WORDS) % 7),
    "a trained scale": lambda x, y: flat(x * x.mean(), y),
    "stacked": lambda x, y: flat(torch.cat([x, x]), torch.cat([y, y])),
    "in place": changes_in_place,
    "custom function": lambda x, y: flat(Reversed.apply(x), y),
    "changed after a custom function": lambda x, y: changes_in_place(Reversed.apply(x), y),
    "hooked": lambda x, y: (x.register_hook(torch.neg), flat(x, y))[1],
    "copied": lambda x, y: (
        flat(x, y) * (copy.deepcopy(x.detach()) + pickle.loads(pickle.dumps(x.detach()))).mean()
    ),
}


def step(loss_of, device, *changes, dtype=torch.float64, autocast=None):
    torch.manual_seed(0)
    model, tokens = Net().to(device, dtype), torch.randint(WORDS, (3, 7), device=device)
    tokens[:, -2:] = 0
    lightning_memprof.apply(model, *changes)
    with torch.autocast(device, autocast, enabled=autocast is not None):
        loss = loss_of(model(tokens), tokens.roll(1, 1))
    loss.backward()
    return loss, [weight.grad for weight in model.parameters()]


@on_each_device
@pytest.mark.parametrize("name", [*IN_PIECES, *WHOLE])
def test_the_loss_and_its_gradients_are_the_jobs_own(name, device, caplog):
    loss_of = (IN_PIECES | WHOLE)[name]
    with caplog.at_level(logging.WARNING):
        got = step(loss_of, device, "chunk=4")
    torch.testing.assert_close(got, step(loss_of, device), rtol=1e-6, atol=1e-7)
    assert ("needs the logits of head whole" in caplog.text) == (name in WHOLE)


@on_each_device
@pytest.mark.parametrize("name", ["plain", "sum", "soft cap", "nll", "z-loss"])
@pytest.mark.parametrize(
    "precision", [{"dtype": torch.bfloat16}, {"dtype": torch.float32, "autocast": torch.bfloat16}]
)
def test_half_precision_keeps_its_dtypes(name, precision, device):
    got, true = (step((IN_PIECES | WHOLE)[name], device, *each, **precision) for each in (["chunk=4"], []))
    assert got[0].dtype == true[0].dtype
    for a, b in zip((got[0], *got[1]), (true[0], *true[1]), strict=True):
        assert (a - b).norm() <= 0.02 * b.norm()


def test_a_batch_with_no_targets_and_more_pieces_than_rows():
    def ignored(logits, targets):
        return flat(logits, targets * 0, ignore_index=0)

    torch.testing.assert_close(step(ignored, "cpu", "chunk=200"), step(ignored, "cpu"), equal_nan=True)


def test_second_derivatives():
    def run(*changes):
        torch.manual_seed(0)
        model, tokens = Net().double(), torch.randint(WORDS, (3, 7))
        lightning_memprof.apply(model, *changes)
        slopes = torch.autograd.grad(flat(model(tokens), tokens), list(model.parameters()), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), list(model.parameters()))

    torch.testing.assert_close(run("chunk=4"), run())


def test_logits_that_are_read_after_the_optimizers_step_are_those_of_before_it():
    model, tokens = Net(), torch.randint(WORDS, (3, 7))
    true = model(tokens).detach()
    lightning_memprof.apply(model, "chunk=4")
    logits, unused = model(tokens), model(tokens).detach()
    flat(logits, tokens).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert torch.equal(logits, true)
    assert unused.tolist() == true.tolist()
    assert not torch.equal(model(tokens), true)


def test_logits_whose_weight_has_changed_are_an_error_and_never_a_wrong_value():
    lightning_memprof.apply(model := Net(), "chunk=4")
    logits = model(torch.ones(2, 3, dtype=torch.long))
    with torch.no_grad():
        model.head.bias += 1
    with pytest.raises(RuntimeError, match=r"head: its input or its weight was changed"):
        logits.sum()


def test_logits_with_no_loss_are_computed_before_a_fused_optimizers_step():
    model, tokens = Net(), torch.randint(WORDS, (3, 7))
    model(tokens).sum().backward()
    true = model(tokens).detach()
    lightning_memprof.apply(model, "chunk=4")
    logits = model(tokens).detach()
    torch.optim.AdamW(model.parameters(), 1.0, fused=True).step()
    assert torch.equal(logits, true)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, _: x.register_hook(torch.neg),
        lambda x, _: x.retain_grad(),
        lambda x, loss: torch.autograd.grad(loss, x),
    ],
)
def test_the_gradient_of_logits_whose_loss_ran_in_pieces_is_an_error(use):
    lightning_memprof.apply(model := Net(), "chunk=4")
    logits = model(tokens := torch.randint(WORDS, (3, 7)))
    loss = flat(logits, tokens)
    with pytest.raises(RuntimeError, match=r"chunk=4 cannot be applied to head: .*only in pieces"):
        use(logits, loss)


def test_fabric_leaves_the_logits_that_a_model_returns_in_pieces(caplog):
    def run(*changes):
        torch.manual_seed(0)
        fabric, tokens = lightning.Fabric(accelerator="cpu"), torch.randint(WORDS, (3, 7))
        lightning_memprof.apply(model := fabric.setup(Net()), *changes)
        fabric.backward(flat(model(tokens), tokens))
        return [each.grad for each in model.parameters()]

    torch.testing.assert_close(run("chunk=4"), run())
    assert "whole" not in caplog.text


def test_evaluation_gets_plain_tensors_and_a_model_without_a_head_is_refused():
    lightning_memprof.apply(model := Net(), "chunk=4")
    with torch.no_grad():
        assert type(model(torch.ones(2, 3, dtype=torch.long))) is torch.Tensor
    with pytest.raises(ValueError, match="has none"):
        lightning_memprof.apply(nn.Conv1d(1, 1, 1), "chunk=4")


def kept(logits, targets):
    kept.logits = logits
    return flat(logits, targets)


def test_a_heads_forward_may_be_wrapped_after_the_change_and_not_before():
    def halve(model):
        forward = model.head.forward
        model.head.forward = lambda hidden: forward(hidden) / 2
        return model

    plain, tokens = Net(), torch.randint(WORDS, (4, 6))
    lightning_memprof.apply(chunked := copy.deepcopy(plain), "chunk=3")
    for model in (plain, chunked):
        flat(halve(model)(tokens), tokens).backward()
    torch.testing.assert_close(chunked.mix.weight.grad, plain.mix.weight.grad)
    # Another change of ours must not hide the wrapper.
    lightning_memprof.apply(plain, "checkpoint=head")
    with pytest.raises(ValueError, match="something else has replaced its forward"):
        lightning_memprof.apply(plain, "chunk=3")


def with_probabilities(logits, targets):
    return flat(logits, targets) + logits.detach().softmax(-1).max()


@pytest.mark.parametrize(
    "name", ["plain", "shift", "transposed", "nll", "accuracy", "smoothing", "kept", "z-loss", "read"]
)
def test_the_plan_promises_only_what_the_pieces_give(tmp_path, name, no_other_models):
    losses = IN_PIECES | WHOLE | {"kept": kept, "read": with_probabilities}
    loss_of = (losses | {"smoothing": lambda x, y: flat(x, y, label_smoothing=0.1)})[name]

    def train(folder, *changes):
        model = Net(2000)
        lightning_memprof.apply(model, *changes)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with lightning_memprof.record(folder):
            for tokens in torch.utils.data.DataLoader(torch.randint(2000, (24, 64)), 8):
                loss_of(model(tokens), tokens).backward()
                optimizer.step()
                optimizer.zero_grad()
                kept.logits = None
        return lightning_memprof.load(folder)

    before = train(tmp_path / "before")
    if name in ("z-loss", "read"):
        with pytest.raises(ValueError, match="needs the logits whole"):
            before.plan("chunk=8")
        return
    (option,) = before.plan("chunk=8").options
    truth = training_device(train(tmp_path / "after", "chunk=8").to_dict())["peak"]["bytes"]
    assert truth < before.plan().recorded.peak_bytes / 2
    assert option.peak_bytes == pytest.approx(truth, rel=0.05)
