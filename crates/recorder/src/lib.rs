//! What runs inside the user's job: allocator hooks, the Python frame walk and the capture writer.
//!
//! Hooks run without the GIL, on any thread, and while PyTorch holds its own locks. So nothing here
//! calls Python, and no panic may reach a caller. The dispatcher's lock guards all recordings. A
//! thread that holds it waits only for the writer's own thread, and only for a bounded time.

#![allow(unsafe_code)]
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unreachable_code))]

mod accelerators;
mod block_notes;
mod calls;
mod clock;
mod collection;
mod dispatcher;
mod exit_code;
mod fault;
#[cfg(unix)]
mod fork;
mod host_memory;
mod modules;
#[cfg_attr(not(target_os = "linux"), path = "native/elsewhere.rs")]
mod native;
mod places;
mod proofs;
mod recording;
mod requests;
mod reserve;
#[cfg_attr(not(unix), path = "signals_elsewhere.rs")]
mod signals;
mod time_limit;
mod warn;
pub mod writer;

pub use accelerators::EventSource;
pub use block_notes::{BlockLabel, label, largest_blocks, set_keepers};
pub use clock::now_us;
pub use collection::{CycleAttribution, gc_finished, gc_started};
pub use dispatcher::{
    RecordingId, count_cpu_tensors, cuda_event_count, cuda_pools, cuda_usage, device_counters,
    history, ingest_snapshot, is_listening, prove_cpu_hooks, prove_pinned_hooks, recorded_lines,
    set_fact, set_rank, shut_down, start, step, steps, stop, synced_path, tensor_bytes,
};
pub use exit_code::add_exit_code;
pub use modules::{ModuleKey, forget_module, name_modules};
pub use native::{
    attach_cuda_tracker, hide_frames_from, prove_graph, prove_layers, prove_shapes, prove_stacks,
    same_allocator,
};
pub use proofs::{Dtype, KnownFrame, ProofError, TestNode, TestTensor};
pub use recording::Options;
pub use requests::{
    Requests, backward_pass_count, graph_replayed, set_call_mode, set_waker, take_requests,
};
pub use reserve::{Allocator, return_free_memory};
pub use signals::{Trap, spawn_thread};
pub use time_limit::{real_path, with_time_limit};
pub use warn::warn_once;
