"""The examples run, and show what their first lines say."""

from product import ROOT, cli, device, merge, run

EXAMPLES = ROOT / "examples"


def source(row, example):
    return (EXAMPLES / example).read_text().splitlines()[row["line"] - 1]


def test_imbalance(tmp_path):
    run(EXAMPLES / "imbalance.py", tmp_path)
    gap = merge(tmp_path)["imbalance"]
    assert (gap["max_rank"], gap["since_step"]) == (0, 4)
    assert "self.previews.append" in source(gap["by_line"][0], "imbalance.py")


def test_nvidia_smi(tmp_path):
    run(EXAMPLES / "nvidia_smi.py", tmp_path)
    assert device(merge(tmp_path))["peak"]["by_category"]["activations"] > 0
    assert "The peak by category" in cli("merge", tmp_path, "--rank", 0).stdout


def test_traffic(tmp_path):
    run(EXAMPLES / "traffic.py", tmp_path)
    assert "torch.tanh" in source(device(merge(tmp_path))["traffic"][0], "traffic.py")
