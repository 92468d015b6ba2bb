//! Each situation is one that `tests/test_leak_sizes.py` trains for real: 20 steps of a line that makes a
//! batch's inputs and its labels.

use memprof_format::tables::{GrowthState, HolderRow};
use memprof_format::{Device, SiteId, Step};

use super::*;

const MIB: i64 = 1 << 20;
const LABELS: i64 = 512;
const INPUTS: i64 = 40 * MIB;

/// A stack's recorded growth, and what the walks found of its blocks.
struct Situation {
    growth: GrowthRow,
    holders: Vec<HolderRow>,
}

/// Over 20 rises, of which the last 10 added `recent`.
fn grew(blocks: i64, bytes: i64, recent: i64) -> Situation {
    let growth = GrowthRow {
        device: Device::Cpu,
        site: SiteId(0),
        state: GrowthState::Growing,
        cleared_by: None,
        first_step: Step(0),
        last_step: Step(19),
        in_validation: false,
        outlived_an_epoch: false,
        rises: 20,
        grown_bytes: Bytes(bytes),
        grown_blocks: blocks,
        recent_bytes: Bytes(recent),
        recent_steps: 10,
    };
    Situation { growth, holders: Vec::new() }
}

/// The stack has `labels` of them live, and one block of `other` bytes.
fn labels_and(labels: i64, other: i64) -> Situation {
    grew(labels + 1, labels * LABELS + other, 10 * LABELS)
}

impl Situation {
    /// Each walk in turn finds that many blocks and bytes under `root`.
    fn held(mut self, root: &str, kind: HolderKind, walks: &[(i64, i64)]) -> Self {
        self.holders.extend(walks.iter().zip(0..).map(|(&(blocks, bytes), walk)| HolderRow {
            walk,
            batches: 0,
            device: Device::Cpu,
            site: Some(SiteId(0)),
            kind,
            root: root.into(),
            path: root.into(),
            bytes: Bytes(bytes),
            blocks,
            root_kind: (root == "batch").then_some(RootKind::Batch),
            closure_variable: None,
            feature: None,
            argument: None,
            graph_site: None,
        }));
        self
    }

    fn list_of_labels(self, counts: &[i64]) -> Self {
        let walks: Vec<_> = counts.iter().map(|count| (*count, count * LABELS)).collect();
        self.held("kept", HolderKind::Other, &walks)
    }

    fn inputs(self, sizes: [i64; 2]) -> Self {
        self.held("inputs", HolderKind::Other, &sizes.map(|bytes| (1, bytes)))
    }

    fn measure(&self) -> KeptGrowth<'_> {
        let holdings = self.holders.iter().map(|holder| Holding {
            holder,
            site: holder.site,
            bytes: holder.bytes,
            blocks: holder.blocks,
        });
        KeptGrowth::measure(&self.growth, &holdings.collect::<Vec<_>>())
    }

    /// Blocks, bytes and recent bytes.
    fn kept(&self) -> (i64, i64, i64) {
        let kept = self.measure();
        (kept.blocks, kept.bytes.0, kept.recent_bytes.0)
    }
}

fn labels(count: i64) -> (i64, i64, i64) {
    (count, count * LABELS, 10 * LABELS)
}

#[test]
fn labels_that_are_kept_beside_inputs_that_are_not() {
    let situation = labels_and(20, INPUTS).list_of_labels(&[4, 20]).inputs([INPUTS; 2]);
    assert_eq!(situation.kept(), labels(20));
    assert_eq!(situation.measure().working_set_roots, ["inputs"]);
}

#[test]
fn a_workspace_of_about_the_kept_size_is_told_from_growth_since_the_last_walk() {
    let with_workspaces = grew(22, 22 * LABELS + 1, 10 * LABELS);
    assert_eq!(with_workspaces.list_of_labels(&[4, 20]).kept(), labels(20));
    assert_eq!(grew(20, 20 * LABELS, 10 * LABELS).list_of_labels(&[4, 18]).kept(), labels(20));
}

#[test]
fn inputs_of_varying_size_set_neither_the_size_nor_the_pace() {
    let situation = grew(21, 20 * LABELS + 58 * MIB, 10 * LABELS + 30 * MIB);
    assert_eq!(situation.list_of_labels(&[4, 20]).inputs([10 * MIB, 58 * MIB]).kept(), labels(20));
}

#[test]
fn inputs_of_varying_size_that_are_kept_beside_labels_that_are_not() {
    let situation = grew(21, 90 * MIB + LABELS, 37 * MIB).held(
        "kept",
        HolderKind::Other,
        &[(4, 11 * MIB), (20, 90 * MIB)],
    );
    assert_eq!(
        situation.held("labels", HolderKind::Other, &[(1, LABELS); 2]).kept(),
        (20, 90 * MIB, 37 * MIB)
    );
}

