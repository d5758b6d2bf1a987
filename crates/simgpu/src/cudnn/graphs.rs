//! Simulates cuDNN's graph interface, through which PyTorch runs convolutions and attention.
//!
//! A caller describes tensors, then an operation on them, a graph, an engine, its configuration and
//! a plan. Each descriptor copies what it needs from the one before, which may be destroyed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use super::item_bytes;
use super::workspace::{self, Convolution, Pass, Tensor, Workspace};
use crate::estimates;
use crate::ffi::{In, Out, SUCCESS, lock, new_handle};
use crate::profile::PROFILE;

/// `cudnnBackendAttributeType_t`.
mod kind {
    pub const DATA_TYPE: i32 = 1;
    pub const BOOLEAN: i32 = 2;
    pub const INT64: i32 = 3;
    pub const DESCRIPTOR: i32 = 15;
    pub const INT32: i32 = 23;
    pub const CHAR: i32 = 24;
}

/// `cudnnBackendAttributeName_t`.
mod attribute {
    pub const DILATIONS: i32 = 102;
    pub const HEURISTIC_RESULTS: i32 = 202;
    pub const CONFIGURATION_ENGINE: i32 = 300;
    pub const CONFIGURATION_WORKSPACE: i32 = 303;
    pub const PLAN_CONFIGURATION: i32 = 401;
    pub const PLAN_WORKSPACE: i32 = 402;
    pub const ENGINE_COUNT: i32 = 802;
    pub const TENSOR_DATA_TYPE: i32 = 901;
    pub const TENSOR_SIZES: i32 = 902;
    pub const TENSOR_STRIDES: i32 = 903;
    pub const ENGINE_GRAPH: i32 = 1300;
    pub const ENGINE_INDEX: i32 = 1301;
    pub const ENGINE_NUMERICAL_NOTES: i32 = 1303;
    /// The input, the weight and the output of the forward pass, of the input's gradient and of the weight's.
    pub const CONVOLUTIONS: [[i32; 3]; 3] = [[704, 703, 705], [710, 709, 711], [716, 715, 717]];
    pub const REDUCTION_INPUT: i32 = 1610;
    pub const REDUCTION_OUTPUT: i32 = 1611;
    pub const ATTENTION_BACKWARD_QUERIES: i32 = 2851;
    pub const ATTENTION_BACKWARD_KEYS: i32 = 2852;
}

/// The numerical note by which PyTorch leaves an engine out if TF32 is forbidden.
const TENSOR_CORE_NOTE: i32 = 0;

/// For some attention, PyTorch asks for an engine by its number, which must be below this.
const ENGINES: i64 = 128;

static DESCRIPTORS: Mutex<BTreeMap<usize, Descriptor>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The engine that ran last.
    static LAST: RefCell<Engine> = RefCell::default();
}

#[derive(Default)]
struct Descriptor {
    tensor: Tensor,
    /// The tensors of an operation, by the attribute that names each.
    operands: BTreeMap<c_int, Tensor>,
    is_dilated: bool,
    engine: Engine,
}

#[derive(Clone, Default)]
struct Engine {
    workspace: Option<Workspace>,
    /// Its place among the workspace's engines.
    index: usize,
}

impl Engine {
    fn workspace_bytes(&self) -> u64 {
        self.workspace.as_ref().and_then(|it| it.engines.get(self.index)).copied().unwrap_or(0)
    }
}

impl Descriptor {
    fn workspace_of_operation(&self) -> Option<Workspace> {
        use attribute::*;
        let operand = |name| self.operands.get(&name);
        let convolution = |(pass, [x, w, y]): (Pass, [c_int; 3])| {
            let (x, w, y) = (operand(x)?, operand(w)?, operand(y)?);
            let found = Convolution { x, w, y, pass, is_dilated: self.is_dilated };
            Some(found.workspace(PROFILE.major))
        };
        let passes = [Pass::Forward, Pass::InputGradient, Pass::WeightGradient];
        passes
            .into_iter()
            .zip(CONVOLUTIONS)
            .find_map(convolution)
            .or_else(|| {
                let queries = operand(ATTENTION_BACKWARD_QUERIES)?;
                Some(workspace::attention_backward(queries, operand(ATTENTION_BACKWARD_KEYS)?))
            })
            .or_else(|| workspace::reduction(operand(REDUCTION_INPUT)?, operand(REDUCTION_OUTPUT)?))
    }
}

fn engine_of(handle: usize) -> Engine {
    lock(&DESCRIPTORS).get(&handle).map(|it| it.engine.clone()).unwrap_or_default()
}

fn change(handle: usize, work: impl FnOnce(&mut Descriptor)) {
    work(lock(&DESCRIPTORS).entry(handle).or_default());
}

