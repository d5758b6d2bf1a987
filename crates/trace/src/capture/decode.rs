use super::record::{Previous, action_of, tag};
use super::varint::{Cursor, unzigzag};
use super::{DeviceRecord, Position, Record, StepRecord};
use crate::{
    Action, Block, Call, CallFlags, Context, ContextId, Details, Device, DeviceKind, Event, Frame,
    FrameId, FrameKind, GcPause, Lane, LaneId, LayerId, Link, ModuleId, Outcome, Role, Root,
    Segment, ShapeId, StackId, StringId, Totals, Usage,
};

/// Decodes records from uncompressed bytes. It stops at the first record that is cut off or
/// malformed.
///
/// A later release may add tags, and codes within records. Unknown records are skipped. Where
/// skipping one would change the numbering of other records, its unknown code is read as a harmless
/// known one.
pub struct Decoder<'a> {
    cursor: Cursor<'a>,
    pub state: DecoderState,
}

/// What a [`Decoder`] needs in order to go on with the next record.
#[derive(Clone, Copy, Default)]
pub struct DecoderState {
    previous: Previous,
    /// Whether the selected device is of an unknown kind. The records of such a device are skipped.
    is_in_unknown_device: bool,
    /// Whether such a device was ever selected in this stretch.
    pub has_unknown_routes: bool,
}