#[test]
fn labels_that_something_unseen_keeps() {
    let situation =
        labels_and(19, INPUTS).inputs([INPUTS; 2]).held("labels", HolderKind::Other, &[(1, LABELS); 2]);
    assert_eq!(situation.kept(), labels(18));
    assert_eq!(situation.measure().working_set_roots, ["inputs", "labels"]);
}

#[test]
fn a_list_that_is_too_long_to_walk() {
    assert_eq!(labels_and(5000, MIB).list_of_labels(&[2048, 2048]).inputs([MIB; 2]).kept(), labels(5000));
}

#[test]
fn a_job_that_fails_between_two_walks() {
    let situation = labels_and(13, INPUTS).list_of_labels(&[4, 8]);
    assert_eq!(situation.held("batch", HolderKind::Model, &[(1, INPUTS); 2]).kept(), labels(13));
}

#[test]
fn a_workspace_that_the_line_made_once() {
    assert_eq!(labels_and(20, INPUTS).list_of_labels(&[4, 20]).kept(), labels(20));
    assert_eq!(labels_and(20, INPUTS).measure().bytes, Bytes(20 * LABELS));
}

#[test]
fn the_model_is_ruled_out_only_if_another_holder_grows() {
    let with = |root, situation: Situation| situation.held(root, HolderKind::Model, &[(1, INPUTS); 2]);
    let gradients = with("model", labels_and(20, INPUTS).list_of_labels(&[4, 20]));
    assert_eq!((gradients.kept(), gradients.measure().working_set_roots), (labels(20), vec!["model"]));
    assert_eq!(with("model", labels_and(20, INPUTS)).measure().working_set_roots, [""; 0]);
    assert_eq!(with("batch", labels_and(20, INPUTS)).measure().working_set_roots, ["batch"]);
}

#[test]
fn a_graph_includes_the_latest_steps_up_to_half_its_size() {
    let blocks = |latest| {
        let graph = grew(20, 38 * MIB + latest, 20 * MIB).held(
            "total",
            HolderKind::Graph,
            &[(3, 6 * MIB), (19, 38 * MIB)],
        );
        graph.held("side", HolderKind::Graph, &[(1, latest); 2]).measure().blocks
    };
    assert_eq!([2 * MIB, 19 * MIB, 19 * MIB + 1].map(blocks), [20, 20, 19]);
}

#[test]
fn garbage_and_up_to_two_blocks_beyond_the_working_set_are_left_as_recorded() {
    let garbage =
        labels_and(20, INPUTS).inputs([INPUTS; 2]).held("Node", HolderKind::Cycle, &[(20, 20 * LABELS)]);
    assert_eq!(garbage.kept(), (21, 20 * LABELS + INPUTS, 10 * LABELS));
    let bytes = |count| labels_and(count, INPUTS).inputs([INPUTS; 2]).measure().bytes.0;
    assert_eq!([2, 3].map(bytes), [2 * LABELS + INPUTS, 3 * LABELS]);
}

#[test]
fn a_root_grows_past_two_blocks_or_at_the_end_of_what_a_walk_takes() {
    let grows =
        |counts: &[i64]| labels_and(5000, 0).list_of_labels(counts).measure().working_set_roots.is_empty();
    assert_eq!([grows(&[2]), grows(&[3])], [false, true]);
    assert_eq!([grows(&[1, 2]), grows(&[1, 3])], [false, true]);
    assert_eq!([grows(&[1023, 1023]), grows(&[1024, 1024])], [false, true]);
}

#[test]
fn an_unseen_block_is_a_workspace_above_twice_the_size_of_the_kept() {
    // The walk has seen one label fewer than there were rises, so the count does not tell.
    let blocks = |other| labels_and(19, other).list_of_labels(&[4, 19]).measure().blocks;
    assert_eq!([2 * LABELS, 2 * LABELS + 1].map(blocks), [20, 19]);
}

#[test]
fn growth_with_no_holder_is_cut_to_its_pace_above_eight_times_the_recent_bytes() {
    let bytes = |other| labels_and(20, other).measure().bytes.0;
    assert_eq!([60 * LABELS, 60 * LABELS + 1].map(bytes), [80 * LABELS, 20 * LABELS]);
}

#[test]
fn a_varying_working_set_hides_the_pace_above_a_quarter_of_what_is_kept() {
    let recent = |most| grew(21, 20 * LABELS + most, 7).list_of_labels(&[4, 20]).inputs([1, most]).kept().2;
    assert_eq!([5 * LABELS, 5 * LABELS + 1].map(recent), [7, 10 * LABELS]);
}
