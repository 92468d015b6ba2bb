"""Host memory of the rank and of its loader's workers, against planted sizes."""

import mmap
import multiprocessing
import os
import resource
import shutil
import time

import planted
import torch
from product import MIB, cli, merge, table


class Hoarding(torch.utils.data.Dataset):
    """Worker n holds (n + 1) * 100 MiB of its own."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if not hasattr(self, "hoard"):
            self.hoard = b"x" * ((torch.utils.data.get_worker_info().id + 1) * 100 * MIB)
        return torch.ones(8), os.getpid()


def test_each_worker_is_measured_and_other_children_are_not(tmp_path):
    class Model(planted.Tiny):
        def training_step(self, batch, batch_idx):
            self.kept.append(int(batch[1]))
            time.sleep(0.5)
            return super().training_step(batch[0], batch_idx)

    bystander = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
    bystander.start()
    model = Model()
    loader = torch.utils.data.DataLoader(Hoarding(), num_workers=2, multiprocessing_context="fork")
    planted.trainer(tmp_path).fit(model, loader)
    bystander.kill()
    workers = {worker["pid"]: worker for worker in merge(tmp_path)["ranks"][0]["host_memory"]["workers"]}
    assert workers.keys() == set(model.kept)
    for pid, hoard in zip(model.kept, (100, 200), strict=False):
        worker = workers[pid]
        assert hoard <= worker["private_bytes"] / MIB < hoard + 60
        assert worker["private_bytes"] < worker["pss_bytes"] < worker["rss_bytes"]
        assert f"worker {pid}" in cli("merge", tmp_path, "--rank", 0).stdout


def test_the_rank_shows_planted_private_and_shared_memory_and_descriptors(tmp_path):
    class Model(planted.Tiny):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                time.sleep(0.3)
                shared = mmap.mmap(-1, 40 * MIB)
                for _ in range(40):
                    shared.write(b"x" * MIB)
                self.kept = [
                    b"x" * (300 * MIB),
                    shared,
                    *(os.open(os.devnull, os.O_RDONLY) for _ in range(50)),
                ]

    model = Model()
    planted.trainer(tmp_path).fit(model, planted.loader())
    for descriptor in model.kept[2:]:
        os.close(descriptor)
    host, first = merge(tmp_path)["ranks"][0]["host_memory"], table(tmp_path, "host_samples")[0]["process"]
    assert host["pid"] == os.getpid()
    for figure in ("rss_bytes", "pss_bytes", "private_bytes"):
        assert 320 <= (host[figure] - first[figure]) / MIB < 380
    assert host["shared_bytes"] - first["shared_bytes"] == 40 * MIB
    assert abs(host["open_descriptors"] - first["open_descriptors"] - 50) <= 3
    assert host["descriptor_limit"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert host["shm_limit_bytes"] == shutil.disk_usage("/dev/shm").total
