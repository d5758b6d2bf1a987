//! Writes a trace as the pickle that PyTorch's own viewers read.

mod history;
mod pickler;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use memgauge_trace::{Action, Block, DeviceTrace, Event, Segment, State, Trace, fact};
use pickler::Pickler;

/// The allocator rounds every block up to a multiple of this.
const GRAIN: u64 = 512;
/// Its segments for small blocks are this long.
const SMALL_SEGMENT: u64 = 2 << 20;

/// [`write`]s to a temporary name beside `path`, and renames that, so `path` is never half a file.
pub fn save(trace: &Trace, path: &Path) -> io::Result<()> {
    replace(path, |file| write(trace, file))
}

/// Has `write` fill a new file, which takes the place of `path` only once it is whole.
pub fn replace<E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&std::fs::File) -> Result<(), E>,
) -> Result<(), E> {
    // A device or a pipe must be written to, and not replaced.
    if path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()) {
        return write(&std::fs::File::create(path)?);
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    // Made as any file is, so that it gets the usual permissions.
    let file = tempfile::Builder::new()
        .prefix(".memgauge-")
        .make_in(folder, |it| std::fs::File::create_new(it))?;
    write(file.as_file())?;
    file.persist(path).map(drop).map_err(|failure| failure.error.into())
}

/// Writes the accelerators, or the CPU as device 0 where there is none.
pub fn write(trace: &Trace, out: impl Write) -> io::Result<()> {
    let kind = trace.devices.iter().map(|it| it.device.kind).max();
    let devices: Vec<&DeviceTrace> =
        trace.devices.iter().filter(|it| Some(it.device.kind) == kind).collect();
    let count = devices.iter().map(|it| usize::from(it.device.index) + 1).max().unwrap_or(0);
    let mut pickler = Pickler::new(BufWriter::with_capacity(1 << 16, out), &trace.stacks);

    let mut ends = Vec::new();
    pickler.dict(|out| {
        out.key("device_traces").list(0..count, |out, index| {
            let Some(history) = devices.iter().find(|it| usize::from(it.device.index) == index)
            else {
                return out.open_list().close();
            };
            let mut entries = out.open_list();
            let end =
                history::unbroken(history, |event| entries.push(|out| entry(out, trace, event)));
            entries.close();
            ends.push((history.device.index, end));
        });
        let segments = ends.iter().flat_map(|(index, end)| tiled(end).map(move |it| (*index, it)));
        out.key("segments")
            .list(segments, |out, (index, tiles)| segment(out, trace, index, &tiles));
        if let Some(settings) = trace.fact(None, fact::ALLOCATOR_SETTINGS) {
            out.key("allocator_settings")
                .dict(|out| out.key("PYTORCH_CUDA_ALLOC_CONF").text(settings));
        }
        if devices.iter().any(|it| it.simulated) {
            out.key(crate::words::Key::Simulated.text()).flag(true);
        }
        // Where each step ended, in the words that PyTorch has for that.
        let marks = trace
            .steps
            .end_times_us
            .values
            .iter()
            .flat_map(|&time| [("START", time), ("END", time)]);
        out.key("external_annotations").list(marks, |out, (stage, time_us)| {
            out.dict(|out| {
                out.key("name").word("Optimizer.step#step");
                out.key("stage").word(stage);
                out.key("device").int(devices.first().map_or(0, |it| it.device.index.into()));
                out.key("time_us").int(time_us);
            });
        });
    });
    pickler.finish()
}

fn entry(out: &mut Pickler<'_, impl Write>, trace: &Trace, event: Event) {
    let lane = trace.lanes.get(event.lane);
    let name = crate::words::ACTIONS.iter().find(|it| it.1 == event.action).map_or("", |it| it.0);
    out.dict(|out| {
        out.key("action").word(name);
        out.key(if event.action == Action::Oom { "device_free" } else { "addr" })
            .int(event.address);
        out.key("size").int(event.size);
        out.key("stream").int(lane.stream);
        if event.time_us > 0 {
            out.key("time_us").int(event.time_us);
        }
        if lane.pool != (0, 0) {
            out.key("pool_id").pair(lane.pool);
        }
        if event.action == Action::Annotate {
            out.key("user_metadata").word("");
        }
        out.key("frames").stack(event.stack);
    });
}

/// A segment, cut into live blocks and the gaps between them.
struct Tiles {
    address: u64,
    segment: Segment,
    /// The length of each, and the block if it is live.
    tiles: Vec<(u64, Option<Block>)>,
}

/// Viewers work out a block's address from the lengths before it, so blocks must tile a segment.
fn tiled(state: &State) -> impl Iterator<Item = Tiles> {
    let mut blocks: Vec<_> =
        state.blocks.iter().map(|(&address, &block)| (address, block)).collect();
    blocks.sort_unstable_by_key(|it| it.0);
    let mut blocks = blocks.into_iter().peekable();
    state.segments.iter().map(move |(address, segment)| {
        let (mut at, end) = (address, address.saturating_add(segment.size));
        let mut tiles = Vec::new();
        while let Some((start, block)) = blocks.next_if(|it| it.0 < end) {
            if start < at {
                continue;
            }
            let limit = blocks.peek().map_or(end, |next| next.0.min(end));
            let len = block
                .size
                .max(1)
                .checked_next_multiple_of(GRAIN)
                .unwrap_or(u64::MAX)
                .min(limit - start);
            tiles.extend([(start - at, None), (len, Some(block))]);
            at = start + len;
        }
        tiles.push((end - at, None));
        tiles.retain(|tile| tile.0 > 0);
        Tiles { address, segment, tiles }
    })
}

fn segment(out: &mut Pickler<'_, impl Write>, trace: &Trace, device: u8, it: &Tiles) {
    let lane = trace.lanes.get(it.segment.lane);
    let sum = |of: fn(u64, &Block) -> u64| {
        it.tiles
            .iter()
            .filter_map(|(len, block)| Some(of(*len, block.as_ref()?)))
            .fold(0, u64::saturating_add)
    };
    out.dict(|out| {
        out.key("device").int(device.into());
        out.key("address").int(it.address);
        out.key("total_size").int(it.segment.size);
        out.key("allocated_size").int(sum(|len, block| if block.pending_free { 0 } else { len }));
        out.key("active_size").int(sum(|len, _| len));
        out.key("requested_size").int(sum(|_, block| block.size));
        out.key("stream").int(lane.stream);
        out.key("segment_type").word(if it.segment.size <= SMALL_SEGMENT {
            "small"
        } else {
            "large"
        });
        out.key("segment_pool_id").pair(lane.pool);
        out.key("is_expandable").flag(it.segment.expandable);
        out.key("frames").stack(Default::default());
        let mut address = it.address;
        out.key("blocks").list(it.tiles.iter(), |out, &(len, block)| {
            out.dict(|out| {
                out.key("address").int(address);
                out.key("size").int(len);
                out.key("requested_size").int(block.map_or(0, |it| it.size));
                out.key("state").word(match block {
                    None => "inactive",
                    Some(block) if block.pending_free => "active_pending_free",
                    Some(_) => "active_allocated",
                });
                out.key("frames").stack(block.map(|it| it.stack).unwrap_or_default());
            });
            address += len;
        });
    });
}
