"""ResNet-50 and GPT-2 on a real GPU, against torch's own counters and nvidia-smi."""

import functools
import json
import subprocess
import sys

import planted
import pytest
import torch
from product import MIB, ROOT, assert_peak_adds_up, cli, device, merge, run, table

pytestmark = [pytest.mark.gpu, pytest.mark.hardware, pytest.mark.alone]

MIXED = ["resnet50:bf16-mixed", "gpt2:bf16-mixed"]
CASES = {
    "default": ["resnet50:32-true", "gpt2:32-true", *MIXED],
    "expandable_segments:True": MIXED,
    "neighbour": MIXED,
}
ALL = [(setting, case) for setting, cases in CASES.items() for case in cases]
NEIGHBOUR = "import torch; held = torch.ones(1 << 30, device='cuda'); print(flush=True); input()"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train_all(setting):
        folder = tmp_path_factory.mktemp("gpu")
        if torch.cuda.is_initialized():
            planted.empty_gpu()
        train = functools.partial(run, "real_models_on_gpu.py", folder, *CASES[setting])
        if setting == "neighbour":
            with subprocess.Popen(
                [sys.executable, "-c", NEIGHBOUR], stdin=-1, stdout=-1, stderr=-3
            ) as neighbour:
                neighbour.stdout.readline()
                done = train()
        else:
            done = train(env={} if setting == "default" else {"PYTORCH_CUDA_ALLOC_CONF": setting})
        return folder, json.loads(done.stdout.splitlines()[-1])

    def one(setting, case):
        folder, truths = train_all(setting)
        return folder / case, merge(folder / case), truths[case]

    return one


@pytest.mark.parametrize(("setting", "case"), ALL)
def test_the_peak_is_torchs_to_the_byte(trained, setting, case):
    folder, report, truth = trained(setting, case)
    gpu = device(report)
    print(setting, case, "peak", gpu["peak"]["bytes"], "torch", truth["peak"])
    assert (gpu["device"], gpu["source"]) == ("cuda:0", "tap")
    assert gpu["peak"]["bytes"] == truth["peak"]
    assert gpu["allocator"]["peak_reserved_bytes"] == truth["peak_reserved"]
    assert {row["step"] for row in table(folder, "allocator")} == set(range(6))
    assert_peak_adds_up(gpu["peak"])


@pytest.mark.parametrize(("setting", "case"), ALL)
def test_nvml_and_the_ledger_agree_with_nvidia_smi(trained, setting, case):
    _, report, truth = trained(setting, case)
    ledger = device(report)["ledger"]
    (gpu,) = [gpu for gpu in report["gpus"] if f"GPU-{gpu['uuid']}" == truth["uuid"]]
    print(setting, case, "nvidia-smi", truth["used"], ledger)
    # nvidia-smi rounds to whole MiB.
    assert gpu["used_bytes"] == pytest.approx(truth["used"], abs=MIB)
    assert gpu["driver_reserved_bytes"] == pytest.approx(truth["driver_reserved"], abs=MIB)
    assert {str(row["pid"]): row["used_bytes"] for row in gpu["processes"]} == truth["processes"]
    assert gpu["ranks"] == [0]
    assert ledger["device_used"] == pytest.approx(truth["used"], abs=MIB)
    assert ledger["allocated"] + ledger["cached_free"] + ledger["fragmented"] == truth["reserved"]
    assert ledger["process"] + ledger["other_processes"] == sum(truth["processes"].values())
    assert abs(ledger["unexplained"]) < truth["used"] / 100
    assert 200 * MIB < ledger["context_and_libraries"] < 2000 * MIB
    assert (ledger["other_processes"] > 4096 * MIB) == (setting == "neighbour")


@pytest.mark.parametrize(("setting", "case"), ALL)
def test_every_byte_of_the_peak_is_attributed(trained, setting, case):
    folder, report, truth = trained(setting, case)
    peak = device(report)["peak"]
    vague = ("unexplained", "no Python line", "before recording")
    nameless = sum(row["bytes"] for row in peak["by_line"] if row["label"] in vague)
    print(setting, case, f"attributed {1 - nameless / peak['bytes']:.4%}")
    assert nameless <= peak["bytes"] / 100
    assert "unexplained" not in peak["by_category"]
    assert peak["step"] > 0
    for category in ("parameters", "buffers", "optimizer_state"):
        assert peak["by_category"].get(category, 0) == truth[category]
    assert ("torchvision" if "resnet" in case else "transformers") in peak["by_line"][0]["file"] or peak[
        "by_line"
    ][0]["label"] == "backward"
    if (setting, case) == ("default", "gpt2:bf16-mixed"):
        print(cli("merge", folder).stdout, cli("merge", folder, "--rank", 0).stdout)


def test_cuda_malloc_async_falls_back_to_counters(tmp_path):
    case = "resnet50:bf16-mixed"
    done = run(
        "real_models_on_gpu.py", tmp_path, case, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    )
    gpu = device(merge(tmp_path))
    assert gpu["source"] == "counters"
    assert gpu["peak"]["bytes"] == json.loads(done.stdout.splitlines()[-1])[case]["peak"]
    assert gpu["peak"]["by_line"] is None
    assert "cudaMallocAsync" in cli("merge", tmp_path).stdout


def test_two_ranks_on_one_gpu_merge_into_one_report(tmp_path):
    example = ROOT / "examples" / "imbalance.py"
    # After a test that used CUDA in this process, that has a context on the card too.
    query = ["nvidia-smi", "--id=0", "--query-compute-apps=used_memory", "--format=csv,noheader,nounits"]
    earlier = [int(size) * MIB for size in subprocess.check_output(query, text=True).split()]
    run(example, tmp_path, env={"CUDA_VISIBLE_DEVICES": "0"})
    report = merge(tmp_path)
    print(cli("merge", tmp_path).stdout)
    gap = report["imbalance"]
    assert (gap["max_rank"], gap["since_step"]) == (0, 4)
    assert "self.previews.append" in example.read_text().splitlines()[gap["by_line"][0]["line"] - 1]
    (gpu,) = [gpu for gpu in report["gpus"] if gpu["ranks"]]
    assert len(gpu["processes"]) == 2 + len(earlier)
    assert (
        gpu["ranks"] == sorted(row["rank"] for row in gpu["processes"] if row["rank"] is not None) == [0, 1]
    )
    ledger = device(report)["ledger"]
    assert ledger["other_ranks"] > 200 * MIB
    assert ledger["other_processes"] == sum(earlier)
