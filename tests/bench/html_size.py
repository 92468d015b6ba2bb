"""Checks that the HTML report stays small and quick at 1,024 ranks and at a million steps.

PYTHONPATH=tests/support python tests/bench/html_size.py
"""

import tempfile
import time
from pathlib import Path

import browser as browsing
import made_up
from product import cli

CHOOSE = """async rank => {
    const [select, start] = [document.getElementById("rank"), performance.now()];
    select.value = rank;
    select.dispatchEvent(new Event("change"));
    while (document.body.ariaBusy === "true") await new Promise(later => setTimeout(later));
    await new Promise(painted => requestAnimationFrame(() => setTimeout(painted)));
    return (performance.now() - start) / 1000;
}"""


def measure(browser, folder, ranks, steps):
    file = folder / "report.html"
    cli("merge", made_up.job(folder, ranks, steps, traces=True), "--output", file)
    with browsing.visit(browser, file) as page:
        started = time.monotonic()
        page.reload()
        browsing.settle(page)
        opening = time.monotonic() - started
        choosing = max(page.evaluate(CHOOSE, rank) for rank in (0, ranks // 3, ranks - 1))
        whole = page.evaluate("job.ranks.filter(rank => !slots(rank).includes(OMITTED)).length")
        assert "peak: 10.74 GiB" in page.inner_text("#timeline")
    size = file.stat().st_size / 1e6
    print(f"{ranks:,} x {steps:,} steps: {size:.2f} MB, opens in {opening:.2f} s, a rank in {choosing:.2f} s")
    print(f"  {whole:,} of its ranks have all their detail")
    assert size < 10
    assert opening < 5
    assert choosing < 1


if __name__ == "__main__":
    with browsing.chromium() as browser:
        for ranks, steps in [(1024, 1000), (1, 1_000_000)]:
            with tempfile.TemporaryDirectory() as folder:
                measure(browser, Path(folder), ranks, steps)
