//! Builds a trace from the objects that the pickle or JSON reader has put in the heap.

use std::collections::BTreeMap;

use memgauge_trace::{
    Block, Device, DeviceKind, DeviceTrace, Events, Lane, Segment, StackId, Steps, Trace, fact,
    stat,
};

use crate::Error;
use crate::heap::{Heap, List};
use crate::history::{self, Dump};
use crate::keys::Key;
use crate::value::{Kind, Value};

pub fn trace(heap: Heap, root: Value) -> Result<Trace, Error> {
    let budget = heap.object_count().saturating_mul(4).saturating_add(1 << 20);
    let mut reader = Reader { heap, budget };
    let (segments, traces) = reader.top_level(root)?;
    let mut dumps = BTreeMap::new();
    for segment in reader.list(segments, Key::Segments)? {
        reader.segment(segment, &mut dumps)?;
    }
    reader.traces(traces, &mut dumps)?;

    let kind = reader.device_kind(root, &dumps);
    let simulated = reader.heap.as_int(reader.heap.get(root, Key::Simulated)) == Some(1);
    let step_ends = reader.step_ends(root);
    if step_ends.len().saturating_mul(dumps.len()) > 1 << 24 {
        return Err(Error::Limit(
            "it has more than 16 million steps, counted once for each device",
        ));
    }
    let devices: Vec<_> = dumps
        .into_iter()
        .map(|(index, dump)| DeviceTrace {
            simulated,
            ..history::rewind(Device { kind, index }, dump)
        })
        .collect();
    let mut steps = Steps::default();
    for (number, end_us) in (1..).zip(step_ends) {
        steps.push(number, end_us);
        for history in &devices {
            let times = history.stretches[0].events.times_us();
            if times.last().is_some_and(|&time| time > 0) {
                let events = times.partition_point(|&time| time <= end_us);
                steps.set(Some(history.device), stat::EVENTS, events as u64);
            }
        }
    }
    let heap = reader.heap;
    let settings = heap.as_bytes(heap.get(heap.get(root, Key::AllocatorSettings), Key::AllocConf));
    let settings = settings.map(|text| String::from_utf8_lossy(text).into_owned());
    let facts = settings
        .map(|text| ((None, fact::ALLOCATOR_SETTINGS.to_owned()), text))
        .into_iter()
        .collect();
    Ok(Trace { stacks: heap.stacks, lanes: heap.lanes, devices, steps, facts, ..Trace::default() })
}

struct Reader {
    heap: Heap,
    /// How many more list items may be visited. This needs a limit, because a pickle can refer to
    /// one list a million times.
    budget: usize,
}

impl Reader {
    /// Returns the list of segments and the list of device traces. The oldest snapshots are just a
    /// list of segments.
    fn top_level(&self, root: Value) -> Result<(Value, Value), Error> {
        let has = |dict, key| self.heap.get(dict, key) != Value::NONE;
        if has(root, Key::Segments) || has(root, Key::DeviceTraces) {
            return Ok((
                self.heap.get(root, Key::Segments),
                self.heap.get(root, Key::DeviceTraces),
            ));
        }
        match self.heap.items(root) {
            Some(items) if items.first().is_none_or(|&first| has(first, Key::TotalSize)) => {
                Ok((root, Value::NONE))
            }
            _ => Err(Error::NotASnapshot),
        }
    }

    /// Returns the items of `list`, or none if it is absent. `key` names the list in errors.
    fn list(&mut self, list: Value, key: Key) -> Result<Vec<Value>, Error> {
        if list.is(Kind::None) {
            return Ok(Vec::new());
        }
        let items = self.heap.items(list).map(|items| items.into_owned());
        let items =
            items.ok_or_else(|| Error::Malformed(format!("'{}' is not a list", key.text())))?;
        let cost = |item| self.heap.entries(item).map_or(0, <[Value]>::len) / 64 + 1;
        let left = self.budget.checked_sub(items.iter().map(|&item| cost(item)).sum());
        self.budget = left.ok_or(Error::Limit("it refers to the same objects over and over"))?;
        Ok(items)
    }

    fn size(&self, dict: Value, key: Key, owner: &str) -> Result<u64, Error> {
        self.heap.as_size(self.heap.get(dict, key)).ok_or_else(|| invalid(owner, key))
    }

    fn stack(&mut self, dict: Value, owner: &str) -> Result<StackId, Error> {
        self.heap
            .as_stack(self.heap.get(dict, Key::Frames))
            .ok_or_else(|| invalid(owner, Key::Frames))
    }

    fn segment(&mut self, segment: Value, dumps: &mut BTreeMap<u8, Dump>) -> Result<(), Error> {
        const OWNER: &str = "a segment";
        let int = |key| self.heap.as_int(self.heap.get(segment, key));
        let index =
            u8::try_from(int(Key::Device).unwrap_or(0)).map_err(|_| invalid(OWNER, Key::Device))?;
        let mut address = int(Key::Address).ok_or_else(|| invalid(OWNER, Key::Address))?;
        let expandable = int(Key::IsExpandable) == Some(1);
        let pool = self.heap.as_pool(self.heap.get(segment, Key::SegmentPoolId));
        let lane = Lane { stream: int(Key::Stream).unwrap_or(0), pool };
        let lane = self.heap.lanes.intern(lane);
        let size = self.size(segment, Key::TotalSize, OWNER)?;

        let dump = dumps.entry(index).or_default();
        dump.state.usage.reserved = dump.state.usage.reserved.saturating_add(size);
        dump.state.segments.insert(address, Segment { size, lane, expandable });
        if !expandable && self.stack(segment, OWNER)? != StackId::EMPTY {
            dump.segments_with_stacks.insert(address);
        }
        for block in self.list(self.heap.get(segment, Key::Blocks), Key::Blocks)? {
            let size = self.size(block, Key::Size, "a block")?;
            if let Some(live) = self.live_block(block, size)? {
                dump.state.blocks.insert(address, Block { lane, ..live });
            }
            // PyTorch 2.0 records no address for a block. Blocks fill their segment without gaps,
            // so each one starts where the previous one ends.
            address = address.wrapping_add(size);
        }
        Ok(())
    }

