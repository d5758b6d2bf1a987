//! Hears PyTorch's CUDA allocator through the trace trackers that it keeps for NCCL's sake.
//!
//! A tracker gets every event, even while PyTorch's own history is off. It cannot be detached.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use memgauge_trace::{Action, Lane};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol};

use super::memory::{Checked, Memory};
use super::{imports, rtti};
use crate::hub::{self, CudaEvent};
use crate::{Doubt, fault};

/// The part of the mangled name that has stayed the same. `St8function` is libstdc++'s.
const ATTACH: &str = "22NativeCachingAllocator27attachAllocatorTraceTrackerESt8function";
const ALLOCATOR: &CStr = c"_ZN3c104cuda20CUDACachingAllocator9allocatorE";

/// In the order of `TraceEntry::Action`.
const ACTIONS: [Action; 10] = {
    use Action::*;
    [
        Alloc,
        FreeRequested,
        FreeCompleted,
        SegmentAlloc,
        SegmentFree,
        SegmentMap,
        SegmentUnmap,
        Snapshot,
        Oom,
        Annotate,
    ]
};

/// The leading fields of `TraceEntry`, which are the same from torch 2.4 on.
#[repr(C)]
struct Entry {
    action: u32,
    device: i8,
    address: u64,
    _context: [usize; 2],
    stream: u64,
    size: u64,
}

/// From torch 2.8 on.
#[repr(C)]
struct EntryWithPool(Entry, [u64; 2]);

/// libstdc++'s `std::function`, here with no state.
#[repr(C)]
struct Function<T> {
    state: [usize; 2],
    manager: extern "C" fn() -> bool,
    invoker: extern "C" fn(usize, &T),
}

/// Copies and destroys the state, of which there is none.
extern "C" fn manage() -> bool {
    false
}

extern "C" fn hear(_: usize, entry: &Entry) {
    tell(entry, [0; 2]);
}

extern "C" fn hear_with_pool(_: usize, entry: &EntryWithPool) {
    tell(&entry.0, entry.1);
}

/// As if two fields had changed places.
extern "C" fn mishear(_: usize, entry: &Entry) {
    tell(&Entry { size: entry.stream, stream: entry.size, ..*entry }, [0; 2]);
}

/// Runs under the allocator's lock, and nearly always without the GIL.
#[inline(always)]
fn tell(entry: &Entry, pool: [u64; 2]) {
    let (Some(&action), Ok(index)) = (ACTIONS.get(entry.action as usize), entry.device.try_into())
    else {
        return;
    };
    let lane = Lane { stream: entry.stream, pool: pool.into() };
    let event = CudaEvent { index, action, address: entry.address, size: entry.size, lane };
    super::autograd::prepare_thread();
    hub::while_listening(|hub| hub.cuda_event(event));
}

/// Attaches our tracker, once. CUDA must be initialised: only the devices known by then get it.
///
/// This takes the allocator's locks, so the hub's must not be held.
pub fn attach_cuda_tracker(entries_have_pools: bool) -> Result<(), Doubt> {
    static ATTACHED: OnceLock<Result<(), Doubt>> = OnceLock::new();
    let attach = || {
        let (method, allocator) = find()?;
        // SAFETY: `find` has shown this to be a virtual method of this allocator. By its name it takes
        // a `std::function` by value, which is passed as a pointer, of a reference to an entry.
        unsafe {
            match entries_have_pools {
                _ if fault::injected("entries") => call(method, allocator, mishear),
                true => call(method, allocator, hear_with_pool),
                false => call(method, allocator, hear),
            }
        }
        Ok(())
    };
    ATTACHED.get_or_init(attach).clone()
}

/// # Safety
/// `method` must be `attachAllocatorTraceTracker` of `allocator`, whose entries start with a `T`.
unsafe fn call<T>(method: usize, allocator: usize, invoker: extern "C" fn(usize, &T)) {
    let mut function = Function { state: [0; 2], manager: manage, invoker };
    // SAFETY: promised by the caller.
    unsafe {
        std::mem::transmute::<usize, extern "C" fn(usize, &mut Function<T>)>(method)(
            allocator,
            &mut function,
        )
    }
}

/// The method and its object.
fn find() -> Result<(usize, usize), Doubt> {
    let memory = Checked::new()?;
    let library =
        imports::find("libc10_cuda.so", &[]).provider.filter(|_| !fault::injected("tracker"));
    let (path, base) =
        library.ok_or(Doubt::new("this build has no libc10_cuda.so that can be used"))?;
    let allocator = imports::resolve(&path, ALLOCATOR).and_then(|at| memory.word(at, 0));
    let table = allocator.and_then(|it| memory.word(it, 0)).unwrap_or(0);
    if rtti::class_name(&memory, table).as_deref() != Some("NativeCachingAllocator") {
        return Err(Doubt::new("the job does not use PyTorch's caching allocator"));
    }

    let file = std::fs::read(OsStr::from_bytes(path.to_bytes()));
    let found = file.ok().and_then(|file| local_function(&file));
    let (offset, code) =
        found.ok_or(Doubt::new("libc10_cuda.so has no symbol for its trace trackers"))?;
    let method = base.wrapping_add(offset);
    // The file may have been replaced since it was loaded.
    let same_code = memory.bytes(method, code.len()) == Some(code);
    let is_virtual = (0..128).any(|slot| memory.word(table, slot * 8) == Some(method));
    match allocator {
        Some(allocator) if same_code && is_virtual => Ok((method, allocator)),
        _ => Err(Doubt::new("libc10_cuda.so is not laid out as expected")),
    }
}

/// The address and the code of [`ATTACH`]. It is not exported, so `dlsym` cannot find it.
fn local_function(file: &[u8]) -> Option<(usize, Vec<u8>)> {
    let elf = ElfFile64::<Endianness>::parse(file).ok()?;
    // A dot marks a fragment, such as the cold part.
    let wanted = |name: &str| name.contains(ATTACH) && !name.contains('.');
    let symbol = elf.symbols().find(|it| it.name().is_ok_and(wanted))?;
    let section = elf.section_by_index(symbol.section_index()?).ok()?;
    let code = section.data_range(symbol.address(), symbol.size()).ok()??;
    Some((symbol.address() as usize, code.to_vec()))
}
