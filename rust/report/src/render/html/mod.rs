//! The report as one web page that needs nothing else.
//!
//! The page is a fixed shell, a script, and the report as JSON. Users' text is only ever in the JSON,
//! and the script only ever makes text nodes of it. The page's policy forbids every request, and
//! every way of turning a string into markup.

mod detail;
pub mod diff;
mod icicle;
mod parts;
mod ranks;
mod series;
mod summary;
mod timeline;
mod trace;

use memprof_format::Rank;
use serde_json::{Value, json};

use crate::merge::{MergedRun, Progress};
use crate::read::{ReportError, in_own_pool};
use crate::words;

const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; \
                      base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'";
const STYLE: &str = include_str!("assets/page.css");
/// They share one scope. Only the last does anything when it loads.
const SCRIPTS: [&str; 13] = [
    include_str!("assets/dom.js"),
    include_str!("assets/chart.js"),
    include_str!("assets/summary.js"),
    include_str!("assets/plan.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/heat.js"),
    include_str!("assets/peak.js"),
    include_str!("assets/lives.js"),
    include_str!("assets/step.js"),
    include_str!("assets/source.js"),
    include_str!("assets/machine.js"),
    include_str!("assets/address.js"),
    include_str!("assets/page.js"),
];
/// In columns. Generated code can have a tensor's values on one line.
const MAX_TEXT: usize = 2000;

pub struct Html {
    pub page: String,
    /// Files that could not be read, beyond those of which the report warns.
    pub warnings: Vec<String>,
}

/// The page opens on rank `first`, or on one that ran out of memory, or on the heaviest.
pub fn html(recording: &MergedRun, first: Option<Rank>, progress: &Progress) -> Result<Html, ReportError> {
    let report = &recording.report;
    let read = in_own_pool(|| ranks::read(recording, first, progress))?;
    let summary = encode(summary::summary(recording, &read.warnings));
    let ranks = encode(json!({"first": read.first, "ranks": read.ranks, "heat": read.heat}));
    let parts = read.parts.finish();
    let source = encode(detail::source(report, read.first));
    let (title, text) = (escape(&words::clean(&report.run.id)), escape(&super::overview(report)));
    let script = SCRIPTS.concat();
    let page = format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Memory of run {title}</title>
<link rel="icon" href="data:,">
<style>{STYLE}</style>
<body>
<noscript><p>The charts need JavaScript. This is the report as text.</p><pre>{text}</pre></noscript>
<script type="application/json" id="data">{{"summary":{summary},"job":{ranks},"parts":{parts},"source":{source}}}</script>
<script>"use strict";
{script}</script>
</html>
"#
    );
    Ok(Html { page, warnings: read.warnings })
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

/// JSON that cannot end its `<script>` element, with its text cleaned as for a terminal.
fn encode(mut value: Value) -> String {
    clean(&mut value);
    value.to_string().replace('<', "\\u003c")
}

/// Keys are our own words or numbers, never users' text.
fn clean(value: &mut Value) {
    match value {
        Value::String(text) => *text = words::shorten(&words::clean(text), MAX_TEXT),
        Value::Array(items) => items.iter_mut().for_each(clean),
        Value::Object(fields) => fields.values_mut().for_each(clean),
        _ => {}
    }
}