    fn live_block(&mut self, block: Value, size: u64) -> Result<Option<Block>, Error> {
        const OWNER: &str = "a block";
        let state = self.heap.as_bytes(self.heap.get(block, Key::State));
        let pending_free = match state.ok_or_else(|| invalid(OWNER, Key::State))? {
            b"active_allocated" => false,
            state if state.starts_with(b"active") => true,
            _ => return Ok(None),
        };
        // PyTorch 2.0 keeps a block's stack in a list of its owners, the latest first.
        let owner = self.list(self.heap.get(block, Key::History), Key::History)?.first().copied();
        let size = self
            .size(block, Key::RequestedSize, OWNER)
            .or_else(|_| self.size(owner.unwrap_or(Value::NONE), Key::RealSize, OWNER))
            .unwrap_or(size);
        let stack = self.stack(owner.unwrap_or(block), OWNER)?;
        let (details, lane) = Default::default();
        Ok(Some(Block { size, stack, details, lane, inherited: true, pending_free }))
    }

    fn traces(&mut self, traces: Value, dumps: &mut BTreeMap<u8, Dump>) -> Result<(), Error> {
        let mut traces: Vec<_> =
            self.list(traces, Key::DeviceTraces)?.into_iter().enumerate().collect();
        traces.retain(|(_, trace)| !trace.is(Kind::EmptyList));
        let has_one_device = traces.len() == 1;
        for (index, trace) in traces {
            let index =
                u8::try_from(index).map_err(|_| Error::Limit("it has more than 256 devices"))?;
            let events = match self.heap.as_list(trace) {
                // Most files have one device. Its events are then all the events in the heap, so
                // they can be moved without a copy.
                Some(List::Events(rows))
                    if has_one_device && rows.len() == self.heap.events.len() =>
                {
                    std::mem::take(self.heap.events.columns())
                }
                _ => self.collect_events(index, trace)?,
            };
            if !events.is_empty() {
                dumps.entry(index).or_default().events = events;
            }
        }
        Ok(())
    }

    fn collect_events(&mut self, device: u8, trace: Value) -> Result<Events, Error> {
        let entries = self.list(trace, Key::DeviceTraces)?.into_iter().enumerate();
        entries
            .filter_map(|(position, entry)| {
                let event = self.heap.as_event(entry).transpose()?;
                Some(event.map_err(|key| {
                    invalid(&format!("entry {position} of device {device}'s trace"), key)
                }))
            })
            .collect()
    }

    /// A snapshot does not name its device type, so the type is inferred from stream ids, file
    /// names and the fields that each backend omits.
    fn device_kind(&self, root: Value, dumps: &BTreeMap<u8, Dump>) -> DeviceKind {
        let mentions = |text: &str| self.heap.stacks.strings().any(|name| name.contains(text));
        let lanes = || {
            dumps
                .values()
                .flat_map(|dump| dump.state.segments.iter())
                .map(|(_, segment)| segment.lane)
        };
        // CUDA's default stream is 0. Other backends record a pointer even for the default stream.
        let never_stream_zero =
            lanes().next().is_some() && lanes().all(|lane| self.heap.lanes.get(lane).stream != 0);
        let has_settings = self.heap.get(root, Key::AllocatorSettings) != Value::NONE;
        let has_times = dumps.values().any(|dump| dump.events.times_us().iter().any(|&it| it > 0));
        if !has_settings && !has_times && (never_stream_zero || mentions("/torch_npu/")) {
            DeviceKind::Npu
        } else if never_stream_zero && (mentions("c10::xpu::") || mentions("/torch/xpu/")) {
            DeviceKind::Xpu
        } else {
            DeviceKind::Cuda
        }
    }

    /// Returns the time at which each optimizer step ended. Nested steps count as one.
    fn step_ends(&self, root: Value) -> Vec<u64> {
        let heap = &self.heap;
        let annotations = heap.items(heap.get(root, Key::ExternalAnnotations)).unwrap_or_default();
        let (mut ends, mut depth) = (Vec::new(), 0usize);
        for &annotation in annotations.iter() {
            let text = |key| heap.as_bytes(heap.get(annotation, key)).unwrap_or_default();
            if !text(Key::Name).starts_with(b"Optimizer.step#") {
                continue;
            }
            if text(Key::Stage) == b"START" {
                depth += 1;
                continue;
            }
            depth = depth.saturating_sub(1);
            if depth == 0 {
                ends.push(heap.as_int(heap.get(annotation, Key::TimeUs)).unwrap_or(0));
            }
        }
        ends
    }
}

fn invalid(owner: &str, key: Key) -> Error {
    Error::Malformed(format!("{owner} has no valid '{}'", key.text()))
}
