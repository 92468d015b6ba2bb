//! Which modules a pattern means, and which are worth checkpointing.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use memprof_format::{Bytes, Phase};

use crate::model::Ratio;
use crate::plan::change::Change;
use crate::plan::job::Job;
use crate::plan::pattern::{self, Pattern};
use crate::plan::step::Step;
use crate::words;

/// A module that saves more than this of all activations is split into the modules that it calls, since its
/// recomputation would bring most of the peak back.
const TOO_LARGE: Ratio = Ratio::new(2, 5);
/// One of a list of layers is only split if it saves nearly all.
const TOO_LARGE_A_LAYER: Ratio = Ratio::new(2, 3);
/// One that has layers of its own, as a stage of a `ResNet` or a block of T5 has, is split from this much.
const TOO_LARGE_A_STAGE: Ratio = Ratio::new(1, 3);
/// A module that saves less than this of all activations is not worth a line of code.
const TOO_SMALL: Ratio = Ratio::new(1, 500);

/// The modules that were called and that a pattern matches.
pub fn matching(job: &Job, patterns: &[Change]) -> Result<Vec<Arc<str>>, String> {
    let step = job.training_step()?;
    let mut found = Vec::new();
    for pattern in patterns
        .iter()
        .filter_map(|change| if let Change::Checkpoint(text) = change { Some(text) } else { None })
    {
        let (before, wanted) = (found.len(), Pattern::new(pattern));
        found.extend(job.code.callers.keys().filter(|module| wanted.matches(module)).cloned());
        if found.len() == before {
            return Err(no_match(job, step, pattern));
        }
    }
    found.sort();
    found.dedup();
    for code in
        step.events.iter().filter(|event| event.phase == Phase::Forward).map(|event| job.code.at(event.site))
    {
        let mut chosen = code.calls.iter().filter(|call| found.binary_search(call).is_ok());
        let Some(module) = chosen.next().map(|module| words::module(module)) else { continue };
        if code.compiled {
            return Err(format!("{module} is compiled, and the compiler decides what it saves"));
        } else if code.checkpointed {
            return Err(format!("{module} is checkpointed already, in whole or in part"));
        } else if let Some(inner) = chosen.map(|inner| words::module(inner)).find(|inner| *inner != module) {
            return Err(format!("{inner} is called inside {module}. Choose one of them"));
        }
    }
    Ok(found)
}

fn no_match(job: &Job, step: &Step, pattern: &str) -> String {
    if job.is_compiled() {
        return "the model is compiled, so its modules' calls cannot be seen".to_owned();
    }
    let hint = pattern::hint(pattern, job.code.callers.keys().map(|module| &**module));
    let layers: Vec<_> = as_changes(job, &worthwhile(job, step)).iter().map(ToString::to_string).collect();
    let layers = Some(layers.join(" ")).filter(|layers| !layers.is_empty() && !hint.contains(layers));
    let sentences = [format!("no module that matches {pattern} was called"), hint];
    let sentences =
        sentences.into_iter().chain(layers.map(|layers| format!("The model's layers are {layers}")));
    sentences.filter(|sentence| !sentence.is_empty()).collect::<Vec<_>>().join(". ")
}

/// The layers of the model: modules that call others, and together hold most activations. Those that save the
/// most come first, and of equals the earliest, since the last layer is recomputed at once and gains nothing.
pub fn worthwhile(job: &Job, step: &Step) -> Vec<Arc<str>> {
    // For each module: the bytes that it saves, its first event, and whether it cannot be checkpointed.
    let mut saved = BTreeMap::<&str, (Bytes, usize, bool)>::new();
    let (mut all, lives) = (Bytes::ZERO, step.lives());
    for (index, event) in
        step.events.iter().enumerate().filter(|(_, event)| !event.frees && event.phase == Phase::Forward)
    {
        let code = job.code.at(event.site);
        let is_saved =
            lives[event.block].freed.is_some_and(|freed| job.code.at(step.events[freed].site).node.is_some());
        let bytes = step.blocks[event.block].bytes * i64::from(is_saved);
        all += bytes * i64::from(!code.calls.is_empty());
        for call in &code.calls {
            let module = saved.entry(call).or_insert((Bytes::ZERO, index, false));
            *module = (module.0 + bytes, module.1, module.2 || code.checkpointed || code.compiled);
        }
    }
    let (mut chosen, mut waiting) = (Vec::new(), job.code.called_by("").collect::<Vec<_>>());
    // A damaged recording can make modules call each other, but then none of them is reached from the top.
    while let Some(module) = waiting.pop() {
        let Some(&(bytes, first, is_barred)) = saved.get(&**module) else { continue };
        let parts: Vec<_> = job.code.called_by(module).collect();
        let numbered = |module: &str| module.ends_with(|last: char| last.is_ascii_digit());
        let holds_layers =
            parts.iter().filter(|part| numbered(part) && job.code.called_by(part).next().is_some()).count()
                > 1;
        let is_layer = module.rsplit('.').next().is_some_and(|name| name.parse::<u32>().is_ok());
        let too_large = if is_layer { TOO_LARGE_A_LAYER } else { TOO_LARGE };
        if bytes > too_large.of(all) || holds_layers && (!is_layer || bytes > TOO_LARGE_A_STAGE.of(all)) {
            waiting.extend(parts);
        } else if !parts.is_empty() && !is_barred && bytes >= TOO_SMALL.of(all) {
            chosen.push((Reverse(bytes), first, module.clone()));
        }
    }
    chosen.sort();
    chosen.into_iter().map(|(.., module)| module).collect()
}

/// Spells the modules, with a `*` where they are all of their parent's.
pub fn as_changes(job: &Job, modules: &[Arc<str>]) -> Vec<Change> {
    fn parent(module: &str) -> &str {
        module.rsplit_once('.').map_or("", |(parent, _)| parent)
    }
    // For each parent: how many of its modules were called, and how many of those are chosen.
    let mut counts = BTreeMap::<&str, (usize, usize)>::new();
    job.code.callers.keys().for_each(|module| counts.entry(parent(module)).or_default().0 += 1);
    for module in modules {
        counts.entry(parent(module)).or_default().1 += 1;
    }
    let spell = |module: &Arc<str>| match counts[parent(module)] {
        (called, chosen) if called > 1 && chosen == called => {
            words::module(format!("{}.*", parent(module)).trim_start_matches('.'))
        }
        _ => words::module(module),
    };
    let mut patterns: Vec<_> = modules.iter().map(spell).collect();
    // So that layer 10 follows layer 9.
    patterns.sort_by_key(|pattern| {
        (pattern.rsplit_once('.').map(|(parent, _)| parent.to_owned()), pattern.len(), pattern.clone())
    });
    patterns.dedup();
    patterns.into_iter().map(Change::Checkpoint).collect()
}
