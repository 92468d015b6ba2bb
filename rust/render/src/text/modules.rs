//! The modules that hold the most of a peak, under their parents.

use std::cmp::Reverse;

use memprof_format::Bytes;
use memprof_report::model::ModuleBytes;

use super::page::Page;
use crate::module_tree::{self, ModuleNode};

const MAX_MODULES: usize = 16;
const MAX_SIBLINGS: usize = 3;

/// What is left out is summed for each parent.
pub fn tree(page: &mut Page, modules: &[ModuleBytes]) {
    let root = module_tree::fold(modules.iter().map(|row| (row.module.as_str(), None, row.bytes)));
    let mut rows = vec![["inclusive", "own", "module"].map(str::to_owned).to_vec()];
    add(&mut rows, &root, "(the model)", &largest(&root), 0);
    page.table(">><", rows);
}

fn largest(root: &ModuleNode) -> Vec<&ModuleNode> {
    let (mut chosen, mut candidates) = (Vec::new(), vec![root]);
    while chosen.len() < MAX_MODULES
        && let Some(index) = (0..candidates.len()).min_by_key(|index| Reverse(candidates[*index].inclusive))
    {
        let node = candidates.remove(index);
        chosen.push(node);
        candidates.extend(node.children.iter().take(MAX_SIBLINGS));
    }
    chosen
}

fn add(rows: &mut Vec<Vec<String>>, node: &ModuleNode, title: &str, chosen: &[&ModuleNode], depth: usize) {
    let own: Bytes = node.own.values().copied().sum();
    rows.push(vec![node.inclusive.to_string(), own.to_string(), "  ".repeat(depth) + title]);
    let (shown, hidden): (Vec<_>, Vec<_>) =
        node.children.iter().partition(|child| chosen.iter().any(|each| std::ptr::eq(*each, *child)));
    for child in &shown {
        add(rows, child, &child.title(node), chosen, depth + 1);
    }
    if !shown.is_empty() && !hidden.is_empty() {
        let bytes: Bytes = hidden.iter().map(|child| child.inclusive).sum();
        let count: i64 = hidden.iter().map(|child| (child.count / node.count).max(1)).sum();
        rows.push(vec![
            bytes.to_string(),
            String::new(),
            format!("{}({count} more)", "  ".repeat(depth + 1)),
        ]);
    }
}
