//! Which band of a stacked picture each block belongs to.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;
use memgauge_trace::FrameId;
use serde::{Deserialize, Serialize};

use crate::index::kinds::Kind;
use crate::index::lifetimes::Lifetime;
use crate::index::site::Sites;

/// More colours than this cannot be told apart. The last band holds the blocks that fit no other.
pub const BANDS: usize = 9;
pub const REST: u8 = BANDS as u8 - 1;

/// The order of the kinds from the bottom up. What lasts longest lies lowest.
const KINDS: [Kind; 8] = [
    Kind::BeforeRecording,
    Kind::Parameters,
    Kind::OptimizerState,
    Kind::Other,
    Kind::Communication,
    Kind::Gradients,
    Kind::Activations,
    Kind::Temporaries,
];

/// What divides the memory into bands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stacking {
    /// What the memory is for.
    Kind,
    /// The sites that hold most, with one band for all others.
    Site,
}

/// One entry of the legend.
#[derive(Debug, Clone, Serialize)]
pub struct Band {
    /// The name of its colour: a kind's, `site-0` and so on, or `rest`.
    pub color: String,
    /// The band's name.
    pub label: String,
    /// The function, if the band is a site.
    pub detail: Option<String>,
    /// Whether no block is ever in it.
    pub unused: bool,
}

/// How much one site holds, and for how long.
#[derive(Default)]
struct SiteUse {
    live: u64,
    /// The moment of the free and the size of each live block, the next free first.
    frees: BinaryHeap<Reverse<(u64, u64)>>,
    most: u64,
    at_peak: u64,
    bytes: f64,
    byte_moments: f64,
}

impl SiteUse {
    fn add(&mut self, block: &Lifetime, peak: u64, end: u64) {
        while let Some(&Reverse((until, size))) = self.frees.peek()
            && until <= block.from
        {
            self.live = self.live.saturating_sub(size);
            self.frees.pop();
        }
        self.frees.push(Reverse((block.until, block.size)));
        self.live = self.live.saturating_add(block.size);
        self.most = self.most.max(self.live);
        self.at_peak =
            self.at_peak.saturating_add(if block.is_live(peak) { block.size } else { 0 });
        self.bytes += block.size as f64;
        self.byte_moments +=
            block.size as f64 * block.until.min(end).saturating_sub(block.from) as f64;
    }
}

/// The sites that get a band of their own, from the bottom up. `site_of_block` is in the order of
/// `lifetimes`.
pub fn choose_sites(
    lifetimes: &[Lifetime],
    site_of_block: &[Option<FrameId>],
    peak: u64,
) -> Vec<FrameId> {
    let mut uses = HashMap::<_, SiteUse>::default();
    let end = lifetimes.last().map_or(0, |block| block.from).saturating_add(1);
    for (block, &site) in lifetimes.iter().zip(site_of_block) {
        if let Some(site) = site {
            uses.entry(site).or_default().add(block, peak, end);
        }
    }
    let mut chosen: Vec<_> = uses.into_iter().collect();
    chosen.sort_unstable_by_key(|(site, used)| {
        (Reverse(used.most.saturating_add(used.at_peak)), *site)
    });
    chosen.truncate(REST.into());
    chosen.sort_by_key(|(_, used)| Reverse((used.byte_moments / used.bytes) as u64));
    chosen.into_iter().map(|(site, _)| site).collect()
}

/// Gives each block's band under both stackings.
pub fn assign(
    chosen: &[FrameId],
    site_of_block: &[Option<FrameId>],
    kinds: &[Kind],
) -> Vec<[u8; 2]> {
    let band = |(&site, kind): (&Option<FrameId>, &Kind)| {
        [KINDS.iter().position(|it| it == kind), chosen.iter().position(|&it| Some(it) == site)]
            .map(|band| band.map_or(REST, |band| band as u8))
    };
    site_of_block.iter().zip(kinds).map(band).collect()
}

/// Gives the legend of each stacking.
pub fn legends(sites: &Sites<'_>, chosen: &[FrameId], bands: &[[u8; 2]]) -> [Vec<Band>; 2] {
    let mut unused = [true; BANDS];
    bands.iter().for_each(|it| unused[usize::from(it[0])] = false);

    let named = |color: &str, label: &str, unused| Band {
        color: color.into(),
        label: label.into(),
        detail: None,
        unused,
    };
    let of_kind =
        |(kind, unused): (Kind, bool)| named(kind.name(), &kind.name().replace('_', " "), unused);
    let of_site = |place: usize| {
        let site = chosen.get(place).map(|&frame| sites.describe(frame));
        let label = site.as_ref().map(|it| it.place()).unwrap_or_default();
        Band {
            unused: site.is_none(),
            detail: site.and_then(|it| it.function),
            ..named(&format!("site-{place}"), &label, false)
        }
    };
    let by_kind =
        KINDS.into_iter().zip(unused).map(of_kind).chain([named("rest", "not listed", true)]);
    let by_site = (0..REST.into()).map(of_site).chain([named("rest", "all else", false)]);
    [by_kind.collect(), by_site.collect()]
}
