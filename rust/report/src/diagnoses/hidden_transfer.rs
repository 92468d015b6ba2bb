//! A line copies between host and GPU, or waits for the GPU, in every step.

use std::collections::BTreeMap;

use memprof_format::{Bytes, Direction, Phase};

use crate::advice::WARNS_FROM;
use crate::model::{
    DeviceReport, Finding, FindingCode, Label, Place, Ratio, Report, Severity, Transfer, rounded,
    rounded_bytes,
};
use crate::words;

/// A smaller copy is a few random numbers or an index, and costs its latency rather than its bytes.
const LARGE_COPY: Bytes = Bytes(1 << 20);
/// With fewer steps, what is done once cannot be told from what is done in each.
const MIN_STEPS: i64 = 3;
/// A line does it "in every step" from this many calls a step, which allows for steps that skip the line.
const EVERY_STEP: Ratio = Ratio::new(3, 4);

pub fn check_run(report: &Report) -> Vec<Finding> {
    let mut findings = Vec::new();
    for rank in &report.ranks {
        for device in &rank.devices {
            let rows = device.movement.transfers.iter().chain(&device.movement.waits).flatten();
            let mut lines = BTreeMap::<_, Vec<&Transfer>>::new();
            for row in rows.filter(|row| is_hidden(row)) {
                // Logging is one cause, wherever its waits are booked.
                lines.entry((!is_logging(row)).then_some(&row.place)).or_default().push(row);
            }
            let found = lines.into_iter().map(|(place, rows)| finding(device, place, &rows));
            findings.extend(found.map(|finding| Finding { ranks: vec![rank.rank], ..finding }));
        }
    }
    findings
}

fn is_logging(row: &Transfer) -> bool {
    row.place.is_work_of(row.via.as_deref(), &[Label::Logging, Label::ProgressBar])
}

fn is_hidden(row: &Transfer) -> bool {
    let in_every_step = row.steps >= MIN_STEPS && row.count >= EVERY_STEP.of(row.steps);
    let crosses = row.direction != Some(Direction::DeviceToDevice) && !row.batch_upload;
    let in_a_step = !matches!(row.phase, Phase::Setup | Phase::Checkpoint);
    in_every_step && crosses && in_a_step && (row.place.file.is_some() || is_logging(row))
}

/// `place` is `None` for logging.
fn finding(device: &DeviceReport, place: Option<&Place>, rows: &[&Transfer]) -> Finding {
    // A line that runs in validation too is described by its training steps.
    let trains = rows.iter().any(|row| row.phase < Phase::Validation || row.phase == Phase::Between);
    let rows: Vec<_> = rows
        .iter()
        .filter(|row| !trains || !(Phase::Validation..=Phase::Predict).contains(&row.phase))
        .collect();
    let per_step = |direction, figure: fn(&Transfer) -> f64| -> f64 {
        rows.iter().filter(|row| row.direction == direction).map(|row| figure(row) / row.steps as f64).sum()
    };
    let copied = |direction| rounded_bytes(per_step(Some(direction), |row| row.bytes.0 as f64));
    let (up, down) = (copied(Direction::HostToDevice), copied(Direction::DeviceToHost));
    let waits = rounded(per_step(None, |row| row.count as f64));
    let blocked: f64 = rows.iter().map(|row| row.blocked_seconds / row.steps as f64).sum();
    let deeds = [
        (up > Bytes::ZERO).then(|| format!("copies {up} to the GPU")),
        (down > Bytes::ZERO).then(|| format!("copies {down} to the host")),
        (waits > 0).then(|| {
            format!(
                "waits for the GPU {}",
                if waits == 1 { "once".to_owned() } else { words::count(waits, "time") }
            )
        }),
    ];
    let deeds = deeds.into_iter().flatten().collect::<Vec<_>>().join(" and ");
    let (warns, fix) = match place {
        None => (
            false,
            "Showing a value in the progress bar reads it from the GPU. Leave out prog_bar=True, or refresh the bar less often.",
        ),
        Some(place) if place.is_in_a_library() => (
            up + down >= WARNS_FROM,
            "It is in a library. Look for an option that avoids it, such as validate_args=False in torchmetrics.",
        ),
        Some(_) if down >= LARGE_COPY => (trains, "Do the work on the GPU, or copy once at the epoch's end."),
        Some(_) if up >= LARGE_COPY => (
            trains,
            "If it is the same in every step, make it a buffer with register_buffer, so that it moves with the model.",
        ),
        Some(_) if up > Bytes::ZERO && down == Bytes::ZERO => {
            (false, "Make it on the GPU, with device=self.device, or once as a buffer.")
        }
        Some(_) => (
            trains,
            "Leave the value a tensor: item(), cpu(), nonzero(), a boolean mask and `if tensor` all wait. self.log takes tensors.",
        ),
    };
    let shown = place.or_else(|| rows.iter().map(|row| &row.place).find(|place| place.file.is_some()));
    Finding {
        severity: if warns { Severity::Warning } else { Severity::Info },
        device: Some(device.device),
        bytes: Some(up + down),
        message: format!(
            "In every step, {} {deeds}. That blocks Python for {:.2} ms a step.",
            place.map_or("logging".to_owned(), words::place),
            blocked * 1e3,
        ),
        fix: fix.to_owned(),
        stack: shown.map(|place| device.stack_of(place)).unwrap_or_default(),
        figures: [("to_device_bytes", up.0), ("to_host_bytes", down.0), ("waits", waits)].into(),
        subject: format!("{place:?}"),
        ..Finding::new(FindingCode::HiddenTransfer)
    }
}
