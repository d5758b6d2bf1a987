//! What a backward pass is doing: who started it, and which node is running.
//!
//! On an accelerator the pass runs on a thread with no Python frames. So we stand between Python and
//! `Engine::execute`, to note the stack of the thread that waits there.

use std::cell::Cell;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::imports::{self, Redirects};
use super::memory::{Checked, Direct, Memory};
use super::rtti;
use crate::{Doubt, hub};

/// Later releases take one more flag.
const EXECUTE: [&CStr; 2] = [
    c"_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_",
    c"_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_b",
];
const CURRENT_NODE: &CStr = c"_ZN5torch8autograd16get_current_nodeEv";
const CURRENT_TASK: &CStr = c"_ZN5torch8autograd25get_current_graph_task_idEv";
const NODE_TYPE: &CStr = c"_ZTIN5torch8autograd4NodeE";

/// A C++ object that is returned in memory: a `std::vector`, which can be moved bit by bit, or a
/// smart pointer, which fills only the first word or two.
#[repr(C)]
struct Returned([MaybeUninit<usize>; 3]);

static ORIGINAL_EXECUTE: OnceLock<usize> = OnceLock::new();

static TASK: OnceLock<extern "C" fn() -> i32> = OnceLock::new();

/// To be called before the hub's lock is taken for a stack.
///
/// A thread's first look at its task registers a destructor, which takes the loader's lock. A library
/// that is being loaded holds that, and may wait for ours.
#[inline(always)]
pub fn prepare_thread() {
    thread_local!(static IS_PREPARED: Cell<bool> = const { Cell::new(false) });
    if !IS_PREPARED.get()
        && let Some(task) = TASK.get()
    {
        IS_PREPARED.set(true);
        task();
    }
}

/// Defines a hook with the given number of arguments, each of which fits a word and is passed on.
macro_rules! execute_hook {
    ($name:ident($($argument:ident),*)) => {
        unsafe extern "C-unwind" fn $name($($argument: MaybeUninit<usize>),*) -> Returned {
            type Execute = unsafe extern "C-unwind" fn($($argument: MaybeUninit<usize>),*) -> Returned;
            prepare_thread();
            let _pass = Pass(hub::while_listening(|hub| hub.backward_began()).flatten());
            let original = *ORIGINAL_EXECUTE.wait();
            // SAFETY: the call that our caller meant to make. The symbol's name gives the arguments.
            unsafe { std::mem::transmute::<usize, Execute>(original)($($argument),*) }
        }
    };
}

execute_hook!(execute_7(engine, roots, inputs, keep, create, accumulate, outputs));
execute_hook!(execute_8(engine, roots, inputs, keep, create, accumulate, outputs, more));

/// Tells the hub of the end of a pass that it knows, even if an exception ends it.
struct Pass(Option<u64>);

impl Drop for Pass {
    fn drop(&mut self) {
        if let Some(id) = self.0 {
            hub::while_listening(|hub| hub.backward_ended(id));
        }
    }
}

pub struct Autograd {
    pub redirects: Redirects,
    current_node: unsafe extern "C" fn() -> Returned,
    current_task: extern "C" fn() -> i32,
    /// Whether the count of references is in the node itself, or in a `shared_ptr`'s control block.
    intrusive: bool,
    /// `None` until there has been a node to try it on.
    proven: Option<bool>,
}

