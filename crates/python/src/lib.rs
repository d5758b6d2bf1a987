//! `memgauge._native`: bindings only. `python/memgauge/_native.pyi` describes them.
//!
//! Any thread of the job may use any object. So every class is frozen, and keeps its mutable state
//! behind a mutex. No mutex is held across a call into Python, because another thread could take
//! the GIL there and then wait for the mutex.

mod accelerators;
mod answers;
mod census;
mod collections;
mod command;
mod dry_run;
mod modules;
mod monitor;
mod proofs;
mod recording;
mod schedule;
mod steps;
mod windows;

use memgauge_api::lock;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: memgauge_recorder::Allocator = memgauge_recorder::Allocator;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::accelerators::{
        attach_cuda_tracker, cuda_event_count, cuda_pools, cuda_usage, ingest_snapshot, set_fact,
    };
    #[pymodule_export]
    use super::answers::{Run, inspect, load};
    #[pymodule_export]
    use super::census::{HolderSearch, label, note_mapped_parameters, record_keepers};
    #[pymodule_export]
    use super::collections::GcListener;
    #[pymodule_export]
    use super::command::{Launch, claim_launch, main};
    #[pymodule_export]
    use super::dry_run::{hide_frames_from, is_really_writable, nccl_bytes, rank_variables};
    #[pymodule_export]
    use super::modules::{
        CallWatcher, Uncompiled, forget_module, graph_replayed, name_modules, set_call_watcher,
    };
    #[pymodule_export]
    use super::monitor::{Monitor, Readings, available_host_bytes};
    #[pymodule_export]
    use super::proofs::{
        prove_cpu_hooks, prove_graph, prove_layers, prove_pinned_hooks, prove_shapes, prove_stacks,
        same_allocator,
    };
    #[pymodule_export]
    use super::recording::{
        Recording, count_cpu_tensors, is_listening, parse_size, parse_size_cap, real_path,
        recorded_lines, set_rank, shut_down, warn_once,
    };
    #[pymodule_export]
    use super::schedule::{GcSchedule, UnfreezeCallback};
    #[pymodule_export]
    use super::steps::{StepCounter, UpdateGrouper};
    #[pymodule_export]
    use super::windows::{Dumper, OomDumps, Window, unused_name};
    #[pymodule_export]
    use memgauge_heap::python::{frames_of_other_threads, instances_of, locals_of, read_gradients};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const DEFAULT_GC_BUDGET: &str = memgauge_job::gc::DEFAULT_BUDGET;
    #[pymodule_export]
    const MIN_CYCLE_BYTES: u64 = memgauge_trace::MIN_CYCLE_BYTES;
    #[pymodule_export]
    const MAX_FROZEN_BY_PYTHON: u64 = memgauge_heap::python::MAX_FROZEN_BY_PYTHON;
    #[pymodule_export]
    const MAX_METRICS: usize = memgauge_job::aggregate::SLOTS;
    #[pymodule_export]
    const DEFAULT_SIZE_CAP: &str = memgauge_units::size::DEFAULT_CAP;
}
