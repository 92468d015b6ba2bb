//! Fills in the columns that recordings of version 0.1.0 lack, from what that version wrote instead.
//!
//! This is the only code that takes a holder's path apart. The paths below are those that 0.1.0 wrote, so
//! they stay as they are whatever the Python package spells later.

mod growth;

pub use growth::join_first_turns;
use memprof_format::tables::{HolderKind, HolderRow, RootKind, SegmentRow};
use memprof_format::{Framework, StageKind};

pub fn framework(segment: &SegmentRow) -> Framework {
    let implied = if segment.stage == StageKind::Script { Framework::Script } else { Framework::Lightning };
    segment.framework.unwrap_or(implied)
}

/// The kinds of root that no diagnosis asks for stay null.
pub fn holder(mut row: HolderRow) -> HolderRow {
    if row.root_kind.is_none() {
        row.root_kind = root_kind(&row);
        let captured = row.path.rsplit_once("<closure>.").and_then(|(_, rest)| rest.split(['[', '.']).next());
        row.closure_variable = captured.map(str::to_owned);
    }
    row
}

fn root_kind(row: &HolderRow) -> Option<RootKind> {
    match row.kind {
        // A cycle's path lists its objects, with a frame as "function()".
        HolderKind::Cycle if row.path.contains("()") => Some(RootKind::ExceptionFrame),
        HolderKind::Cycle => Some(RootKind::Garbage),
        HolderKind::Model if row.root == "batch" => Some(RootKind::Batch),
        _ if row.path.starts_with("datamodule") => Some(RootKind::DataModule),
        _ if row.root.starts_with("trainer.predict_loop") => Some(RootKind::Predictions),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use memprof_format::{Bytes, Device};

    use super::*;

    fn old(kind: HolderKind, path: &str) -> HolderRow {
        HolderRow {
            walk: 0,
            batches: 3,
            device: Device::Cpu,
            site: None,
            kind,
            root: path.split('[').next().unwrap().into(),
            path: path.into(),
            bytes: Bytes(8),
            blocks: 1,
            root_kind: None,
            closure_variable: None,
            feature: None,
            argument: None,
            graph_site: None,
        }
    }

    #[test]
    fn the_kind_of_root_is_told_from_the_path() {
        for (kind, path, expected) in [
            (HolderKind::Cycle, "step(), KeyError", Some(RootKind::ExceptionFrame)),
            (HolderKind::Cycle, "Node, Tree", Some(RootKind::Garbage)),
            (HolderKind::Model, "batch", Some(RootKind::Batch)),
            (HolderKind::Other, "batch", None),
            (HolderKind::Dataset, "datamodule.seen[*]", Some(RootKind::DataModule)),
            (HolderKind::Other, "trainer.predict_loop._predictions[*]", Some(RootKind::Predictions)),
        ] {
            assert_eq!(holder(old(kind, path)).root_kind, expected, "{path}");
        }
    }

    #[test]
    fn the_innermost_closures_variable_is_found() {
        let captured = |path| holder(old(HolderKind::Other, path)).closure_variable;
        assert_eq!(captured("hooks[0].<closure>.inner.<closure>.seen[*].x").as_deref(), Some("seen"));
        assert_eq!(captured("hooks[0].<closure>.state.items[*]").as_deref(), Some("state"));
        assert_eq!(captured("model.outputs[*]"), None);
    }

    #[test]
    fn a_row_that_has_the_columns_is_left_alone() {
        let row = old(HolderKind::Other, "datamodule.<closure>.seen");
        let row = HolderRow { root_kind: Some(RootKind::Variable), ..row };
        assert_eq!(holder(row.clone()), row);
    }

    #[test]
    fn only_the_script_stage_was_not_lightnings() {
        let of =
            |stage, recorded| framework(&SegmentRow { stage, framework: recorded, ..SegmentRow::default() });
        assert_eq!(of(StageKind::Script, None), Framework::Script);
        assert_eq!(of(StageKind::Tune, None), Framework::Lightning);
        assert_eq!(of(StageKind::Fit, Some(Framework::Script)), Framework::Script);
    }
}