fn link(handle: usize, name: c_int, other: usize) {
    let mut descriptors = lock(&DESCRIPTORS);
    let Some(other) = descriptors.get(&other) else { return };
    let (tensor, is_dilated, engine) =
        (other.tensor.clone(), other.is_dilated, other.engine.clone());
    let descriptor = descriptors.entry(handle).or_default();
    if engine.workspace.is_some() {
        descriptor.engine = engine;
    } else if is_dilated || !tensor.sizes.is_empty() {
        descriptor.is_dilated |= is_dilated;
        descriptor.operands.insert(name, tensor);
        descriptor.engine.workspace = descriptor.workspace_of_operation();
    }
}

/// The engines that a descriptor gives for an attribute whose values are descriptors.
fn engines(handle: usize, name: c_int) -> Vec<Engine> {
    use attribute::*;
    let engine = engine_of(handle);
    match name {
        HEURISTIC_RESULTS => {
            let count = engine.workspace.as_ref().map_or(1, |it| it.engines.len());
            (0..count).map(|index| Engine { index, ..engine.clone() }).collect()
        }
        CONFIGURATION_ENGINE | PLAN_CONFIGURATION | ENGINE_GRAPH => vec![engine],
        _ => Vec::new(),
    }
}

no_effect! { cudnnBackendFinalize }

entry_points! {
    fn cudnnBackendCreateDescriptor(_kind: c_int, out: Out<usize>) {
        out.put(new_handle())
    }

    fn cudnnBackendDestroyDescriptor(handle: usize) {
        lock(&DESCRIPTORS).remove(&handle);
        SUCCESS
    }

    fn cudnnBackendSetAttribute(handle: usize, name: c_int, kind: c_int, count: i64, values: In) {
        use attribute::*;
        let count = count.max(0) as usize;
        match (kind, name) {
            (kind::DESCRIPTOR, _) => values.read(count).into_iter().for_each(|it| link(handle, name, it)),
            (kind::DATA_TYPE, TENSOR_DATA_TYPE) => values.read(count).into_iter().for_each(|data_type| {
                change(handle, |it| it.tensor.item_bytes = item_bytes(data_type));
            }),
            (kind::INT64, DILATIONS) => {
                let dilations: Vec<u64> = values.read(count);
                change(handle, |it| it.is_dilated = dilations.iter().any(|&step| step > 1));
            }
            (kind::INT64, TENSOR_SIZES) => change(handle, |it| it.tensor.sizes = values.read(count)),
            (kind::INT64, TENSOR_STRIDES) => change(handle, |it| it.tensor.strides = values.read(count)),
            _ => {}
        }
        SUCCESS
    }

    fn cudnnBackendGetAttribute(handle: usize, name: c_int, kind: c_int, room: i64, count: Out<i64>, values: Out<u8>) {
        use attribute::*;
        let (engine, room) = (engine_of(handle), room.max(0) as usize);
        let put = |bytes: &[u8]| if room > 0 { values.put_all(bytes) } else { SUCCESS };
        match (kind, name) {
            // The caller has created the descriptors that receive the answer.
            (kind::DESCRIPTOR, _) => {
                let engines = engines(handle, name);
                let targets: Vec<usize> = values.as_input().read(room.min(engines.len()));
                for (&target, engine) in targets.iter().zip(&engines) {
                    change(target, |it| it.engine = engine.clone());
                }
                return count.put(if room > 0 { targets.len() } else { engines.len() } as i64);
            }
            (kind::INT64, CONFIGURATION_WORKSPACE | PLAN_WORKSPACE) => put(&engine.workspace_bytes().to_ne_bytes()),
            (kind::INT64, ENGINE_COUNT) => put(&ENGINES.to_ne_bytes()),
            (kind::INT64, ENGINE_INDEX) => put(&(engine.index as i64).to_ne_bytes()),
            (kind::INT64, _) => put(&[0; 8]),
            (kind::INT32, _) => put(&[0; 4]),
            (kind::BOOLEAN, _) => put(&[0]),
            (kind::CHAR, _) => {
                values.put_text("{}", room);
                return count.put(3);
            }
            (_, ENGINE_NUMERICAL_NOTES) if engine.index == 0 && engine.workspace.as_ref().is_some_and(|it| it.uses_tf32) => {
                put(&TENSOR_CORE_NOTE.to_ne_bytes())
            }
            // Other attributes are lists, and are all empty.
            _ => return count.put(0),
        };
        count.put(1)
    }

    fn cudnnBackendExecute(_: usize, plan: usize) {
        let engine = engine_of(plan);
        // With `cudnn.benchmark`, the slower engines are timed right after the first.
        let is_trial = LAST.with_borrow(|last| last.workspace == engine.workspace && last.index < engine.index);
        if let Some(workspace) = engine.workspace.as_ref().filter(|_| !is_trial) {
            let given = engine.workspace_bytes();
            estimates::add(workspace.cause, given, given, workspace.enough_bytes.saturating_sub(given));
            LAST.set(engine);
        }
        SUCCESS
    }
}
