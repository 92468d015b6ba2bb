"""`shared-memory` and `worker-growth`, with real DataLoader workers."""

import time

import numpy as np
import planted
import torch
from product import MIB, merge
from torch.utils.data import DataLoader, Dataset, TensorDataset
from verdicts import assert_healthy, only_warning


def fit(folder, model, loader):
    planted.trainer(folder).fit(model, loader)
    return merge(folder)


class Labelling(planted.Tiny):
    def __init__(self, keep):
        super().__init__()
        self.keep = keep

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        self.kept.append(self.keep(labels))
        return super().training_step(inputs, batch_idx)


def labelled(**options):
    return DataLoader(TensorDataset(torch.ones(600, 8), torch.arange(600)), 2, num_workers=1, **options)


def test_labels_from_a_worker_kept_in_a_list(tmp_path):
    shared = only_warning(fit(tmp_path, Labelling(lambda labels: labels), labelled()), "shared-memory")
    assert (shared["holder"], shared["figures"]["tensors"], shared["bytes"]) == ("model.kept[*]", 300, 4800)
    assert "open descriptors" in shared["message"]


def test_prefetching_that_fills_and_labels_that_are_copied(tmp_path):
    report = fit(tmp_path, Labelling(lambda labels: labels.tolist()), labelled(prefetch_factor=40))
    assert_healthy(report, "shared-memory")


class Names(Dataset):
    """Each item reads a fortieth of two million names."""

    def __init__(self, store):
        self.names = store([f"images/{number:032}.jpg" for number in range(2_000_000)])

    def __len__(self):
        return 40

    def __getitem__(self, index):
        for name in self.names[index * 50_000 : (index + 1) * 50_000 : 10]:
            len(name)
        return torch.ones(8)


class Unhurried(planted.Tiny):
    def training_step(self, batch, batch_idx):
        time.sleep(0.05)
        return super().training_step(batch, batch_idx)


def test_a_dataset_that_is_a_list_of_millions_of_strings(tmp_path):
    growth = only_warning(fit(tmp_path, Unhurried(), DataLoader(Names(list), num_workers=2)), "worker-growth")
    assert growth["holder"] == "trainer.train_dataloader.dataset.names"
    assert "2,000,000 Python objects" in growth["message"]
    # The strings take 96 bytes each, 183 MiB, and the first few batches are made before it is watched.
    assert 100 * MIB < growth["bytes"] < 200 * MIB


def test_the_same_names_in_an_array(tmp_path):
    loader = DataLoader(Names(lambda names: np.array(names, dtype="S")), num_workers=2)
    assert_healthy(fit(tmp_path, Unhurried(), loader), "worker-growth")
