//! A rank whose peak is far above those of its peers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Detector;
use crate::index::job::{JobIndex, RankPeak};
use crate::index::peak_changes::{self, Change, Code};
use crate::index::site::Site;

/// A peak must exceed the median by a tenth, and by at least this many bytes.
const MIN_EXCESS: u64 = 1 << 20;

const MAX_SITES: usize = 3;

#[derive(Debug, Clone)]
pub struct Imbalance {
    pub rank: u32,
    pub peak_bytes: u64,
    pub peak_step: Option<u64>,
    pub median_rank: u32,
    pub excess_bytes: u64,
    pub pipeline_stage: Option<u32>,
    /// The sites that explain most of the excess.
    pub sites: Vec<Change>,
}

impl Detector for Imbalance {
    /// Pipeline stages differ by design, so a rank is compared only with those of its own stage.
    fn on_job(job: &JobIndex<'_>) -> Vec<Self> {
        let mut peers = BTreeMap::<_, Vec<_>>::new();
        for peak in &job.peaks {
            peers.entry((peak.pipeline_stage, peak.device_kind)).or_default().push(peak);
        }
        peers.into_values().filter_map(Self::among).collect()
    }

    fn kind(&self) -> &'static str {
        "imbalance"
    }

    fn bytes(&self) -> Option<u64> {
        Some(self.excess_bytes)
    }

    fn site(&self) -> Option<&Site> {
        self.sites.first()?.site.as_ref()
    }

    fn rank(&self) -> Option<u32> {
        Some(self.rank)
    }
}

impl Imbalance {
    fn among(mut peers: Vec<&RankPeak<'_>>) -> Option<Self> {
        peers.sort_by_key(|peak| (peak.bytes, Reverse(peak.rank)));
        let (highest, median) = (*peers.last()?, peers[(peers.len() - 1) / 2]);
        let excess = highest.bytes - median.bytes;
        if highest.rank == median.rank || excess < MIN_EXCESS.max(median.bytes / 10) {
            return None;
        }
        let mut sites = peak_changes::between(median.holders, highest.holders, Code::Same);
        sites.retain(|site| site.delta_bytes > 0 && site.delta_bytes.unsigned_abs() >= excess / 10);
        sites.truncate(MAX_SITES);
        Some(Self {
            rank: highest.rank,
            peak_bytes: highest.bytes,
            peak_step: highest.step,
            median_rank: median.rank,
            excess_bytes: excess,
            pipeline_stage: highest.pipeline_stage,
            sites,
        })
    }
}
