"""A Trainer that runs inside another's stage."""

import planted
from product import merge


def test_a_probe_that_is_fitted_inside_a_run_does_not_hide_it(tmp_path):
    class Probing(planted.Tiny):
        def on_train_epoch_end(self):
            planted.trainer(tmp_path).fit(planted.Tiny(), planted.loader(2))

    planted.trainer(tmp_path, max_epochs=2).fit(Probing(), planted.loader(5))
    report = merge(tmp_path)
    assert (report["ranks"][0]["steps"], len(report["run"]["other_runs"])) == (10, 2)
