//! Sites whose memory grows from step to step.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use memgauge_trace::{FrameId, RecordedHolder, Role, StackId};
use memgauge_units::size;
use serde::Serialize;

use crate::lives::{Life, NEVER};
use crate::site::Sites;
use crate::view::View;
use crate::{Finding, FindingKind, Site, Unreadable, counted, total};

/// It takes gains in so many steps. The first step counts only if it is just like the second.
const MIN_GAINS: usize = 3;

/// It takes gains in so many steps where a healthy job can look the same for a while: where one block
/// is replaced by a larger, as with batches sorted by length, and where blocks may be in use by other
/// threads.
const MIN_DOUBTFUL_GAINS: usize = 12;

/// What `memgauge leaks` says.
#[derive(Debug, Clone, Serialize)]
pub struct Leaks {
    /// [`crate::SCHEMA`].
    pub schema: u32,
    /// Whether there was enough to go on. If not, a note says what is lacking.
    pub conclusive: bool,
    /// The most steps that a device had to compare.
    pub steps: u64,
    /// Whether those were found from the events, as nothing marked them.
    pub steps_inferred: bool,
    /// The fastest first.
    pub leaks: Vec<Leak>,
    /// The report's findings of the kinds `leak`, `cycle` and `host_growth`.
    pub findings: Vec<Finding>,
    /// What bears on the answer.
    pub notes: Vec<String>,
    /// As in the report.
    pub unreadable: Vec<Unreadable>,
}

/// One site that keeps gaining memory.
#[derive(Debug, Clone, Serialize)]
pub struct Leak {
    /// The process's rank.
    pub rank: u32,
    /// `cpu`, `cuda`, `npu` or `xpu`.
    pub device_type: &'static str,
    /// The device's number.
    pub device_index: u8,
    /// The line that allocates.
    pub site: Option<Site>,
    /// The mean gain.
    pub bytes_per_step: u64,
    /// The gain so far, after the first step.
    pub bytes: u64,
    /// How many more steps the device has room for, with all its leaks, where its size is known.
    pub steps_until_full: Option<u64>,
    /// The variable that holds it, in words, if a live session saw it.
    pub holder: Option<String>,
    /// Whether that variable keeps autograd graphs alive.
    #[serde(skip)]
    pub keeps_graphs: bool,
}

impl Leak {
    pub(crate) fn finding(&self) -> Finding {
        let place = self.site.as_ref().map_or("Code with no Python stack".into(), Site::place);
        let [rate, bytes] = [self.bytes_per_step, self.bytes].map(size::format);
        let device = if self.device_type == "cpu" { "the host" } else { "the device" };
        let mut message = format!("{place} leaks {rate} a step, {bytes} so far.");
        if let Some(holder) = &self.holder {
            message += &format!(" It is kept by {holder}.");
        }
        // Further off than any job runs, the figure would only distract.
        if let Some(steps) = self.steps_until_full.filter(|&it| it < 100_000_000) {
            message += &format!(
                " With all its leaks, {device} is full in about {}.",
                counted(steps, "step")
            );
        }
        if self.keeps_graphs {
            message += " Keep .item() or .detach() instead, and evaluate under torch.no_grad().";
        }
        Finding::new(FindingKind::Leak, Some(self.bytes_per_step), self.site.clone(), message)
    }
}

/// One device's answer.
#[derive(Debug, Clone, Default)]
pub struct DeviceLeaks {
    pub leaks: Vec<Leak>,
    pub steps: u64,
    pub steps_inferred: bool,
    /// Why there is no verdict.
    pub doubt: Option<String>,
}

/// A stack's gain in bytes, over a number of steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Growth {
    bytes: u64,
    steps: u64,
    /// In how many steps it gained.
    gains: usize,
}

/// A block that lives through the ends of steps `first..after`, by their places among the marks.
#[derive(Debug, Clone, Copy)]
struct Span {
    first: usize,
    after: usize,
    size: u64,
}

