//! The moment that a finding or a step is about.

use serde::Serialize;

use super::Scene;
use crate::site::Sites;
use crate::{Finding, FindingKind, Site};

/// Something to show.
#[derive(Debug, Clone, Copy)]
pub enum Target<'a> {
    /// A finding of this device, or of its rank.
    Finding(&'a Finding),
    /// The peak of the steps from one number to another.
    Steps(u64, u64),
}

/// Where it is.
#[derive(Debug, Clone, Serialize)]
pub struct Place {
    /// Its moment.
    pub moment: u64,
    /// The moments around it that are worth seeing, if not all are.
    pub range: Option<(u64, u64)>,
    /// A search that keeps its blocks, or nothing.
    pub search: String,
}

impl Scene<'_> {
    /// Where nothing better is known, it is the peak.
    pub fn locate(&self, target: Target<'_>) -> Place {
        let index = self.index;
        let mut place = Place { moment: index.peak, range: None, search: String::new() };
        let moment = match target {
            Target::Steps(first, last) => {
                let end_before = |step| {
                    index.steps[..index.steps.partition_point(|it| it.0 < step)]
                        .last()
                        .map_or(0, |it| it.1)
                };
                let (first, last) = (end_before(first), end_before(last.saturating_add(1)));
                let margin = last.saturating_sub(first).saturating_mul(2);
                place.range = (margin > 0)
                    .then(|| (first.saturating_sub(margin), last.saturating_add(margin)));
                self.highest(first, last.max(first)).map(|it| it.0)
            }
            Target::Finding(finding) => match finding.kind {
                FindingKind::Leak | FindingKind::Cycle => {
                    place.search = finding.site.as_ref().map(Site::place).unwrap_or_default();
                    finding.site.as_ref().and_then(|it| self.most_of(it))
                }
                FindingKind::Killed => Some(self.history.event_count()),
                FindingKind::HostGrowth => index.steps.last().map(|it| it.1),
                FindingKind::Truncated => self.history.stretches.last().map(|it| it.first_ordinal),
                FindingKind::GcStall => {
                    let longest = self.trace.gc_pauses.iter().max_by_key(|it| it.duration_us);
                    longest.map(|it| self.moment_at(it.start_us))
                }
                FindingKind::Retries => self.last_release(),
                FindingKind::Imbalance => None,
                _ => index.ooms.last().copied(),
            },
        };
        Place { moment: self.kept(moment.unwrap_or(place.moment)), ..place }
    }

    /// The last moment before the allocator last gave memory back, to take some more at once.
    fn last_release(&self) -> Option<u64> {
        let (stretch, levels) = self.history.stretches.last().zip(self.index.levels.last())?;
        let reserved = |count: usize| levels.at(&stretch.events, count).usage.reserved;
        let mut runs = levels.segment_rows.chunk_by(|a, b| a + 1 == *b);
        let retry = runs.rfind(|run| {
            let (first, last) = (run[0], run[run.len() - 1]);
            reserved(first + 1) < reserved(first) && reserved(last + 1) > reserved(last)
        });
        retry.map(|run| stretch.first_ordinal.saturating_add(run[0] as u64))
    }

    /// The moment at which a site holds most.
    fn most_of(&self, site: &Site) -> Option<u64> {
        let mut sites = Sites::new(self.trace, false);
        let is_its = |frame| {
            let frame = self.trace.stacks.frame(frame);
            frame.file == site.file && site.line.is_none_or(|it| it == frame.line)
        };
        let own =
            self.index.lives.iter().filter(|it| sites.frames(it.stack)[0].is_some_and(is_its));
        let mut changes: Vec<_> = own
            .flat_map(|it| [(it.from, i128::from(it.size)), (it.until, -i128::from(it.size))])
            .collect();
        changes.sort_unstable();
        let sums = changes.into_iter().scan(0, |sum, (moment, change)| {
            *sum += change;
            Some((*sum, moment))
        });
        sums.max().map(|it| it.1)
    }
}
