//! Which band of a stacked picture each block belongs to.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;
use memgauge_trace::Trace;
use serde::{Deserialize, Serialize};

use crate::Kind;
use crate::lives::Life;
use crate::site::Sites;

/// No more colours can be told apart. The last band is for all that has no other.
pub const BANDS: usize = 9;
pub const REST: u8 = BANDS as u8 - 1;

/// From the bottom up: what lasts longest lies lowest.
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

/// What the bands are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stacking {
    /// What the memory is for.
    Kind,
    /// The sites that hold most, and all others.
    Site,
}

/// One band.
#[derive(Debug, Clone, Serialize)]
pub struct Band {
    /// The name of its colour: a kind's, `site-0` and so on, or `rest`.
    pub color: String,
    /// Its name.
    pub label: String,
    /// A site's function.
    pub detail: Option<String>,
    /// Whether no block is ever in it.
    pub unused: bool,
}

#[derive(Default)]
struct Tally {
    live: u64,
    deaths: BinaryHeap<Reverse<(u64, u64)>>,
    most: u64,
    at_peak: u64,
    /// Bytes, and bytes times moments.
    sums: (f64, f64),
}

impl Tally {
    fn add(&mut self, life: &Life, peak: u64, end: u64) {
        while let Some(Reverse((_, size))) =
            self.deaths.peek().copied().filter(|it| it.0.0 <= life.from)
        {
            self.live = self.live.saturating_sub(size);
            self.deaths.pop();
        }
        self.deaths.push(Reverse((life.until, life.size)));
        self.live = self.live.saturating_add(life.size);
        self.most = self.most.max(self.live);
        self.at_peak = self.at_peak.saturating_add(if life.is_live(peak) { life.size } else { 0 });
        self.sums.0 += life.size as f64;
        self.sums.1 += life.size as f64 * life.until.min(end).saturating_sub(life.from) as f64;
    }
}

/// Each life's band in both stackings, and their legends.
pub fn assign(
    trace: &Trace,
    lives: &[Life],
    kinds: &[Kind],
    peak: u64,
) -> (Vec<[u8; 2]>, [Vec<Band>; 2]) {
    let (mut sites, mut tallies) = (Sites::new(trace, false), HashMap::<_, Tally>::default());
    let end = lives.last().map_or(0, |it| it.from).saturating_add(1);
    for life in lives {
        if let Some(site) = sites.frames(life.stack)[0] {
            tallies.entry(site).or_default().add(life, peak, end);
        }
    }
    let mut chosen: Vec<_> = tallies.into_iter().collect();
    chosen.sort_unstable_by_key(|(site, it)| (Reverse(it.most.saturating_add(it.at_peak)), *site));
    chosen.truncate(REST.into());
    chosen.sort_by_key(|(_, it)| Reverse((it.sums.1 / it.sums.0) as u64));

    let band = |(life, kind): (&Life, &Kind)| {
        let site = sites.frames(life.stack)[0];
        [KINDS.iter().position(|it| it == kind), chosen.iter().position(|it| Some(it.0) == site)]
            .map(|it| it.map_or(REST, |it| it as u8))
    };
    let bands: Vec<_> = lives.iter().zip(kinds).map(band).collect();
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
        let site = chosen.get(place).map(|it| sites.describe(it.0));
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
    (bands, [by_kind.collect(), by_site.collect()])
}
