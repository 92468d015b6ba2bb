//! The shell of a page, and the two ways in which users' text gets into one.

use memprof_report::words;
use serde_json::Value;

const STYLE: &str = include_str!("assets/page.css");
/// In columns. Generated code can have a tensor's values on one line.
const MAX_TEXT: usize = 2000;

/// `policy` is the page's content security policy. Only `title` is escaped here.
pub fn document(title: &str, policy: &str, body: &str) -> String {
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{}</title>
<link rel="icon" href="data:,">
<style>{STYLE}</style>
<body>
{body}
</html>
"#,
        escape(&words::clean(title))
    )
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

/// JSON that cannot end its `<script>` element, with its text cleaned as for a terminal.
pub fn encode(mut value: Value) -> String {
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
