//! What a stack says of the work that it was doing.

use std::rc::Rc;

use memgauge_trace::{FrameKind, FrameView, StackId, Trace};

/// A part of a training step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Phase {
    Forward,
    Backward,
    Optimizer,
    Data,
    Other,
}

impl Phase {
    pub fn name(self) -> &'static str {
        ["forward", "backward", "optimizer", "data", "other"][self as usize]
    }
}

#[derive(Debug, Clone)]
pub struct Meaning {
    pub phase: Phase,
    /// A forward pass that runs again inside the backward one, as with checkpointing.
    pub recomputes: bool,
    pub communicates: bool,
    /// It makes a model, loads one or moves one to a device.
    pub builds: bool,
    /// It is where PyTorch's optimizers make their state.
    pub makes_state: bool,
    pub has_python: bool,
    /// Where in the outermost `forward` it is.
    pub root: Option<(Rc<str>, u32)>,
    /// The innermost module of the user's or a library's, or else of torch's.
    pub module: Option<Rc<str>>,
}

pub struct Meanings<'a> {
    trace: &'a Trace,
    /// Whether any stack has a Python frame.
    pub has_stacks: bool,
    /// By stack.
    known: Vec<Option<Box<Meaning>>>,
}

impl<'a> Meanings<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let has_stacks = trace.stacks.all_frames().any(|it| it.kind == FrameKind::Python);
        Self { trace, has_stacks, known: vec![None; trace.stacks.node_count() + 1] }
    }

    #[inline]
    pub fn of(&mut self, stack: StackId) -> &Meaning {
        self.known[stack.index()].get_or_insert_with(|| {
            let mut meaning = read(&self.trace.stacks.frames(stack).collect::<Vec<_>>());
            // PyTorch's own history has no frames for the threads of the backward pass.
            if !meaning.has_python && self.has_stacks && self.trace.capture().is_none() {
                meaning.phase = Phase::Backward;
            }
            Box::new(meaning)
        })
    }
}

/// The path of a file of torch's from that package on, or of `torch_npu`'s.
fn in_torch(frame: &FrameView<'_>) -> Option<String> {
    let path = format!("/{}", frame.file.replace('\\', "/"));
    Some(path.rsplit_once("/torch/").or(path.rsplit_once("/torch_npu/"))?.1.to_owned())
}

fn read(frames: &[FrameView<'_>]) -> Meaning {
    let python = frames.iter().filter(|it| it.kind == FrameKind::Python);
    let python: Vec<_> = python.map(|it| (it, in_torch(it).unwrap_or_default())).collect();
    let is_engine = |it: &FrameView<'_>| match it.kind {
        FrameKind::Python => matches!(it.name, "_engine_run_backward" | "backward"),
        FrameKind::Native => it.name.contains("autograd::Engine::"),
        FrameKind::AutogradNode => true,
    };
    let innermost = python.iter().find_map(|(frame, torch)| phase_of(frame, torch));
    let is_backward = frames.iter().any(is_engine);
    let builds = python.iter().any(|(frame, torch)| {
        let in_a_module = torch.starts_with("nn/modules/");
        in_a_module && matches!(frame.name, "__init__" | "_apply" | "load_state_dict")
            || matches!(
                frame.name,
                "__deepcopy__"
                    | "from_pretrained"
                    | "_init_sharded_param"
                    | "_init_flat_param_and_metadata"
            )
            || torch == "distributed/fsdp/fully_sharded_data_parallel.py"
                && frame.name == "__init__"
    });
    let communicates = python.first().is_some_and(|(_, torch)| {
        let computes = ["tensor", "_tensor", "optim", "algorithms/_checkpoint", "checkpoint"];
        let rest = torch.strip_prefix("distributed/");
        torch.starts_with("nn/parallel/")
            || rest.is_some_and(|rest| !computes.iter().any(|it| rest.starts_with(it)))
    });
    let method = if innermost == Some(Phase::Forward) { "forward" } else { "__init__" };
    let mut methods =
        python.iter().filter(|it| it.0.name == method && (builds || method == "forward"));
    let module = methods.clone().find(|it| it.1.is_empty()).or(methods.next());
    // The reentrant kind of checkpoint calls the function from a `backward` of its own.
    let is_reentered = python.windows(2).any(|it| {
        it[1].1 == "utils/checkpoint.py"
            && it[1].0.name == "backward"
            && !it[0].1.starts_with("autograd/")
    });
    Meaning {
        phase: if is_backward { Phase::Backward } else { innermost.unwrap_or(Phase::Other) },
        recomputes: is_backward
            && (python.iter().any(|it| it.0.name == "recompute_fn") || is_reentered),
        communicates: communicates && !builds,
        builds,
        makes_state: python.iter().any(|it| it.0.name == "_init_group"),
        has_python: !python.is_empty(),
        root: python
            .iter()
            .rfind(|it| it.0.name == "forward")
            .map(|it| (it.0.file.into(), it.0.line)),
        module: module.map(|(frame, torch)| module_name(frame, !torch.is_empty()).into()),
    }
}

/// Lightning runs the forward pass inside the optimizer's step, so the innermost frame decides.
fn phase_of(frame: &FrameView<'_>, torch: &str) -> Option<Phase> {
    let forward = ["forward", "training_step", "validation_step", "compute_loss", "closure"];
    if torch.starts_with("optim/")
        || torch == "nn/utils/clip_grad.py"
        || torch == "amp/grad_scaler.py"
    {
        Some(Phase::Optimizer)
    } else if torch.starts_with("utils/data/") {
        Some(Phase::Data)
    } else if forward.contains(&frame.name)
        || frame.name == "_call_impl"
        || torch == "nn/functional.py"
    {
        Some(Phase::Forward)
    } else {
        None
    }
}

/// A snapshot's frames, and those of Python 3.10, do not know their class.
fn module_name(frame: &FrameView<'_>, is_torchs: bool) -> String {
    let file = frame.file.rsplit(['/', '\\']).next().unwrap_or_default();
    match frame.scope.rsplit('.').next().unwrap_or_default() {
        "" if is_torchs => format!("torch's {file}"),
        "" => format!("{file}:{}", frame.line),
        class => class.to_owned(),
    }
}
