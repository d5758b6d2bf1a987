//! Records PyTorch's CUDA allocator through a trace tracker, a callback that PyTorch provides for
//! NCCL.
//!
//! A tracker gets every event, even while PyTorch's own history is off. It cannot be detached.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use memgauge_trace::{Action, Lane};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol};

use super::memory::{CheckedReader, MemoryReader};
use super::{imports, rtti, simulator, thread_exit};
use crate::dispatcher::{self, CudaEvent};
use crate::{ProofError, fault};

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

/// Whether a pool's id follows the leading fields. In older releases the time does.
///
/// The version string does not tell, because NVIDIA's containers are built from commits between
/// releases. The entry for a snapshot does tell: its pool is (0, 0), and a time is never 0. We take
/// a snapshot before we record.
static ENTRIES_HAVE_POOLS: OnceLock<bool> = OnceLock::new();

/// libstdc++'s `std::function`, here with no state.
#[repr(C)]
struct Function {
    state: [usize; 2],
    manager: extern "C" fn() -> bool,
    invoker: Invoker,
}

type Invoker = unsafe extern "C" fn(usize, *const Entry);

/// Copies and destroys the state, of which there is none.
extern "C" fn manage() -> bool {
    false
}

/// # Safety
/// `entry` must point to a whole `TraceEntry`.
unsafe extern "C" fn on_trace_entry(_: usize, entry: *const Entry) {
    // SAFETY: promised by the caller. At least one word follows the leading fields, and a second
    // does where there is a pool.
    unsafe {
        let rest = entry.add(1).cast::<u64>();
        match ENTRIES_HAVE_POOLS.get() {
            Some(true) => return report_event(&*entry, rest.cast::<[u64; 2]>().read()),
            None if ACTIONS.get((*entry).action as usize) == Some(&Action::Snapshot) => {
                _ = ENTRIES_HAVE_POOLS.set(rest.read() == 0);
            }
            _ => {}
        }
        report_event(&*entry, [0; 2]);
    }
}

/// An injected fault for tests: reads the entry as if `size` and `stream` had changed places.
unsafe extern "C" fn on_entry_with_swapped_fields(_: usize, entry: *const Entry) {
    // SAFETY: as for `on_trace_entry`.
    let entry = unsafe { &*entry };
    report_event(&Entry { size: entry.stream, stream: entry.size, ..*entry }, [0; 2]);
}

/// An injected fault for tests: reads another field as the pool.
unsafe extern "C" fn on_entry_with_wrong_pool(_: usize, entry: *const Entry) {
    // SAFETY: as for `on_trace_entry`.
    let entry = unsafe { &*entry };
    report_event(entry, [entry.address, 0]);
}

/// An injected fault for tests: loses the stream, which no self-test can notice.
unsafe extern "C" fn on_entry_without_stream(_: usize, entry: *const Entry) {
    // SAFETY: as for `on_trace_entry`.
    let entry = unsafe { &*entry };
    report_event(&Entry { stream: 0, ..*entry }, [0; 2]);
}

/// Runs under the allocator's lock, and nearly always without the GIL.
#[inline(always)]
fn report_event(entry: &Entry, pool: [u64; 2]) {
    let (Some(&action), Ok(index)) = (ACTIONS.get(entry.action as usize), entry.device.try_into())
    else {
        return;
    };
    if action == Action::FreeCompleted {
        simulator::block_freed(entry.address, entry.size);
    }
    let lane = Lane { stream: entry.stream, pool: pool.into() };
    let event = CudaEvent { index, action, address: entry.address, size: entry.size, lane };
    dispatcher::while_listening(|dispatcher| dispatcher.cuda_event(event));
}

/// Attaches our tracker, once. CUDA must be initialised: only the devices known by then get it.
///
/// This takes the allocator's locks, so the dispatcher's lock must not be held.
pub fn attach_cuda_tracker() -> Result<(), ProofError> {
    static ATTACHED: OnceLock<Result<(), ProofError>> = OnceLock::new();
    let attach = || {
        let (method, allocator) = find()?;
        thread_exit::register_without_loader_lock("libc10_cuda.so");
        let invoker: Invoker = match () {
            _ if fault::injected("entries") => on_entry_with_swapped_fields,
            _ if fault::injected("pools") => on_entry_with_wrong_pool,
            _ if fault::injected("streams") => on_entry_without_stream,
            _ => on_trace_entry,
        };
        let mut function = Function { state: [0; 2], manager: manage, invoker };
        // SAFETY: `find` has shown this to be a virtual method of this allocator. Its mangled name
        // says that it takes a `std::function` by value, which the ABI passes as a pointer. That
        // function takes a reference to an entry.
        unsafe {
            let method = std::mem::transmute::<usize, extern "C" fn(usize, &mut Function)>(method);
            method(allocator, &mut function);
        }
        Ok(())
    };
    ATTACHED.get_or_init(attach).clone()
}

/// Returns the addresses of the method `attachAllocatorTraceTracker` and of the allocator.
fn find() -> Result<(usize, usize), ProofError> {
    let memory = CheckedReader::new()?;
    let library =
        imports::find("libc10_cuda.so", &[]).provider.filter(|_| !fault::injected("tracker"));
    let (path, base) =
        library.ok_or(ProofError::new("this build has no libc10_cuda.so that can be used"))?;
    let allocator = imports::resolve(&path, ALLOCATOR).and_then(|at| memory.word(at, 0));
    let table = allocator.and_then(|it| memory.word(it, 0)).unwrap_or(0);
    if rtti::class_name(&memory, table).as_deref() != Some("NativeCachingAllocator") {
        return Err(ProofError::new("the job does not use PyTorch's caching allocator"));
    }

    let file = std::fs::read(OsStr::from_bytes(path.to_bytes()));
    let found = file.ok().and_then(|file| local_function(&file));
    let (offset, code) =
        found.ok_or(ProofError::new("libc10_cuda.so has no symbol for its trace trackers"))?;
    let method = base.wrapping_add(offset);
    // The file may have been replaced since it was loaded.
    let same_code = memory.bytes(method, code.len()) == Some(code);
    let is_virtual = (0..128).any(|slot| memory.word(table, slot * 8) == Some(method));
    match allocator {
        Some(allocator) if same_code && is_virtual => Ok((method, allocator)),
        _ => Err(ProofError::new("libc10_cuda.so is not laid out as expected")),
    }
}

/// The address and the code of [`ATTACH`]. It is not exported, so `dlsym` cannot find it.
fn local_function(file: &[u8]) -> Option<(usize, Vec<u8>)> {
    let elf = ElfFile64::<Endianness>::parse(file).ok()?;
    // A name with a dot is a fragment of the function, such as its cold part.
    let wanted = |name: &str| name.contains(ATTACH) && !name.contains('.');
    let symbol = elf.symbols().find(|it| it.name().is_ok_and(wanted))?;
    let section = elf.section_by_index(symbol.section_index()?).ok()?;
    let code = section.data_range(symbol.address(), symbol.size()).ok()??;
    Some((symbol.address() as usize, code.to_vec()))
}
