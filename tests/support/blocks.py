"""A small model of three like blocks, for the tests of the changes that we make."""

from torch import nn

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.set_up()

    def set_up(self):
        pass

    def forward(self, x):
        return self.layer(x).tanh()


class Net(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.first, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x=x)
        return x.square().mean()


class Normalized(Block):
    def set_up(self):
        self.layer = nn.Sequential(self.layer, nn.BatchNorm1d(WIDTH, momentum=None), nn.Dropout(0.3))


class Spectral(Block):
    def set_up(self):
        old, new = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
        self.layer = nn.Sequential(old(self.layer), new(nn.Linear(WIDTH, WIDTH)))
