//! The moment that a finding or a step is about.

use serde::Serialize;

use super::Scene;
use crate::answers::report::Finding;
use crate::detect::Evidence;
use crate::index::site::{Site, Sites};

/// Something for the viewer to go to.
#[derive(Debug, Clone, Copy)]
pub enum Target<'a> {
    /// A finding of this device, or of its rank.
    Finding(&'a Finding),
    /// The peak of the steps from one number to another.
    Steps(u64, u64),
}

/// Where a target is in the history.
#[derive(Debug, Clone, Serialize)]
pub struct Place {
    /// The moment to select.
    pub moment: u64,
    /// The range of moments to zoom to, or `None` for the whole history.
    pub range: Option<(u64, u64)>,
    /// A search that selects the target's blocks. It may be empty.
    pub search: String,
}

impl Scene<'_> {
    /// Finds the moment of a target. If it has no moment of its own, this gives the peak.
    pub fn locate(&self, target: Target<'_>) -> Place {
        let index = self.index;
        let mut place = Place { moment: index.peak, range: None, search: String::new() };
        let moment = match target {
            Target::Steps(first, last) => {
                let end_before = |step| {
                    index.steps[..index.steps.partition_point(|end| end.number < step)]
                        .last()
                        .map_or(0, |end| end.moment)
                };
                let (first, last) = (end_before(first), end_before(last.saturating_add(1)));
                let margin = last.saturating_sub(first).saturating_mul(2);
                place.range = (margin > 0)
                    .then(|| (first.saturating_sub(margin), last.saturating_add(margin)));
                self.highest(first, last.max(first)).map(|highest| highest.moment)
            }
            Target::Finding(finding) => match *finding.evidence {
                Evidence::Leak(_) | Evidence::Cycle(_) => {
                    place.search = finding.site.as_ref().map(Site::place).unwrap_or_default();
                    finding.site.as_ref().and_then(|it| self.peak_of_site(it))
                }
                Evidence::Cause(ref cause) => {
                    place.search = cause.origin.as_ref().map(Site::place).unwrap_or_default();
                    None
                }
                Evidence::Imbalance(_) => {
                    place.search = finding.site.as_ref().map(Site::place).unwrap_or_default();
                    None
                }
                Evidence::Killed(_) => Some(self.history.event_count()),
                Evidence::HostGrowth(_) | Evidence::OutsideGrowth(_) => {
                    index.steps.last().map(|end| end.moment)
                }
                Evidence::Truncated(_) => self.history.stretches.last().map(|it| it.first_ordinal),
                Evidence::GcStall(_) => {
                    let longest = self.trace.gc_pauses.iter().max_by_key(|it| it.duration_us);
                    longest.map(|it| self.moment_at(it.start_us))
                }
                Evidence::Retries(_) => self.last_retry(),
                Evidence::OutOfMemory(_) => index.ooms.last().copied(),
                _ => None,
            },
        };
        Place { moment: self.kept(moment.unwrap_or(place.moment)), ..place }
    }

    /// The moment before the allocator's last retry, in which it released memory and at once took more.
    fn last_retry(&self) -> Option<u64> {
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
    fn peak_of_site(&self, site: &Site) -> Option<u64> {
        let sites = Sites::new(self.trace, false);
        let is_the_site = |frame| {
            let frame = self.trace.stacks.frame(frame);
            frame.file == site.file && site.line.is_none_or(|it| it == frame.line)
        };
        let own = self
            .index
            .lifetimes
            .iter()
            .filter(|it| sites.frames(it.stack).site.is_some_and(is_the_site));
        let mut changes: Vec<_> = own
            .flat_map(|it| [(it.from, i128::from(it.size)), (it.until, -i128::from(it.size))])
            .collect();
        changes.sort_unstable();
        let sums = changes.into_iter().scan(0, |sum, (moment, change)| {
            *sum += change;
            Some((*sum, moment))
        });
        sums.max().map(|(_, moment)| moment)
    }
}
