//! Tensors that only a reference cycle kept alive, until Python's collector freed them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use memgauge_trace::MIN_CYCLE_BYTES;
use memgauge_trace::{FrameKind, StackId, Stacks, fact};
use memgauge_units::size;

use crate::lives::{Life, NEVER};
use crate::meaning::{Meanings, Phase};
use crate::site::Sites;
use crate::view::View;
use crate::{Finding, FindingKind, counted, total};

const MAX_FINDINGS: usize = 3;

/// In a snapshot, one stack's blocks must die together from so many steps, or else be so many.
const BURST: (usize, usize) = (8, 50);

#[derive(Default)]
pub struct Cycles {
    pub findings: Vec<Finding>,
    pub note: Option<String>,
    /// Their blocks pile up between collections, which is no leak.
    pub stacks: HashSet<StackId>,
}

pub fn find(view: &View<'_>, sites: &mut Sites<'_>, meanings: &mut Meanings<'_>) -> Cycles {
    let is_capture = view.trace.capture().is_some();
    let garbage = if is_capture { marked(view) } else { bursts(view, meanings) };
    let mut by_stack = BTreeMap::<StackId, Vec<(&Life, u8)>>::new();
    garbage.into_iter().for_each(|it| by_stack.entry(it.0.stack).or_default().push(it));

    // A model that is dropped at the end is often in a cycle, and does no harm.
    let (recurring, once): (Vec<_>, Vec<_>) = by_stack.into_iter().partition(|(_, blocks)| {
        let steps = blocks.iter().map(|it| view.marks.before(it.0.from)).filter(|&step| step > 0);
        let first_death = blocks.iter().map(|it| it.0.released).min().unwrap_or(NEVER);
        let again = view.marks.ends.is_empty() && blocks.iter().any(|it| it.0.from > first_death);
        !is_capture || again || BTreeSet::from_iter(steps).len() >= 2
    });
    let bytes = |blocks: &[(&Life, u8)]| total(blocks.iter().map(|it| it.0.size));
    let mut cycles =
        Cycles { stacks: recurring.iter().map(|it| it.0).collect(), ..Cycles::default() };
    let once = total(once.iter().map(|it| bytes(&it.1)));
    if once >= MIN_CYCLE_BYTES.max(view.scan.peak.requested / 10) && recurring.is_empty() {
        cycles.note = Some(format!(
            "Once, {} on {} stayed in a reference cycle until Python's collector ran.",
            size::format(once),
            view.history.device,
        ));
    }

    // The fallback recorder cannot tie frees to a loop.
    let untied = u8::from(view.history.collected.iter().all(|it| it.cycle == 0));
    let mut groups = BTreeMap::<_, Vec<(StackId, u64, u64)>>::new();
    for (stack, blocks) in &recurring {
        let number = blocks.iter().map(|it| it.1).max().unwrap_or(0).max(untied);
        let words = view.trace.fact(None, &format!("{}{number}", fact::CYCLE_PREFIX));
        let key = words.ok_or_else(|| sites.frames(*stack)[0]);
        groups.entry(key).or_default().push((*stack, bytes(blocks), blocks.len() as u64));
    }
    for (words, stacks) in groups {
        let mut by_site = BTreeMap::<_, u64>::new();
        for &(stack, bytes, _) in &stacks {
            let sum = by_site.entry(sites.frames(stack)[0]).or_default();
            *sum = sum.saturating_add(bytes);
        }
        let (bytes, blocks) =
            (total(by_site.values().copied()), total(stacks.iter().map(|it| it.2)));
        let site =
            by_site.iter().max_by_key(|it| it.1).and_then(|it| Some(sites.describe((*it.0)?)));
        let from = site.as_ref().map(|it| format!(" from {}", it.place())).unwrap_or_default();
        let from = if by_site.len() > 1 { format!(", the most{from},") } else { from };
        let what = format!("{} in {}{from}", size::format(bytes), counted(blocks, "tensor"));
        let message = match (is_capture, words) {
            (true, Ok(words)) => format!(
                "Reference cycles kept {what} alive until Python's collector ran. The loop is {words}. \
                 Break it, or make one link a weakref."
            ),
            (true, Err(_)) => format!(
                "Reference cycles kept {what} alive until Python's collector ran. The loop was not \
                 seen; a run with more collections, as under --gc auto, will show it."
            ),
            (false, _) => format!(
                "{what} piled up, and was then freed at once by unrelated code. That is how Python's \
                 collector frees reference cycles, unless the job emptied a list there. `memgauge run` \
                 tells which, and shows the loop."
            ),
        };
        if bytes >= MIN_CYCLE_BYTES {
            cycles.findings.push(Finding::new(FindingKind::Cycle, Some(bytes), site, message));
        }
    }
    cycles.findings.sort_by_key(|it| Reverse(it.bytes));
    cycles.findings.truncate(MAX_FINDINGS);
    cycles
}

/// The blocks whose frees the recorder marked, each with the number of its cycle.
fn marked<'a>(view: &'a View<'_>) -> Vec<(&'a Life, u8)> {
    let cycles: HashMap<_, _> =
        view.history.collected.iter().map(|it| (it.ordinal, it.cycle)).collect();
    let lives = view.lives.iter().take_while(|_| !cycles.is_empty());
    lives.filter_map(|life| Some((life, *cycles.get(&life.released)?))).collect()
}

/// A snapshot has no marks. But a collection frees old blocks in one go, under whichever stack set it off.
fn bursts<'a>(view: &'a View<'_>, meanings: &mut Meanings<'_>) -> Vec<(&'a Life, u8)> {
    let mut groups = HashMap::<_, Vec<&Life>>::default();
    let has_steps = view.marks.ends.len() >= 2;
    for life in view.lives.iter().filter(|it| it.released != NEVER && it.released_by != it.stack) {
        // Most blocks are too short-lived to be in one.
        if life.released - life.from.min(life.released) < BURST.0 as u64 || life.inherited {
            continue;
        }
        let freer = meanings.of(life.released_by);
        let is_expected = matches!(freer.phase, Phase::Backward | Phase::Optimizer);
        if freer.has_python
            && (has_steps || !is_expected)
            && (!has_steps || view.marks.survived(life) > 0)
        {
            // Frees with no allocation between them have the same count of lives before them.
            let burst = view.lives.partition_point(|it| it.from <= life.released);
            groups.entry((burst, life.released_by, life.stack)).or_default().push(life);
        }
    }
    let is_garbage = |blocks: &Vec<&Life>| {
        let (stack, freer) = (blocks[0].stack, blocks[0].released_by);
        let steps = blocks.iter().map(|it| view.marks.before(it.from));
        let piled_up = if has_steps {
            BTreeSet::from_iter(steps).len() >= BURST.0
        } else {
            blocks.len() >= BURST.1
        };
        piled_up && !meanings.of(stack).builds && !is_a_return(&view.trace.stacks, stack, freer)
    };
    let mut garbage: Vec<_> =
        groups.into_values().filter(is_garbage).flatten().map(|it| (it, 0)).collect();
    garbage.sort_by_key(|it| it.0.from);
    garbage
}

/// Whether `freer` is where a function on `stack` was called. Its variables die as it returns.
fn is_a_return(stacks: &Stacks, stack: StackId, freer: StackId) -> bool {
    let python =
        |stack| stacks.frames(stack).filter(|it| it.kind == FrameKind::Python).collect::<Vec<_>>();
    python(stack).ends_with(&python(freer))
}
