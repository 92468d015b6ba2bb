//! A peak's modules as people want to see them: without wrappers, and with alike layers as one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use memprof_format::{Bytes, Category};
use memprof_report::model::Ratio;
use memprof_report::words;

/// Numbered siblings are alike down to this share of the largest. CUDA's allocator rounds the same
/// request differently from layer to layer.
const ALIKE: Ratio = Ratio::new(49, 50);
/// A deeper path ends here, so that no file can exhaust the stack.
const MAX_DEPTH: usize = 64;

/// All the sizes are totals over the modules that it stands for.
#[derive(Default)]
pub struct ModuleNode {
    /// A module's own name. For alike layers it is their numbers, or `*` if they are all that there are.
    pub name: String,
    /// How many modules it stands for. Under alike layers, that is one in each.
    pub count: i64,
    pub inclusive: Bytes,
    /// What it holds itself. The category is `None` if the caller gave none.
    pub own: BTreeMap<Option<Category>, Bytes>,
    /// Largest first.
    pub children: Vec<ModuleNode>,
}

#[derive(Default)]
struct Unfolded<'a> {
    count: i64,
    inclusive: Bytes,
    own: BTreeMap<Option<Category>, Bytes>,
    children: BTreeMap<&'a str, Unfolded<'a>>,
}

pub fn fold<'a>(blocks: impl IntoIterator<Item = (&'a str, Option<Category>, Bytes)>) -> ModuleNode {
    let mut root = Unfolded { count: 1, ..Unfolded::default() };
    for (path, category, bytes) in blocks {
        let mut node = &mut root;
        for name in memprof_format::module_path::names(path).take(MAX_DEPTH) {
            node.inclusive += bytes;
            node = node.children.entry(name).or_insert_with(|| Unfolded { count: 1, ..Unfolded::default() });
        }
        node.inclusive += bytes;
        *node.own.entry(category).or_default() += bytes;
    }
    root.fold(String::new())
}

impl Unfolded<'_> {
    fn absorb(&mut self, other: Self) {
        self.count += other.count;
        self.inclusive += other.inclusive;
        for (category, bytes) in other.own {
            *self.own.entry(category).or_default() += bytes;
        }
        for (name, child) in other.children {
            self.children.entry(name).or_default().absorb(child);
        }
    }

    fn fold(self, name: String) -> ModuleNode {
        let (mut children, mut layers) = (Vec::new(), Vec::new());
        for (name, child) in self.children {
            match name.parse::<u32>() {
                Ok(number) => layers.push((number, child)),
                Err(_) => children.push(child.fold(name.to_owned())),
            }
        }
        layers.sort_by_key(|(number, layer)| (Reverse(layer.inclusive), *number));
        let (all, mut layers) = (layers.len(), layers.into_iter().peekable());
        while let Some((number, mut alike)) = layers.next() {
            let (mut numbers, largest) = (vec![number], alike.inclusive);
            while let Some((number, layer)) =
                layers.next_if(|(_, layer)| layer.inclusive >= ALIKE.of(largest))
            {
                numbers.push(number);
                alike.absorb(layer);
            }
            numbers.sort_unstable();
            children.push(alike.fold(if all > 1 && numbers.len() == all {
                "*".to_owned()
            } else {
                words::ranges(&numbers)
            }));
        }
        children.sort_by_key(|child| Reverse(child.inclusive));
        ModuleNode { name, count: self.count, inclusive: self.inclusive, own: self.own, children }
    }
}

impl ModuleNode {
    /// Its name, as "* (16 x 767.0 MiB)" if it stands for more modules than its `parent` does.
    pub fn title(&self, parent: &Self) -> String {
        if self.count > parent.count {
            return format!("{} ({} x {})", self.name, self.count, Bytes(self.inclusive.0 / self.count));
        }
        self.name.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(blocks: &[(&str, i64)]) -> Vec<String> {
        fn add(node: &ModuleNode, path: &str, lines: &mut Vec<String>) {
            for child in &node.children {
                lines.push(format!("{path}{} = {}", child.title(node), child.inclusive.0));
                add(child, &format!("{path}{}.", child.name), lines);
            }
        }
        let mut lines = Vec::new();
        add(&fold(blocks.iter().map(|(path, bytes)| (*path, None, Bytes(*bytes)))), "", &mut lines);
        lines
    }

    #[test]
    fn alike_layers_are_one_and_wrappers_are_not_shown() {
        let blocks =
            [("_orig_mod.h.0._fsdp_wrapped_module.mlp", 100), ("_orig_mod.h.1.mlp", 60), ("h.1.attn", 38)];
        assert_eq!(outline(&blocks), ["h = 198", "h.* (2 x 99 B) = 198", "h.*.mlp = 160", "h.*.attn = 38"]);
    }

    #[test]
    fn layers_that_differ_stay_apart() {
        let blocks = [("0", 100), ("1", 100), ("2", 100), ("3", 97), ("10", 100)];
        assert_eq!(outline(&blocks), ["0-2, 10 (4 x 100 B) = 400", "3 = 97"]);
    }
}
