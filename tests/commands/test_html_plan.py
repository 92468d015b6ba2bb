"""The page's table of changes."""

import browser as browsing
import changed
from changed import Job

import lightning_memprof


def test_each_option_has_its_saving_and_opens_on_its_code(tmp_path):
    changed.train(tmp_path, Job("gpt2", 8, small=True, device="cpu"))
    report = lightning_memprof.load(tmp_path)
    (file := tmp_path / "report.html").write_text(report.to_html())
    options = report.plan().options
    with browsing.chromium() as browser, browsing.visit(browser, file) as page:
        rows = page.locator("#plan tbody tr")
        assert rows.count() == len(options) > 1
        for row, option in zip(rows.all(), options, strict=True):
            assert f"{option.saves_bytes / 2**20:.1f} MiB" in row.inner_text()
            row.locator("summary").click()
            assert row.locator("pre").inner_text() == option.code
