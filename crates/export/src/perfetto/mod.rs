//! All ranks on one clock, for Perfetto.

mod protos;

use std::io::{self, Write};

use memgauge_analysis::explore::{Axis, Explorer, Scene, Stacking};
use memgauge_units::size;
use prost::Message;
use protos::{Argument, Counter, Event, Packet, Process, Trace, Track};

/// The samples of a counter, shared among the ranks. Each is the highest of its share of the events.
const SAMPLES: usize = 200_000;
const MIN_SAMPLES: usize = 2000;

/// The largest allocations are slices, in so many rows at most.
const ALLOCATIONS: usize = 2000;
const ROWS: usize = 32;

/// Writes a process for each trace that it is given.
pub struct Writer<W> {
    out: W,
    ranks: usize,
    tracks: u64,
    processes: i32,
}

impl<W: Write> Writer<W> {
    /// For so many ranks.
    pub fn new(out: W, ranks: usize) -> Self {
        Self { out, ranks: ranks.max(1), tracks: 0, processes: 0 }
    }

    /// Adds one.
    pub fn add(&mut self, name: &str, explorer: &Explorer) -> io::Result<()> {
        // Ranks on different machines may have the same true id.
        self.processes += 1;
        let process = Some(Process { pid: self.processes, name: name.into() });
        let process = self.track(Track { process, ..Track::default() })?;
        for scene in explorer.scenes() {
            self.counters(process, &scene)?;
            self.marks(process, &scene)?;
            self.allocations(process, &scene)?;
        }
        let pauses = explorer.trace().gc_pauses.iter().map(|it| {
            let name = format!("generation {}", it.generation);
            (
                it.start_us,
                it.start_us.saturating_add(it.duration_us),
                name,
                ("objects", it.collected),
            )
        });
        self.slices(process, "garbage collection".into(), pauses)
    }

    fn counters(&mut self, parent: u64, scene: &Scene<'_>) -> io::Result<()> {
        let (device, extent) = (scene.history.device, scene.extent(Axis::Events));
        let samples = (SAMPLES / self.ranks).max(MIN_SAMPLES).min(extent as usize);
        let window = scene.window(Axis::Events, (0.0, extent), samples, Stacking::Kind);
        let times = window.moments.iter().enumerate().map(|(column, moment)| {
            time_us(scene, moment.unwrap_or((extent * column as f64 / samples as f64) as u64))
        });
        let times: Vec<_> = times.collect();
        let totals = [("requested", &window.requested), ("reserved", &window.reserved)];
        let totals = totals
            .into_iter()
            .take(1 + usize::from(device.caches()))
            .map(|it| (it.0.to_owned(), it.1));
        let kinds = window
            .legend
            .iter()
            .zip(&window.bands)
            .map(|it| (format!("requested: {}", it.0.label), it.1));
        for (name, values) in totals.chain(kinds).filter(|it| it.1.iter().any(|&it| it > 0)) {
            let counter = Some(Counter { unit: protos::UNIT_BYTES });
            let track = self.track(Track {
                name: format!("{device} {name}"),
                parent,
                counter,
                ..Track::default()
            })?;
            for column in (0..values.len()).filter(|&it| it == 0 || values[it] != values[it - 1]) {
                let value = Some(values[column].try_into().unwrap_or(i64::MAX));
                self.event(
                    times[column],
                    Event { kind: protos::COUNTER, track, value, ..Event::default() },
                )?;
            }
        }
        Ok(())
    }

    fn marks(&mut self, parent: u64, scene: &Scene<'_>) -> io::Result<()> {
        let (device, time) = (scene.history.device, |moment| time_us(scene, moment));
        let starts = [0].into_iter().chain(scene.steps().iter().map(|it| it.1));
        let steps = starts.zip(scene.steps()).map(|(start, &(number, end))| {
            (
                time(start),
                time(end),
                format!("step {number}"),
                ("events", end.saturating_sub(start)),
            )
        });
        self.slices(parent, format!("{device} steps"), steps)?;
        let phases = scene.phases().map(|(name, first, last)| {
            (time(first), time(last), name.to_owned(), ("events", last.saturating_sub(first) + 1))
        });
        self.slices(parent, format!("{device} phases"), phases)?;
        if !scene.ooms().is_empty() {
            let track = self.track(Track {
                name: format!("{device} failures"),
                parent,
                ..Track::default()
            })?;
            for &moment in scene.ooms() {
                let event = Event {
                    kind: protos::INSTANT,
                    track,
                    name: "out of memory".into(),
                    ..Event::default()
                };
                self.event(time(moment), event)?;
            }
        }
        Ok(())
    }

    /// Slices on one track must not overlap. Perfetto shows tracks of one name as one.
    fn allocations(&mut self, parent: u64, scene: &Scene<'_>) -> io::Result<()> {
        let whole = (0, scene.history.event_count());
        let blocks = scene.allocations(
            Axis::Events,
            whole,
            Stacking::Kind,
            (ALLOCATIONS / self.ranks).max(100),
        );
        let mut rows: [Vec<(u64, u64, String, _)>; ROWS] = Default::default();
        for block in blocks {
            let [start, end] = [block.moment, block.to as u64].map(|it| time_us(scene, it));
            let place = block.site.map(|it| format!(" at {}", it.place())).unwrap_or_default();
            if let Some(row) =
                rows.iter_mut().find(|row| row.iter().all(|it| it.1 <= start || end <= it.0))
            {
                row.push((start, end, size::format(block.bytes) + &place, ("bytes", block.bytes)));
            }
        }
        rows.iter_mut().for_each(|row| row.sort());
        let name = format!("{} largest allocations", scene.history.device);
        rows.into_iter().try_for_each(|row| self.slices(parent, name.clone(), row.into_iter()))
    }

    /// Each has its two times, its name and one figure. With none there is no track.
    fn slices(
        &mut self,
        parent: u64,
        name: String,
        slices: impl Iterator<Item = (u64, u64, String, (&'static str, u64))>,
    ) -> io::Result<()> {
        let (mut slices, mut latest) = (slices.peekable(), 0);
        if slices.peek().is_none() {
            return Ok(());
        }
        let track = self.track(Track { name, parent, ..Track::default() })?;
        for (start, end, name, (key, value)) in slices {
            // A clock can be set back.
            let start = start.max(latest);
            latest = end.max(start);
            let arguments = vec![Argument { name: key.into(), value }];
            self.event(
                start,
                Event { kind: protos::SLICE_BEGIN, track, name, arguments, value: None },
            )?;
            self.event(latest, Event { kind: protos::SLICE_END, track, ..Event::default() })?;
        }
        Ok(())
    }

    fn track(&mut self, track: Track) -> io::Result<u64> {
        self.tracks += 1;
        let track = Some(Track { id: self.tracks, ..track });
        self.packet(Packet { track, ..Packet::default() }).map(|()| self.tracks)
    }

    fn event(&mut self, time_us: u64, event: Event) -> io::Result<()> {
        let time_ns = Some(time_us.saturating_mul(1000));
        self.packet(Packet { time_ns, event: Some(event), ..Packet::default() })
    }

    fn packet(&mut self, packet: Packet) -> io::Result<()> {
        self.out
            .write_all(&Trace { packet: Some(Packet { sequence: 1, ..packet }) }.encode_to_vec())
    }
}

/// Without a clock, each event takes a microsecond.
fn time_us(scene: &Scene<'_>, moment: u64) -> u64 {
    scene.time_us(moment).unwrap_or(moment)
}