impl Autograd {
    pub fn find() -> Result<Self, Doubt> {
        let doubt = || Doubt::new("PyTorch's autograd engine is not as expected");
        let found = imports::find("libtorch_cpu.so", &EXECUTE);
        let (library, _) = found.provider.ok_or_else(doubt)?;
        let resolve = |symbol| imports::resolve(&library, symbol).ok_or_else(doubt);
        let original = resolve(EXECUTE[found.slots.first().ok_or_else(doubt)?.symbol])?;
        ORIGINAL_EXECUTE.get_or_init(|| original);

        // `Node` has one base class, which says how it is counted.
        let memory = Checked::new()?;
        // It is named at 16 if it lies at the start of a node, and otherwise at 24.
        let node_type = resolve(NODE_TYPE)?;
        let base = [16, 24]
            .into_iter()
            .find_map(|at| rtti::mangled_name(&memory, memory.word(node_type, at)?));
        let intrusive = match base.unwrap_or_default() {
            base if base.contains("intrusive_ptr_target") => true,
            base if base.contains("enable_shared_from_this") => false,
            _ => return Err(doubt()),
        };
        // SAFETY: it takes nothing, reads a thread-local pointer and returns an `int`.
        let current_task =
            unsafe { std::mem::transmute::<usize, extern "C" fn() -> i32>(resolve(CURRENT_TASK)?) };
        let hooks = [execute_7 as *const () as usize, execute_8 as *const () as usize];
        Ok(Self {
            // SAFETY: each hook calls the original and behaves as it does.
            redirects: unsafe { Redirects::new(found.slots, &hooks) },
            // SAFETY: it takes nothing and returns a smart pointer.
            current_node: unsafe {
                std::mem::transmute::<usize, unsafe extern "C" fn() -> Returned>(resolve(
                    CURRENT_NODE,
                )?)
            },
            current_task: *TASK.get_or_init(|| current_task),
            intrusive,
            proven: None,
        })
    }

    /// The node that this thread is running, and where its count is. That count is now one too high.
    #[inline]
    fn borrow_node(&self) -> Option<(usize, usize)> {
        // SAFETY: it copies a thread-local pointer. The engine holds two references to a running node,
        // so the count does not pass from one to two, which would take the GIL. Either kind of pointer
        // sets its first word, and a `shared_ptr` its second.
        unsafe {
            let Returned([node, control, _]) = (self.current_node)();
            let node = node.assume_init();
            let counted = if self.intrusive { node } else { control.assume_init() };
            // In both, a 32-bit count follows the virtual table.
            (node != 0).then_some((node, counted.wrapping_add(8)))
        }
    }

    /// # Safety
    /// The place must be proven, and from [`Self::borrow_node`] while that node is still running.
    #[inline]
    unsafe fn give_back(count: usize) {
        // SAFETY: promised by the caller. The engine's own references keep the count above zero.
        unsafe { AtomicU32::from_ptr(count as *mut u32) }.fetch_sub(1, Relaxed);
    }

    /// Borrows the node once more, and looks whether the count that we would lower has risen.
    #[cold]
    fn prove(&self, node: usize, count: usize) -> Option<bool> {
        let memory = Checked::new().ok()?;
        let before = memory.int(count, 0).filter(|&it| it > 2)?;
        self.borrow_node()?;
        rtti::class_name(&memory, memory.word(node, 0)?)?;
        (memory.int(count, 0)? == before + 1).then(|| {
            // SAFETY: just proven.
            unsafe { Self::give_back(count) };
            true
        })
    }

    /// If this thread is running part of a backward pass: a number for that kind of part.
    #[inline]
    pub fn part(&mut self) -> Option<usize> {
        // Callbacks run at the end of a pass, outside any node.
        ((self.current_task)() >= 0).then(|| self.node().unwrap_or(0))
    }

    /// The virtual table of the node that this thread is running.
    #[inline]
    fn node(&mut self) -> Option<usize> {
        if self.proven == Some(false) {
            return None;
        }
        let (node, count) = self.borrow_node()?;
        // If this fails, one node is never freed, which is better than a wrong write.
        if self.proven.is_none() {
            self.proven = Some(self.prove(node, count).unwrap_or(false));
        }
        self.proven?.then_some(())?;
        // SAFETY: proven, and the node runs until our caller's caller returns.
        unsafe {
            Self::give_back(count);
            Direct::new().word(node, 0)
        }
    }
}

/// The name of what [`Autograd::part`] gave.
pub fn part_name(part: usize) -> String {
    let class = Checked::new().ok().and_then(|memory| rtti::class_name(&memory, part));
    class.unwrap_or_else(|| "backward".to_owned())
}
