//! Which modules a pattern means. The planner and the code that makes a change both ask here.

use crate::words;

/// An error suggests this many paths.
const MAX_SUGGESTIONS: usize = 3;
/// Stands for the dots of `{0..5}`, which do not part two names.
const RANGE: char = '\u{2026}';

/// A path in which `*` is any one name, `{0..5}` one of those numbers, and `{a,b}` one of those names.
pub struct Pattern(Vec<String>);

impl Pattern {
    pub fn new(text: &str) -> Self {
        Self(words::module_names(&text.replace("..", &RANGE.to_string())).map(str::to_owned).collect())
    }

    pub fn matches(&self, path: &str) -> bool {
        let mut names = words::module_names(path);
        self.0.iter().all(|wanted| names.next().is_some_and(|name| fits(wanted, name)))
            && names.next().is_none()
    }
}

fn fits(wanted: &str, name: &str) -> bool {
    let is_choice = |choice: &str| {
        let in_range = choice.split_once(RANGE).and_then(|(first, last)| {
            let [first, last, number] = [first, last, name].map(|text| text.parse::<u32>().ok());
            Some((first?.min(last?)..=first?.max(last?)).contains(&number?))
        });
        in_range.unwrap_or(choice == name)
    };
    let braced = wanted.split_once('{').and_then(|(stem, rest)| Some((stem, rest.strip_suffix('}')?)));
    match braced {
        Some(("", choices)) => choices.split(',').any(is_choice),
        // As a shell would expand `layer{1..4}`.
        Some((stem, _)) => name.strip_prefix(stem).is_some_and(|rest| fits(&wanted[stem.len()..], rest)),
        None => wanted == "*" || wanted == name,
    }
}

/// What to try in place of a pattern that matches none of `paths`: a sentence, or nothing if there are no paths.
pub fn hint<'a>(pattern: &str, paths: impl Iterator<Item = &'a str>) -> String {
    let within = format!("{pattern}.*");
    let (parts, mut has_parts, mut known) = (Pattern::new(&within), false, Vec::new());
    for path in paths.filter(|path| !path.is_empty()) {
        has_parts |= parts.matches(path);
        let names =
            words::module_names(path).map(|name| if name.parse::<u32>().is_ok() { "*" } else { name });
        known.push(names.collect::<Vec<_>>().join("."));
    }
    if has_parts {
        return format!("Its parts are, as checkpoint={within}");
    }
    known.sort_unstable();
    known.dedup();
    // A missing or extra prefix, as of the attribute that holds the network, is the commonest slip.
    let distance = |path: &String| {
        let is_prefixed = path.ends_with(&format!(".{pattern}")) || pattern.ends_with(&format!(".{path}"));
        (!is_prefixed, strsim::levenshtein(pattern, path))
    };
    known.sort_by_cached_key(distance);
    known.truncate(MAX_SUGGESTIONS);
    if known.is_empty() { String::new() } else { format!("The nearest paths are {}", known.join(", ")) }
}

/// The paths that `pattern` means, in a model of that class. The error is a whole message.
///
/// The plan of a script with several models begins each path with its model's class, or with `Class_2`.
pub fn in_a_model(pattern: &str, paths: &[String], class: &str) -> Result<Vec<String>, String> {
    let is_the_class = |name: &str| {
        name == class
            || name
                .rsplit_once('_')
                .is_some_and(|(stem, number)| stem == class && number.parse::<u32>().is_ok())
    };
    let inside = pattern.split_once('.').filter(|(first, _)| is_the_class(first)).map(|(_, rest)| rest);
    let whole = is_the_class(pattern).then_some("");
    for text in [Some(pattern), inside, whole].into_iter().flatten() {
        let wanted = Pattern::new(text);
        let mut found: Vec<_> = paths.iter().filter(|path| wanted.matches(path)).cloned().collect();
        // A wrapper, such as FSDP's, has the name of the module inside it, which follows it in `paths`.
        found.reverse();
        found.dedup_by_key(|path| words::module(path));
        found.reverse();
        if !found.is_empty() {
            return Ok(found);
        }
    }
    let hint = hint(inside.unwrap_or(pattern), paths.iter().map(String::as_str));
    let message = format!("checkpoint={pattern} matches no module of {class} that can be called. {hint}");
    Err(words::clean(message.trim_end()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_means_what_a_shell_would_expand_it_to() {
        let paths = ["a.0", "a.1", "a.1.mlp", "a.2", "a.10", "layer1", "layer3", "b._orig_mod.0"];
        for (pattern, meant) in [
            ("a.*", &["a.0", "a.1", "a.2", "a.10"][..]),
            ("a.{1..2}", &["a.1", "a.2"]),
            ("a.{2..1}", &["a.1", "a.2"]),
            ("a.{0,10}", &["a.0", "a.10"]),
            ("layer{1..2}", &["layer1"]),
            ("*.0", &["a.0", "b._orig_mod.0"]),
        ] {
            let wanted = Pattern::new(pattern);
            assert_eq!(paths.into_iter().filter(|path| wanted.matches(path)).collect::<Vec<_>>(), meant);
        }
    }
}