/// Why some bytes give no record.
enum NoRecord {
    /// The bytes are cut off or invalid, so nothing after them can be trusted.
    Malformed,
    /// The bytes have a code from a later release.
    Unknown,
}

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::resume(bytes, DecoderState::default())
    }

    pub fn resume(bytes: &'a [u8], state: DecoderState) -> Self {
        Self { cursor: Cursor(bytes), state }
    }

    pub fn bytes_left(&self) -> usize {
        self.cursor.0.len()
    }

    /// The next record, if it is an event. A loop over this is much faster than one over all records.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        let before = (self.cursor, self.state.previous);
        let tag =
            self.cursor.byte().filter(|&tag| tag < tag::BEGIN && !self.state.is_in_unknown_device);
        let event = tag.and_then(|tag| self.event(tag));
        if event.is_none() {
            (self.cursor, self.state.previous) = before;
        }
        event
    }

    #[inline(always)]
    fn event(&mut self, tag: u8) -> Option<Event> {
        // An unknown action is read as an annotation, which changes no memory and keeps the count
        // of events right.
        let (action, has_details) =
            action_of(tag & tag::ACTION_MASK).unwrap_or((Action::Annotate, false));
        let Previous { address, size, time_us } = &mut self.state.previous;
        if tag & tag::SAME_BLOCK == 0 {
            *address = address.wrapping_add(unzigzag(self.cursor.varint()?));
            *size = self.cursor.varint()?;
        }
        let handle = if tag & tag::HAS_STACK == 0 { 0 } else { self.cursor.varint_as()? };
        let (stack, details) = if has_details {
            let shape = ShapeId(self.cursor.varint_as()?);
            (StackId::EMPTY, Details { context: ContextId(handle), shape })
        } else {
            (StackId(handle), Details::default())
        };
        if tag & tag::SAME_TIME == 0 {
            *time_us = time_us.wrapping_add(unzigzag(self.cursor.varint()?));
        }
        Some(Event { stack, details, time_us: *time_us, ..Event::new(action, *address, *size) })
    }

    fn non_event_record(&mut self, tag: u8, body: Cursor<'a>) -> Result<Record<'a>, NoRecord> {
        let is_known = has_known_codes(tag, Cursor(body.0)).ok_or(NoRecord::Malformed)?;
        match tag {
            tag::BEGIN => {
                (self.state.is_in_unknown_device, self.state.has_unknown_routes) = (false, false)
            }
            tag::SELECT => {
                self.state.is_in_unknown_device = !is_known;
                self.state.has_unknown_routes |= !is_known;
            }
            tag::BLOCK | tag::SEGMENT if self.state.is_in_unknown_device => {
                return Err(NoRecord::Unknown);
            }
            _ => {}
        }
        if is_known {
            self.parse_body(tag, body).ok_or(NoRecord::Malformed)
        } else {
            Err(NoRecord::Unknown)
        }
    }

    fn parse_body(&mut self, tag: u8, mut body: Cursor<'a>) -> Option<Record<'a>> {
        let lane = LaneId::default();
        Some(match tag {
            tag::BEGIN => {
                self.state.previous = Previous::default();
                let stretch = body.varint_as()?;
                Record::Begin { stretch, position: Position::from_word(body.varint()?) }
            }
            tag::STRING => Record::String(body.text()?),
            tag::FRAME => Record::Frame(Frame {
                kind: FrameKind::from_code(body.varint_as()?).unwrap_or(FrameKind::Native),
                file: StringId(body.varint_as()?),
                scope: StringId(body.varint_as()?),
                name: StringId(body.varint_as()?),
                line: body.varint_as()?,
            }),
            tag::STACK => Record::Stack(StackId(body.varint_as()?), FrameId(body.varint_as()?)),
            tag::SHAPE => Record::Shape(body.text()?),
            tag::LAYER => Record::Layer(LayerId(body.varint_as()?), ModuleId(body.varint_as()?)),
            tag::CONTEXT => Record::Context(Context {
                stack: StackId(body.varint_as()?),
                layer: LayerId(body.varint_as()?),
                builds_graph: body.varint()? & 1 != 0,
                forward_stack: StackId(body.varint_as()?),
                forward_layer: LayerId(body.varint_as()?),
            }),
            tag::MODULE => Record::Module(ModuleId(body.varint_as()?), body.text()?),
            tag::CALL => Record::Call(Call {
                number: body.varint()?,
                stack: StackId(body.varint_as()?),
                module: optional_module(&mut body)?,
                count: body.varint()?,
                flags: CallFlags(body.varint()? as u32),
            }),
            tag::CALL_FLAGS => Record::CallFlags(body.varint()?, CallFlags(body.varint()? as u32)),
            tag::TENSOR => Record::Tensor(
                device(body.varint_as()?)?,
                body.varint()?,
                optional_module(&mut body)?,
                ShapeId(body.varint_as()?),
            ),
            tag::KEEPER => Record::Keeper(
                device(body.varint_as()?)?,
                body.varint()?,
                Link::from_code(body.varint_as()?).unwrap_or(Link::Tensor),
                Root::from_code(body.varint_as()?).unwrap_or(Root::Variable),
                body.text()?,
            ),
            tag::DEVICE => Record::Device(DeviceRecord {
                device: device(body.varint_as()?)?,
                simulated: body.flag()?,
                totals: Totals { events: body.varint()?, peak: usage(&mut body)? },
                usage: usage(&mut body)?,
            }),
            tag::SELECT => Record::Select(
                device(body.varint_as()?)?,
                Lane { stream: body.varint()?, pool: (body.varint()?, body.varint()?) },
            ),
            tag::BLOCK => {
                let (address, size) = (body.varint()?, body.varint()?);
                let (stack, flags) = (StackId(body.varint_as()?), body.varint()?);
                let (inherited, pending_free) = (flags & 1 != 0, flags & 2 != 0);
                // In version 1, the record ends before these two numbers.
                let [context, shape] = [(); 2].map(|()| body.varint_as().unwrap_or(0));
                let details = Details { context: ContextId(context), shape: ShapeId(shape) };
                Record::Block(
                    address,
                    Block { size, stack, details, lane, inherited, pending_free },
                )
            }
            tag::SEGMENT => Record::Segment(
                body.varint()?,
                Segment { size: body.varint()?, lane, expandable: body.flag()? },
            ),
            tag::STAT => {
                let (owner, value) = (owner(&mut body)?, body.varint()?);
                Record::Stat(owner, body.text()?, value)
            }
            tag::FACT => {
                let owner = owner(&mut body)?;
                let text = body.text()?;
                let (key, value) = text.split_once('=').unwrap_or((text, ""));
                Record::Fact(owner, key, value)
            }
            tag::STEP => Record::Step(StepRecord {
                number: body.varint()?,
                time_us: body.varint()?,
                manual: body.flag()?,
            }),
            tag::GC_PAUSE => Record::GcPause(GcPause {
                start_us: body.varint()?,
                duration_us: body.varint()?,
                generation: body.varint_as()?,
                collected: body.varint()?,
                asked: body.flag()?,
            }),
            tag::COLLECTED => Record::Collected(device(body.varint_as()?)?, body.varint_as()?),
            tag::LABEL => Record::Label(
                device(body.varint_as()?)?,
                body.varint()?,
                Role::from_code(body.varint_as()?)?,
                body.text()?,
            ),
            tag::END => {
                Record::End(Outcome::from_code(body.varint_as()?).unwrap_or(Outcome::Unknown))
            }
            _ => return None,
        })
    }
}

impl<'a> Iterator for Decoder<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        loop {
            let tag = self.cursor.byte()?;
            if tag < tag::BEGIN {
                match self.event(tag)? {
                    _ if self.state.is_in_unknown_device => continue,
                    event => return Some(Record::Event(event)),
                }
            }
            let len = self.cursor.varint_as()?;
            let body = Cursor(self.cursor.take(len)?);
            match self.non_event_record(tag, body) {
                Ok(record) => return Some(record),
                Err(NoRecord::Malformed) => return None,
                Err(NoRecord::Unknown) => {}
            }
        }
    }
}

