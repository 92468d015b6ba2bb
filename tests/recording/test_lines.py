"""What each line allocated and released."""

import importlib.util
import threading

import planted
import torch
from product import MIB, cli, device, labelled, line_of, merge, row_at, table


def fit(folder, model, **options):
    planted.trainer(folder, **options).fit(model, planted.loader())
    return device(merge(folder))


def flow(row):
    return [row[key] / MIB for key in ("allocated_bytes", "freed_bytes", "net_bytes")]


def grow(depth):
    if depth:
        return grow(depth - 1)  # recurs
    return torch.empty(3 * MIB, dtype=torch.uint8)  # allocates


class Model(planted.Tiny):
    def training_step(self, batch, batch_idx):
        self.kept.append(grow(3))  # calls
        planted.spike(5)
        if batch_idx % 2:
            self.kept.clear()  # releases
        return super().training_step(batch, batch_idx)


def test_the_line_that_allocates_and_the_one_that_releases_are_equal_and_opposite(tmp_path):
    lines = fit(tmp_path, Model())["lines"]
    allocates, spike = row_at(lines, __file__, "allocates"), row_at(lines, planted.__file__, "spike")
    assert flow(allocates) == [12, 0, 12]
    assert flow(row_at(lines, __file__, "releases")) == [0, 12, -12]
    assert flow(spike) == [20, 20, 0]
    assert (allocates["held_peak_bytes"], allocates["peak_bytes"] // MIB) == (6 * MIB, 6)
    assert (spike["held_peak_bytes"], spike["peak_bytes"] // MIB) == (5 * MIB, 11)


def test_a_caller_includes_what_it_calls_and_recursion_counts_once(tmp_path):
    lines = fit(tmp_path, Model())["lines"]
    for mark in ("calls", "recurs"):
        row = row_at(lines, __file__, mark)
        assert (flow(row), flow(row["inclusive"]), row["inclusive"]["peak_bytes"] // MIB) == (
            [0, 0, 0],
            [12, 0, 12],
            6,
        )


def test_lightnings_work_has_labels_and_the_fit_call_has_nothing(tmp_path):
    class Wide(planted.Tiny):
        def __init__(self):
            super().__init__()
            self.wide = torch.nn.Parameter(torch.zeros(MIB))

        def training_step(self, batch, batch_idx):
            return self.wide.sum()

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(optimizer_closure)  # steps

        def configure_optimizers(self):
            return torch.optim.SGD([self.wide], lr=0.1, momentum=0.9)

    cpu = fit(tmp_path, Wide())
    lines = cpu["lines"]
    assert labelled(lines, "backward")["allocated_bytes"] // MIB == 16
    assert flow(labelled(lines, "zero_grad")) == [0, 12, -12]
    assert flow(row_at(lines, __file__, "steps"))[2] == 4
    assert {row["function"] for row in lines if row["file"]} == {"training_step", "optimizer_step"}
    assert sum(row["net_bytes"] for row in lines) == sum(
        phase["net_bytes"] for phase in cpu["phases"].values()
    )


def test_another_threads_line_is_its_own(tmp_path):
    class Threaded(planted.Tiny):
        def on_train_batch_end(self, *args):
            thread = threading.Thread(target=planted.spike, args=(7,))
            thread.start()
            thread.join()

    assert flow(row_at(fit(tmp_path, Threaded())["lines"], planted.__file__, "spike")) == [28, 28, 0]


def test_code_that_is_made_and_discarded_keeps_its_own_name(tmp_path):
    class Generating(planted.Tiny):
        def on_train_start(self):
            for index in range(100, 300):
                exec(compile(f"torch.empty({index}, dtype=torch.uint8)", f"made-{index}.py", "exec"))

    lines = fit(tmp_path, Generating())["lines"]
    made = {row["file"]: row["allocated_bytes"] for row in lines if (row["file"] or "").startswith("made-")}
    assert made == {f"made-{index}.py": index for index in range(100, 300)}


def test_the_command_annotates_the_source(tmp_path):
    fit(tmp_path, Model())
    text = cli("lines", tmp_path).stdout
    rows = [" ".join(row.split()) for row in text.splitlines()]
    assert (
        f"12.0 MiB +12.0 MiB 6.0 MiB 6.0 MiB {line_of(__file__, 'allocates')} return torch.empty(3 * MIB"
        in " ".join(rows)
    )
    assert f"12.0 MiB -12.0 MiB {line_of(__file__, 'releases')} self.kept.clear() # " + "releases" in rows
    caller = next(index for index, row in enumerate(rows) if "grow(3)" in row)
    assert rows[caller + 1] == "12.0 MiB +12.0 MiB 6.0 MiB ^ with calls"
    assert "[backward]" in text
    assert ".fit(" not in text


def test_source_is_in_the_recording_and_stays_text(tmp_path):
    file = tmp_path / "modèle \x1b[31m.py"
    source = (
        "import torch\nSECRET = 'hunter2'\n\n\ndef make():\n    return torch.empty(1 << 20)  # \x1b[2J 日本\n"
    )
    file.write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    spec = importlib.util.spec_from_file_location("odd", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    class Calling(planted.Tiny):
        def on_train_start(self):
            module.make()

    assert fit(tmp_path / "logs", Calling())["peak"]["by_line"][0]["file"] == str(file)
    file.unlink()
    for command in ("lines", "merge"):
        text = cli(command, tmp_path / "logs").stdout
        assert "return torch.empty(1 << 20)  # \\u{1b}[2J 日本" in text
        assert "\x1b" not in text
    assert not any("hunter2" in row["text"] for row in table(tmp_path, "source"))
