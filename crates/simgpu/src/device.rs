//! Devices, their properties and their contexts.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::errors::{fail, unsupported};
use crate::ffi::{Fields, INVALID_DEVICE, NO_DEVICE, NOT_SUPPORTED, Out, SUCCESS, Status};
use crate::lookup;
use crate::profile::{PROFILE, visible_devices};

/// This is newer than any runtime, so that no runtime asks for a newer driver.
pub const DRIVER_VERSION: c_int = 13_090;

const SHARED_PER_BLOCK: u64 = 48 << 10;
const RESERVED_SHARED: u64 = 1 << 10;
const REGISTERS: u64 = 64 << 10;

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// A bit for each device on which real CUDA would have made a context by now.
static CONTEXTS: AtomicU32 = AtomicU32::new(0);

/// Returns the calling thread's device, and marks that device as having a context.
pub fn current() -> usize {
    let device = CURRENT.get();
    if CONTEXTS.load(Relaxed) & 1 << device == 0 {
        CONTEXTS.fetch_or(1 << device, Relaxed);
    }
    device
}

pub fn with_valid_device(device: c_int, work: impl FnOnce(usize) -> Status) -> Status {
    match usize::try_from(device) {
        Ok(device) if device < visible_devices() => work(device),
        _ => fail(INVALID_DEVICE),
    }
}

/// Returns the value of a `cudaDeviceAttr` or `CUdevice_attribute`. Any attribute that is not
/// listed is 0, which means that the device lacks the feature.
fn attribute(attribute: c_int, device: usize) -> u64 {
    let gpu = &*PROFILE;
    match attribute {
        1..=3 => 1024,             // threads in a block, and in x and y
        4 => 64,                   // in z
        5 | 11 => i32::MAX as u64, // blocks in a grid's x; pitch
        6 | 7 => 65_535,           // in y and z
        8 => SHARED_PER_BLOCK,
        9 => 64 << 10, // constant memory
        10 => 32,      // warp size
        12 | 82 => REGISTERS,
        13 | 36 => 1_500_000, // clock rates in kHz
        14 => 512,            // texture alignment
        16 => gpu.processors,
        18 => gpu.integrated,
        33 => device as u64 + 1, // PCI bus
        37 => 5120,              // memory bus width
        38 => gpu.l2_cache,
        39 => gpu.threads_per_processor,
        75 => gpu.major,
        76 => gpu.minor,
        81 => gpu.shared_per_processor,
        97 => gpu.shared_per_processor.saturating_sub(RESERVED_SHARED),
        106 => gpu.blocks_per_processor,
        111 => RESERVED_SHARED,
        // Mapped host memory, concurrent kernels, unified addressing, stream priorities,
        // cooperative launches, registered host memory and virtual memory management.
        19 | 31 | 41 | 78 | 95 | 99 | 102 => 1,
        120 => u64::from(gpu.major >= 9), // cluster launches
        _ => 0,
    }
}

/// Writes a `cudaDeviceProp` in the layout of CUDA 12 or CUDA 13.
fn properties(out: Out<u8>, device: usize, cuda_13: bool) -> Status {
    // Each entry is the offset in CUDA 12, the offset in CUDA 13 and the attribute's number.
    const INTS: [(usize, usize, c_int); 24] = [
        (304, 304, 12),
        (308, 308, 10),
        (320, 320, 1),
        (324, 324, 2),
        (328, 328, 3),
        (332, 332, 4),
        (336, 336, 5),
        (340, 340, 6),
        (344, 344, 7),
        (360, 360, 75),
        (364, 364, 76),
        (388, 384, 16),
        (396, 388, 18),
        (400, 392, 19),
        (576, 560, 31),
        (584, 568, 33),
        (604, 588, 41),
        (612, 592, 37),
        (616, 596, 38),
        (624, 604, 39),
        (628, 608, 78),
        (648, 632, 82),
        (688, 668, 95),
        (712, 688, 106),
    ];
    const SIZES: [(usize, usize, c_int); 7] = [
        (296, 296, 8),
        (312, 312, 11),
        (352, 352, 9),
        (368, 368, 14),
        (640, 624, 81),
        (696, 672, 97),
        (720, 696, 111),
    ];
    let mut fields = Fields::zeroed(if cuda_13 { 1008 } else { 1032 });
    let name = PROFILE.name.as_bytes();
    fields
        .bytes(0, &name[..name.len().min(255)])
        .bytes(256, &uuid(device))
        .size(288, PROFILE.capacity);
    for (old, new, which) in INTS {
        fields.int(if cuda_13 { new } else { old }, attribute(which, device));
    }
    for (old, new, which) in SIZES {
        fields.size(if cuda_13 { new } else { old }, attribute(which, device));
    }
    out.put_all(&fields.0)
}