/// Whether a record's tag, device and role are all known. `None` if it is cut off before them.
fn has_known_codes(tag: u8, mut body: Cursor<'_>) -> Option<bool> {
    Some(match tag {
        tag::DEVICE | tag::SELECT | tag::COLLECTED | tag::TENSOR | tag::KEEPER => {
            device(body.varint_as()?).is_some()
        }
        tag::STAT | tag::FACT => {
            body.varint_as::<u16>()?.checked_sub(1).is_none_or(|it| device(it).is_some())
        }
        tag::LABEL => {
            let (device, _address, role) =
                (device(body.varint_as()?), body.varint()?, body.varint()?);
            device.is_some() && role.try_into().ok().and_then(Role::from_code).is_some()
        }
        _ => tag <= tag::LAST_KNOWN,
    })
}

fn device(code: u16) -> Option<Device> {
    let [kind, index] = code.to_be_bytes();
    Some(Device { kind: DeviceKind::from_code(kind)?, index })
}

/// Reads the owner of a statistic or a fact. `Some(None)` means the process.
fn owner(body: &mut Cursor<'_>) -> Option<Option<Device>> {
    body.varint_as::<u16>()?.checked_sub(1).map_or(Some(None), |code| device(code).map(Some))
}

fn optional_module(body: &mut Cursor<'_>) -> Option<Option<ModuleId>> {
    Some(u32::try_from(body.varint()?.wrapping_sub(1)).ok().map(ModuleId))
}

