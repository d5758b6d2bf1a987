//! What the writer keeps count of for one device.

use memgauge_trace::capture::DeviceRecord;
use memgauge_trace::{Action, Device, Event, State, Totals, Usage, stat};

use super::ring;

const MAX_BACKLOG: usize = 8192;

pub struct Tracked {
    pub now: DeviceRecord,
    /// The stretches with the requested peak, the latest OOM and the reserved peak.
    pub landmarks: [Option<u32>; 3],
    step_peak: Usage,
    /// Behind by the events in `backlog`. See [`Self::state`].
    state: State,
    backlog: Vec<Event>,
}

impl Tracked {
    pub fn new(device: Device, simulated: bool, state: State, stretch: u32) -> Self {
        let usage = state.usage;
        Self {
            now: DeviceRecord {
                device,
                simulated,
                totals: Totals { events: 0, peak: usage },
                usage,
            },
            landmarks: [Some(stretch), None, Some(stretch)],
            step_peak: usage,
            state,
            backlog: Vec::new(),
        }
    }

    /// Goes on from `state` after a gap. That counts as an event, as it is by the count that a
    /// reader tells.
    pub fn skip_to(&mut self, state: State, stretch: u32) {
        self.count(state.usage, false, stretch);
        *self.state() = state;
    }

    #[inline]
    pub fn note(&mut self, event: Event, stretch: u32) {
        let mut usage = self.now.usage;
        usage.apply(self.now.device, event.action, event.size);
        self.count(usage, event.action == Action::Oom, stretch);

        // Nearly every free is completed by the very next event, which then says it all.
        self.backlog.pop_if(|last| {
            (last.action, event.action, last.address)
                == (Action::FreeRequested, Action::FreeCompleted, event.address)
        });
        self.backlog.push(event);
        ring::prefetch(self.backlog.as_ptr().wrapping_add(self.backlog.len() + 4).cast());
        if self.backlog.len() == MAX_BACKLOG {
            self.state();
        }
    }

    #[inline]
    fn count(&mut self, usage: Usage, failed: bool, stretch: u32) {
        let Totals { events, peak } = self.now.totals;
        let news = [usage.requested > peak.requested, failed, usage.reserved > peak.reserved];
        for (landmark, is_new) in self.landmarks.iter_mut().zip(news) {
            if is_new {
                *landmark = Some(stretch);
            }
        }
        self.now.usage = usage;
        self.now.totals = Totals { events: events + 1, peak: peak.max(usage) };
        self.step_peak = self.step_peak.max(usage);
    }

    /// What is live. The table of blocks is out of the cache by the next event, so it is brought up
    /// to date in batches, for which it is fetched once.
    #[inline(never)]
    pub fn state(&mut self) -> &mut State {
        self.backlog.drain(..).for_each(|event| self.state.apply(self.now.device, event));
        &mut self.state
    }

    /// Ends a step, and gives its statistics. The first covers everything so far, even if it
    /// supersedes inferred ones.
    pub fn end_step(&mut self, first: bool) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let DeviceRecord { device, totals, usage, .. } = self.now;
        let step_peak = std::mem::replace(&mut self.step_peak, usage);
        let peak = if first { totals.peak } else { step_peak };
        let reserved = [(stat::RESERVED, usage.reserved), (stat::PEAK_RESERVED, peak.reserved)];
        [
            (stat::EVENTS, totals.events),
            (stat::REQUESTED, usage.requested),
            (stat::PEAK_REQUESTED, peak.requested),
        ]
        .into_iter()
        .chain(reserved.into_iter().filter(move |_| device.caches()))
    }
}
