//! The model that every command works on, and the file format that the recorder writes it in.
//!
//! A [`Trace`] is one process's memory. It comes from a PyTorch snapshot or from a [`capture`].

mod calls;
pub mod capture;
mod contexts;
mod device;
mod estimate;
mod events;
mod exit;
mod generated_code;
mod guess;
mod holder;
mod lock;
mod logged_failure;
mod metadata;
mod notes;
mod rerun;
mod stacks;
mod state;
mod step_counter;
mod steps;
mod trace;
mod training_setup;

pub use calls::{Call, CallFlags, CallStart, Module};
pub use contexts::{
    Context, ContextId, Contexts, Details, LayerId, ModuleId, Shape, ShapeId, Tables,
};
pub use device::{Device, DeviceKind};
pub use estimate::{Estimate, EstimateCause, Margin};
pub use events::{Action, Event, Events, Lane, LaneId, Lanes, Rows};
pub use exit::{Exit, Exits};
pub use guess::{Guess, GuessUse, Place};
pub use holder::RecordedHolder;
pub use lock::lock;
pub use logged_failure::{LoggedFailure, LoggedFrame};
pub use metadata::{FileIdentity, Metadata, Rank};
pub use notes::{BlockNote, Keeper, Link, Note, Root};
pub use rerun::Rerun;
pub use stacks::{
    Frame, FrameId, FrameKind, FrameView, MAX_STACK_DEPTH, StackId, Stacks, StringId,
};
pub use state::{Block, Segment, Segments, State, Usage};
pub use step_counter::{StepCounter, StepEffect};
pub use steps::{GcPause, Series, Steps, stat};
pub use trace::{
    CaptureInfo, Collected, DeviceTrace, Ending, Label, MIN_CYCLE_BYTES, Origin, Outcome, Role,
    Start, Stretch, Totals, Trace, fact,
};
pub use training_setup::{CheckpointedModule, ParameterGroup, TrainingSetup};

/// An insertion-ordered set whose indices serve as handles.
pub type Interner<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;

/// Declares a field-less enum whose discriminants are stored in captures.
macro_rules! coded_enum {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal,)* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(u8)]
        pub enum $name { $($(#[$doc])* $variant = $code,)* }

        impl $name {
            pub(crate) fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }
    };
}
pub(crate) use coded_enum;
