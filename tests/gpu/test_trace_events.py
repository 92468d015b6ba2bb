"""A trace's events and segments, against torch's own history of its CUDA allocator."""

import pytest
import torch
import traces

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