pub fn find(
    view: &View<'_>,
    headroom: Option<u64>,
    garbage: &HashSet<StackId>,
    has_stacks: bool,
    sites: &mut Sites<'_>,
) -> DeviceLeaks {
    let numbers: Vec<_> = view.marks.ends.iter().map(|it| it.0).collect();
    let mut spans = HashMap::<StackId, Vec<Span>>::default();
    let mut first = 0;
    for life in view.lives.iter().filter(|it| !it.inherited) {
        // Lives come in order, and most end before their step does.
        first += view.marks.ends[first..].iter().take_while(|end| end.1 < life.from).count();
        if view.marks.ends.get(first).is_some_and(|end| end.1 < life.until) {
            let span = Span { first, after: view.marks.before(life.until), size: life.size };
            spans.entry(life.stack).or_default().push(span);
        }
    }
    let growing = spans.into_iter().filter(|it| !garbage.contains(&it.0));
    let mut growing: Vec<_> =
        growing.filter_map(|(stack, it)| Some((stack, growth(&it, &numbers)?))).collect();
    let unsure =
        view.marks.inferred && drop_blocks_in_flight(&mut growing, &view.lives, numbers.len());

    let mut by_site = BTreeMap::<_, (u64, f64)>::new();
    for (stack, growth) in growing.iter().filter(|it| it.1.gains >= MIN_GAINS) {
        let sum = by_site.entry(sites.frames(*stack)[0]).or_default();
        *sum =
            (sum.0.saturating_add(growth.bytes), sum.1 + growth.bytes as f64 / growth.steps as f64);
    }
    let by_site: Vec<_> = by_site
        .into_iter()
        .map(|(site, it)| (site, (it.0, (it.1.round() as u64).max(1))))
        .collect();
    // An accelerator's allocator rounds each block up.
    let grain = if view.history.device.caches() { 512 } else { 1 };
    let rate = total(by_site.iter().map(|it| it.1.1.max(grain)));
    let holders = holders(view, sites);
    let mut leaks: Vec<_> = (by_site.into_iter())
        .map(|(frame, (bytes, bytes_per_step))| Leak {
            rank: 0,
            device_type: view.history.device.kind.name(),
            device_index: view.history.device.index,
            site: frame.map(|frame| sites.describe(frame)),
            bytes_per_step,
            bytes,
            steps_until_full: headroom.map(|room| room / rate.max(1)),
            holder: holders(frame).map(|it| it.description.to_owned()),
            keeps_graphs: holders(frame).is_some_and(|it| it.keeps_graphs),
        })
        .collect();
    leaks.sort_by_key(|it| Reverse(it.bytes_per_step));

    let steps = numbers.len() as u64;
    let how = match view.trace.capture() {
        Some(_) => "Record at least 6, as with --steps 6.",
        None => "Record at least 6, or start the job with `memgauge run`.",
    };
    let doubt = match steps {
        _ if view.history.event_count() == 0 => {
            Some("There is no history to find leaks in. Start the job with `memgauge run`.".to_owned())
        }
        0 => Some(format!("No steps were found, so nothing can be said of leaks. {how}")),
        1 | 2 => Some(format!("{} cannot show a leak. {how}", counted(steps, "step"))),
        _ if !has_stacks && leaks.is_empty() => Some(
            "With no stacks, a small leak cannot be told from the rest. Record with stacks=\"python\".".into(),
        ),
        3 if leaks.is_empty() && !growing.is_empty() => {
            Some(format!("Memory grew in steps 2 and 3, which is too few to tell a leak from a warm-up. {how}"))
        }
        _ if unsure && leaks.is_empty() => Some(
            "A few of a line's many blocks are still live, too few to tell a leak from work in flight. \
             Record for longer, or mark the steps with session.step().".into(),
        ),
        _ => None,
    };
    DeviceLeaks { leaks, steps, steps_inferred: view.marks.inferred, doubt }
}

/// Threads that each wait with a block in hand look like a leak, if the steps are only guessed. Their
/// stack frees most of its blocks, and gains in few of the steps. Says whether it dropped any.
fn drop_blocks_in_flight(
    growing: &mut Vec<(StackId, Growth)>,
    lives: &[Life],
    steps: usize,
) -> bool {
    let is_doubtful = |gains| (MIN_GAINS..MIN_DOUBTFUL_GAINS).contains(&gains) && 2 * gains < steps;
    let doubtful = growing.iter().filter(|(_, growth)| is_doubtful(growth.gains));
    // For each such stack, how many more of its blocks were freed than kept.
    let mut surplus: HashMap<_, i64> = doubtful.map(|&(stack, _)| (stack, 0)).collect();
    if surplus.is_empty() {
        return false;
    }
    for life in lives {
        surplus.entry(life.stack).and_modify(|it| *it += if life.until == NEVER { -1 } else { 1 });
    }
    let count = growing.len();
    growing.retain(|(stack, _)| surplus.get(stack).is_none_or(|&it| it <= 0));
    growing.len() < count
}

/// For a site, who holds its blocks. Those of a graph have no tensor that could be labelled.
fn holders<'a>(
    view: &'a View<'_>,
    sites: &mut Sites<'_>,
) -> impl Fn(Option<FrameId>) -> Option<RecordedHolder<'a>> + use<'a> {
    let by_number: HashMap<_, _> = view.trace.holders().map(|it| (it.number, it)).collect();
    let held = view.labels.iter().filter(|(label, _)| label.role == Role::Held);
    let by_site: HashMap<_, _> = held
        .filter_map(|(label, life)| {
            Some((sites.frames(life.stack)[0], *by_number.get(&*label.text)?))
        })
        .collect();
    let of_graphs = view.trace.holders().find(|it| it.keeps_graphs);
    move |site| by_site.get(&site).copied().or(of_graphs)
}

