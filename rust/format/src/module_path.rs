//! The paths by which a recording names modules, such as `net.layers.3.mlp`.

/// What torch.compile, FSDP, checkpointing and Lightning's strategies put around the user's modules.
const WRAPPERS: [&str; 4] =
    ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"];

/// The names in a path, without those of wrappers.
pub fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split_terminator('.').filter(|name| !WRAPPERS.contains(name))
}

/// The path as the user's own code has it.
pub fn unwrapped(path: &str) -> String {
    names(path).collect::<Vec<_>>().join(".")
}

/// The unwrapped path with `*` for each number, which a layer shares with its like.
pub fn without_numbers(path: &str) -> String {
    names(path).map(|name| if name.parse::<u32>().is_ok() { "*" } else { name }).collect::<Vec<_>>().join(".")
}

/// It is empty for a module at the top.
pub fn parent(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(parent, _)| parent)
}

/// Whether the module is one of a numbered series, as `layers.3` and `layer3` are.
pub fn is_numbered(path: &str) -> bool {
    path.ends_with(|last: char| last.is_ascii_digit())
}

/// Sorts paths so that siblings are together, and layer 10 follows layer 9.
pub fn order(a: &str, b: &str) -> std::cmp::Ordering {
    (parent(a), a.len(), a).cmp(&(parent(b), b.len(), b))
}