fn usage(body: &mut Cursor<'_>) -> Option<Usage> {
    Some(Usage { requested: body.varint()?, reserved: body.varint()? })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::{Encoder, MAX_RECORD_LEN};
    use super::*;

    /// Makes the record numbered `kind` from arbitrary numbers.
    fn record(kind: u8, [a, b, c]: [u64; 3]) -> Record<'static> {
        let device = Device { kind: DeviceKind::Npu, index: a as u8 };
        let (stack, lane, odd) = (StackId(c as u32), LaneId::default(), a % 2 == 1);
        let usage = Usage { requested: b, reserved: c };
        let details = Details { context: ContextId(a as u32), shape: ShapeId(b as u32 | 1) };
        let (layer, module) = (LayerId(b as u32), ModuleId(c as u32));
        let id = |number: u64| StringId(number as u32);
        match kind {
            0 => Record::Begin { stretch: a as u32, position: Position::from_word(b) },
            1 => Record::String("naïve.py"),
            2 => {
                let kind = FrameKind::Native;
                Record::Frame(Frame { kind, file: id(a), scope: id(b), name: id(c), line: 7 })
            }
            3 => Record::Stack(stack, FrameId(a as u32)),
            4 => {
                let totals = Totals { events: a, peak: Usage { requested: c, reserved: b } };
                Record::Device(DeviceRecord { device, simulated: odd, totals, usage })
            }
            5 => Record::Select(device, Lane { stream: a, pool: (b, c) }),
            6 => Record::Block(
                a,
                Block { size: b, stack, details, lane, inherited: odd, pending_free: !odd },
            ),
            7 => Record::Segment(a, Segment { size: b, lane, expandable: odd }),
            8 => Record::Stat(odd.then_some(device), "peak", b),
            9 => Record::Step(StepRecord { number: a, time_us: b, manual: odd }),
            10 => Record::GcPause(GcPause {
                start_us: a,
                duration_us: b,
                generation: 2,
                collected: c,
                asked: odd,
            }),
            11 => Record::End(Outcome::Raised),
            23 => Record::Collected(device, b as u8),
            24 => Record::Label(device, b, Role::Gradient, "Block"),
            22 => Record::Fact(odd.then_some(device), "key", "a=b"),
            25 => Record::Shape("int8 [3]"),
            26 => Record::Layer(layer, module),
            27 => Record::Context(Context {
                stack,
                layer,
                builds_graph: odd,
                forward_stack: StackId(a as u32),
                forward_layer: LayerId(c as u32),
            }),
            28 => Record::Module(module, "{}"),
            29 => {
                let (module, flags) = (odd.then_some(module), CallFlags(b as u32));
                Record::Call(Call { number: a, stack, module, count: c, flags })
            }
            30 => Record::CallFlags(a, CallFlags(b as u32)),
            31 => Record::Tensor(device, b, odd.then_some(module), details.shape),
            32 => Record::Keeper(device, b, Link::Graph, Root::Traceback, "loss"),
            33 | 34 => {
                let action = if kind == 33 { Action::Alloc } else { Action::Oom };
                Record::Event(Event { details, time_us: c, ..Event::new(action, a, b) })
            }
            _ => {
                let action = Action::from_code(kind - 12).unwrap();
                Record::Event(Event { stack, time_us: c, ..Event::new(action, a, b) })
            }
        }
    }

    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![0..2u64, any::<u64>()]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bytes_cut_anywhere_give_exactly_the_whole_records(
            seeds in prop::collection::vec((0..35u8, [number(), number(), number()]), 0..24)
        ) {
            let records: Vec<_> = seeds.into_iter().map(|(kind, n)| record(kind, n)).collect();
            let (mut encoder, mut bytes, mut ends) = (Encoder::default(), Vec::new(), Vec::new());
            for &record in &records {
                bytes.extend(encoder.encode(record));
                ends.push(bytes.len());
            }
            for cut in 0..=bytes.len() {
                let whole = ends.partition_point(|&end| end <= cut);
                prop_assert_eq!(Decoder::new(&bytes[..cut]).collect::<Vec<_>>(), &records[..whole]);
            }
        }
    }

    #[test]
    fn a_record_of_a_later_release_is_skipped() {
        let mut bytes = vec![0xf0, 2, 9, 9];
        bytes.extend(Encoder::default().encode(Record::End(Outcome::Finished)));
        assert_eq!(Decoder::new(&bytes).collect::<Vec<_>>(), [Record::End(Outcome::Finished)]);
    }

    #[test]
    fn codes_of_a_later_release_do_not_stop_the_decoding() {
        let (unknown_device, cpu) = ([0x80, 0x7e], Record::Select(Device::CPU, Lane::default()));
        let allocation = [Action::Alloc as u8 | tag::SAME_TIME, 2, 64];
        let parts: [&[u8]; 9] = [
            &[tag::LABEL, 4, 0, 8, 99, b'a'],
            &[tag::FRAME, 5, 99, 0, 0, 0, 7],
            &[tag::SELECT, 5, unknown_device[0], unknown_device[1], 0, 0, 0],
            &[tag::SEGMENT, 3, 0, 8, 0],
            &allocation,
            &[tag::SELECT, 4, 0, 0, 0, 0],
            &allocation,
            &[15 | tag::SAME_BLOCK | tag::SAME_TIME],
            &[tag::END, 1, 99],
        ];
        let bytes = parts.concat();
        let records: Vec<_> = Decoder::new(&bytes).collect();
        let [Record::Frame(frame), select, Record::Event(known), Record::Event(unknown), end] =
            records[..]
        else {
            panic!("{records:?}")
        };
        assert_eq!((frame.kind, frame.line, select), (FrameKind::Native, 7, cpu));
        // The skipped event has moved the address too.
        assert_eq!(
            (known.action, known.address, unknown.action),
            (Action::Alloc, 2, Action::Annotate)
        );
        assert_eq!(end, Record::End(Outcome::Unknown));
    }

    #[test]
    fn an_overlong_name_is_cut_between_characters() {
        let name = "€".repeat(5000);
        let bytes = Encoder::default().encode(Record::String(&name)).to_vec();
        assert!(bytes.len() <= MAX_RECORD_LEN);
        let Some(Record::String(kept)) = Decoder::new(&bytes).next() else { panic!("no name") };
        assert!(kept.len() > 8000 && name.starts_with(kept));
    }
}