pub fn uuid(device: usize) -> [u8; 16] {
    let mut uuid = *b"memgauge-simgpu\0";
    uuid[15] = device as u8;
    uuid
}

/// A context's handle is its device's index plus one.
fn context(device: usize) -> usize {
    device + 1
}

entry_points! {
    fn cudaGetDeviceCount(out: Out<c_int>) {
        out.put(visible_devices() as c_int);
        if visible_devices() == 0 { fail(NO_DEVICE) } else { SUCCESS }
    }

    fn cuDeviceGetCount(out: Out<c_int>) {
        out.put(visible_devices() as c_int)
    }

    fn cudaGetDevice(out: Out<c_int>) {
        out.put(CURRENT.get() as c_int)
    }

    fn cuCtxGetDevice(out: Out<c_int>) {
        cudaGetDevice(out)
    }

    fn cudaSetDevice(device: c_int) {
        with_valid_device(device, |device| {
            CURRENT.set(device);
            current();
            SUCCESS
        })
    }

    fn cuDeviceGet(out: Out<c_int>, device: c_int) {
        with_valid_device(device, |_| out.put(device))
    }

    /// CUDA 12's headers turn this name into `cudaGetDeviceProperties_v2`, so only CUDA 11 and 13
    /// call it.
    fn cudaGetDeviceProperties(out: Out<u8>, device: c_int) {
        if lookup::runtime_version() < 13_000 {
            return unsupported("cudaGetDeviceProperties of CUDA 11", NOT_SUPPORTED);
        }
        with_valid_device(device, |device| properties(out, device, true))
    }

    fn cudaGetDeviceProperties_v2(out: Out<u8>, device: c_int) {
        with_valid_device(device, |device| properties(out, device, false))
    }

    fn cudaDeviceGetAttribute(out: Out<c_int>, which: c_int, device: c_int) {
        with_valid_device(device, |device| out.put(attribute(which, device) as c_int))
    }

    fn cuDeviceGetAttribute(out: Out<c_int>, which: c_int, device: c_int) {
        cudaDeviceGetAttribute(out, which, device)
    }

    fn cudaDeviceGetPCIBusId(out: Out<u8>, len: c_int, device: c_int) {
        out.put_text(&format!("0000:{:02x}:00.0", device + 1), len.max(0) as usize)
    }

    fn cudaDeviceCanAccessPeer(out: Out<c_int>, device: c_int, peer: c_int) {
        out.put((device != peer).into())
    }

    fn cudaDeviceGetLimit(out: Out<u64>) {
        crate::driver::cuCtxGetLimit(out)
    }

    fn cudaDriverGetVersion(out: Out<c_int>) {
        out.put(DRIVER_VERSION)
    }

    fn cuDriverGetVersion(out: Out<c_int>) {
        out.put(DRIVER_VERSION)
    }

    fn cudaRuntimeGetVersion(out: Out<c_int>) {
        out.put(lookup::runtime_version())
    }

    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Out<c_uint>, active: Out<c_int>) {
        flags.put(0);
        with_valid_device(device, |device| {
            active.put((CONTEXTS.load(Relaxed) >> device & 1) as c_int)
        })
    }

    fn cuDevicePrimaryCtxRetain(out: Out<usize>, device: c_int) {
        with_valid_device(device, |device| {
            CONTEXTS.fetch_or(1 << device, Relaxed);
            out.put(context(device))
        })
    }

    fn cuCtxGetCurrent(out: Out<usize>) {
        let device = CURRENT.get();
        out.put(if CONTEXTS.load(Relaxed) >> device & 1 == 1 { context(device) } else { 0 })
    }

    fn cuCtxSetCurrent(context: usize) {
        context.checked_sub(1).map_or(SUCCESS, |device| cudaSetDevice(device as c_int))
    }
}

no_effect! {
    cuInit cudaDeviceEnablePeerAccess cudaDeviceDisablePeerAccess cudaProfilerStart cudaProfilerStop
    cudaDeviceSetLimit cudaSetDeviceFlags cuDevicePrimaryCtxRelease_v2 cuLogsUnregisterCallback
}

entry_points! {
    fn cuLogsRegisterCallback(_: usize, _: usize, out: Out<usize>) {
        out.put(crate::ffi::new_handle())
    }
}
