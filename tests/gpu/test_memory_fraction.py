"""`per_process_memory_fraction` among the allocator's settings caps a plan as it caps the job."""

import pytest
import torch
from product import MIB, merge, run
from verdicts import found

import lightning_memprof

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.__version__ < "2.10", reason="torch has no such setting"),
]
CAP = 1024 * MIB


def setting(cap):
    return f"per_process_memory_fraction:{cap / torch.cuda.mem_get_info()[1]}"


def test_a_plan_stays_under_the_cap_that_the_variable_sets(tmp_path):
    env = {"PYTORCH_CUDA_ALLOC_CONF": setting(CAP)}
    assert run("capped_by_variable.py", tmp_path, env=env).stdout == "True False\n"
    headroom = found(merge(tmp_path), "headroom")["figures"]
    assert headroom["limit_bytes"] == pytest.approx(CAP, abs=2)

    report = lightning_memprof.load(tmp_path)
    plan = report.plan(fit=8 * CAP)
    assert plan.largest_batch == headroom["largest_batch"]
    assert any("per_process_memory_fraction" in note for note in plan.notes)

    assert report.plan(f"allocator={setting(2 * CAP)}", fit=8 * CAP).largest_batch > 2 * plan.largest_batch
    with pytest.raises(ValueError, match="would run out of memory under that cap"):
        report.plan(f"allocator={setting(CAP / 32)}")
