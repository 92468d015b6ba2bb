//! `diff` as a page. It has no script.

use std::fmt::Write;

use memprof_format::Bytes;
use memprof_report::diff::{Diff, Side, SizeChange};
use memprof_report::words;

use super::markup::{document, escape};
use crate::diff::{caveats, conclusion, describe, phases, remarks, settings, tables};

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'";
const MAX_ROWS: usize = 40;

fn text(text: &str) -> String {
    escape(&words::clean(text))
}

fn cell(class: &str, content: &str) -> String {
    format!(r#"<td class="{class}">{}</td>"#, text(content))
}

fn table(header: &[&str], rows: impl IntoIterator<Item = String>) -> String {
    let class = |name: &str| if ["change", "A", "B"].contains(&name) { "figure" } else { "word" };
    let head: Vec<_> =
        header.iter().map(|name| format!(r#"<th class="{}">{name}</th>"#, class(name))).collect();
    let body: Vec<_> = rows.into_iter().map(|row| format!("<tr>{row}</tr>")).collect();
    format!(
        r#"<div class="scroll"><table><thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>"#,
        head.concat(),
        body.concat()
    )
}

/// The first row is the header. A column that the rows lack is empty.
fn plain(rows: &[Vec<String>], classes: [&str; 4]) -> String {
    let padded =
        |row: &Vec<String>| std::array::from_fn::<_, 4, _>(|at| row.get(at).cloned().unwrap_or_default());
    let cells = |row| padded(row).iter().zip(classes).map(|(content, class)| cell(class, content)).collect();
    table(&padded(&rows[0]).each_ref().map(String::as_str), rows[1..].iter().map(cells))
}

fn change_row(change: SizeChange, names: &[String], widest: u64) -> String {
    let share = 100.0 * change.change_bytes.0.unsigned_abs() as f64 / widest.max(1) as f64;
    let way = if change.change_bytes < Bytes::ZERO { " less" } else { "" };
    let source = names.get(1).map(|source| format!(" <code>{}</code>", text(source))).unwrap_or_default();
    format!(
        r#"<td class="figure"><span class="meter{way}"><i style="width: {share:.1}%"></i><span>{:+}</span></span></td>{}{}<td class="wide">{}{source}</td>"#,
        change.change_bytes,
        cell("figure", &change.a_bytes.to_string()),
        cell("figure", &change.b_bytes.to_string()),
        text(&names[0]),
    )
}

pub fn diff(diff: &Diff, a: Side, b: Side) -> String {
    let sides = [("A", a), ("B", b)];
    let mut body = format!(r#"<div id="headline"><h1>{}</h1>"#, text(conclusion(diff).trim_end_matches('.')));
    let described = sides.map(|(name, side)| format!("{name}: {}.", describe(name, side)[1..].join(", ")));
    for (class, sentences) in
        [("lead", described.to_vec()), ("note", caveats(diff, sides)), ("note", remarks(diff))]
    {
        for sentence in sentences {
            let _ = write!(body, r#"<p class="{class}">{}</p>"#, text(&sentence));
        }
    }
    body += "</div>";
    let mut section = |title: &str, content: String| {
        let _ = write!(body, "<section><h2>{title}</h2>{content}</section>");
    };
    if !diff.settings.is_empty() {
        section("Settings that differ", plain(&settings(diff), ["word", "figure", "figure", "wide"]));
    }
    section(
        "By phase: each phase's own peak",
        plain(&phases(diff, a, b), ["figure", "figure", "figure", "wide"]),
    );
    for (noun, rows) in tables(diff, a, b, MAX_ROWS) {
        let widest = rows.iter().map(|(change, _)| change.change_bytes.0.unsigned_abs()).max().unwrap_or(0);
        let content = if rows.is_empty() {
            format!("<p>No {noun} changed.</p>")
        } else {
            table(
                &["change", "A", "B", noun],
                rows.iter().map(|(change, names)| change_row(*change, names, widest)),
            )
        };
        section(&format!("By {noun}"), content);
    }
    document(
        &format!("Memory of run {} against {}", diff.b.run, diff.a.run),
        POLICY,
        &format!("<main>{body}</main>"),
    )
}