/// A stack's live bytes at the ends of the steps in which they change, by each step's place.
fn live_bytes(spans: &[Span], last: usize) -> Vec<(usize, u64)> {
    let mut changes = BTreeMap::from([(0, 0i128)]);
    for span in spans {
        *changes.entry(span.first).or_default() += i128::from(span.size);
        *changes.entry(span.after).or_default() -= i128::from(span.size);
    }
    let sums = changes.range(..=last).scan(0, |live, (&place, change)| {
        *live += change;
        Some((place, u64::try_from(*live).unwrap_or(u64::MAX)))
    });
    sums.collect()
}

/// How one stack's memory grows, if it does and is still doing so. `numbers` are the steps'.
fn growth(spans: &[Span], numbers: &[u64]) -> Option<Growth> {
    let last = numbers.len().checked_sub(1)?;
    let mut gains = BTreeMap::<usize, u64>::new();
    for span in spans.iter().filter(|it| it.first > 0 && it.after > last) {
        let gain = gains.entry(span.first).or_default();
        *gain = gain.saturating_add(span.size);
    }
    let [oldest, newest] = [spans.first()?, spans.last()?];
    if gains.len() < 2 && (newest.after <= last || newest.size <= oldest.size) {
        return None;
    }
    let live = live_bytes(spans, last);
    if gains.len() < 2 {
        let changes =
            live.windows(2).map(|pair| Some((pair[1].0, pair[1].1.checked_sub(pair[0].1)?)));
        gains = changes.collect::<Option<_>>()?;
        gains.retain(|_, bytes| *bytes > 0);
        (gains.len() >= MIN_DOUBTFUL_GAINS).then_some(())?;
    }

    let (&first, &latest) = (gains.keys().next()?, gains.keys().next_back()?);
    let before_first = &live[..live.partition_point(|&(place, _)| place < first)];
    let (&(_, base), &(_, at_end)) = (before_first.last()?, live.last()?);
    let bytes = total(gains.values().copied());
    // A ring of the latest few gains as much as it loses.
    let is_net = at_end.saturating_sub(base) >= bytes / 5 * 4;
    // A list that is emptied each epoch has been this full before.
    let was_released = before_first.iter().any(|&(_, live)| live.saturating_sub(base) > bytes / 2);
    // A cache stops growing when it is full, or slows down as it fills.
    let places: Vec<_> = gains.keys().collect();
    let longest_wait = places.windows(2).map(|it| it[1] - it[0]).max()?;
    let third = (last + 1 - first) / 3;
    let within = |range: std::ops::Range<usize>| total(gains.range(range).map(|it| *it.1));
    let slows = third > longest_wait.min(2)
        && within(last + 1 - third..last + 1) < within(first..first + third) / 3;
    let has_stopped = last - latest >= longest_wait.saturating_mul(2);

    // From the step of the first gain to that of the last, and one wait more.
    let span = numbers[latest].saturating_sub(numbers[first]);
    let wait = numbers[*places[1]].saturating_sub(numbers[first]);
    let steps = span.saturating_add(wait).max(1);
    let at_first =
        total(spans.iter().filter(|it| it.first == 0 && it.after > last).map(|it| it.size));
    let gains = gains.len() + usize::from(first == 1 && gains[&1] == at_first);
    (is_net && !was_released && !slows && !has_stopped).then_some(Growth { bytes, steps, gains })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: usize = 90;

    /// The bytes a step, where `block` gives for each step the size of a new block and its life.
    fn rate(block: impl Fn(usize) -> Option<(u64, usize)>) -> Option<u64> {
        let span = |first| {
            block(first).map(|(size, life)| Span { first, after: STEPS.min(first + life), size })
        };
        let spans: Vec<_> = (0..STEPS).filter_map(span).collect();
        let growth = growth(&spans, &(1..=STEPS as u64).collect::<Vec<_>>())?;
        (growth.gains >= MIN_GAINS).then_some(growth.bytes / growth.steps)
    }

    #[test]
    fn steady_periodic_late_and_replacing_growth_are_leaks() {
        assert_eq!(rate(|_| Some((4, STEPS))), Some(4));
        assert_eq!(rate(|step| (step % 20 == 7).then_some((200, STEPS))), Some(10));
        assert_eq!(rate(|step| (step > 70).then_some((8, STEPS))), Some(8));
        assert_eq!(rate(|step| Some((16 * (step as u64 + 1), 1))), Some(16));
    }

    #[test]
    fn rings_epochs_caches_and_ragged_batches_are_not() {
        assert_eq!(rate(|_| Some((4, 30))), None);
        assert_eq!(rate(|step| Some((4, 25 - step % 25))), None);
        assert_eq!(rate(|step| (step < 80).then_some((4, STEPS))), None);
        assert_eq!(
            rate(|step| (step < 12 || step.is_power_of_two() || step == 88).then_some((4, STEPS))),
            None
        );
        assert_eq!(rate(|step| Some((step as u64 * 37 % 101 + 1, 1))), None);
        assert_eq!(rate(|step| (step < 2).then_some((4, STEPS))), None);
    }
}
