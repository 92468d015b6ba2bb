"""A trace's events and segments, against torch's own history of its CUDA allocator."""

import planted
import pytest
import torch
import traces
from product import MIB

pytestmark = pytest.mark.gpu


def test_addresses_sizes_streams_and_segments_are_torchs(tmp_path):
    side = torch.cuda.Stream()

    class TwoStreams(traces.Layered):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                torch.cuda.empty_cache()
            with torch.cuda.stream(side):
                for size in (100, 1000, 3_000_001):
                    torch.empty(size, dtype=torch.uint8, device=self.device)
            return super().training_step(batch, batch_idx)

    with traces.TorchHistory() as history:
        traces.fit(tmp_path, TwoStreams(), accelerator="cuda", callbacks=[history])
    kept = traces.by_role(tmp_path, "cuda:0")
    for role in ("first", "steady", "worst"):
        assert history.assert_equals(kept[role]) > 50
        assert kept[role]["segments"] is not None
    on_side = [event for event in kept["steady"]["events"] if event["stream"] == side.cuda_stream]
    assert [event["requested_bytes"] for event in on_side] == [None, 1000, 3_000_001]
    assert {segment["stream"] for segment in kept["steady"]["segments"]} == {0, side.cuda_stream}


@pytest.fixture
def expandable_segments():
    torch.cuda.init()
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    yield
    torch.cuda.memory._set_allocator_settings("expandable_segments:False")
    planted.empty_gpu()


@pytest.mark.filterwarnings("ignore:.*_set_allocator_settings:FutureWarning")
def test_under_expandable_segments_a_trace_is_torchs_and_can_be_replayed(tmp_path, expandable_segments):
    class Gapped(traces.Layered):
        def on_train_start(self):
            self.kept = [torch.empty(60 * MIB, dtype=torch.uint8, device=self.device) for _ in range(4)]
            del self.kept[1]
            torch.cuda.empty_cache()
            del self.kept[-1]

        def training_step(self, batch, batch_idx):
            if batch_idx == traces.WORST_STEP:
                torch.empty(100 * MIB, dtype=torch.uint8, device=self.device)
            return super().training_step(batch, batch_idx)

    with traces.TorchHistory() as history:
        traces.fit(tmp_path, Gapped(), accelerator="cuda", callbacks=[history])
    kept = traces.by_role(tmp_path, "cuda:0")
    for role in ("first", "steady", "worst"):
        assert history.assert_equals(kept[role]) > 50
        traces.assert_has_the_recorded_peak(tmp_path, kept[role])
        traces.assert_the_model_replays(kept[role], "expandable_segments:True")
    worst = kept["worst"]
    assert sum(segment["expandable"] and not segment["small"] for segment in worst["segments"]) == 2
    assert worst["events"][-1]["reserved_bytes"] > sum(segment["bytes"] for segment in worst["segments"])
