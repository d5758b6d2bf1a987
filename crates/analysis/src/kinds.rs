//! What each live block is for: by the job's own objects where a capture has them, and otherwise by
//! its stack and its life.

use std::cmp::Reverse;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use memgauge_trace::{Role, StackId};
use serde::Serialize;

use crate::lives::{Life, NEVER};
use crate::meaning::{Meaning, Meanings, Phase};
use crate::view::View;

/// What memory is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The model's weights.
    Parameters,
    /// Their gradients.
    Gradients,
    /// What optimizers keep from step to step.
    OptimizerState,
    /// Kept from the forward pass for the backward one.
    Activations,
    /// Freed within the phase that made it.
    Temporaries,
    /// Buckets and buffers of `torch.distributed`.
    Communication,
    /// Anything else that lives long, such as buffers, workspaces and data.
    Other,
    /// From before the recording, so nothing is known of it.
    BeforeRecording,
}

impl Kind {
    /// Its name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Gradients => "gradients",
            Self::OptimizerState => "optimizer_state",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
            Self::Communication => "communication",
            Self::Other => "other",
            Self::BeforeRecording => "before_recording",
        }
    }
}

/// A block that is live at some moment.
#[derive(Debug, Clone)]
pub struct Live {
    pub life: Life,
    pub kind: Kind,
    /// `None` if it is from before the recording.
    pub phase: Option<Phase>,
    pub module: Option<Rc<str>>,
}

impl View<'_> {
    /// Whether the kinds of parameters, gradients and optimizer state rest only on stacks.
    pub fn infers_kinds(&self) -> bool {
        !self.labels.iter().any(|it| it.0.role == Role::Parameter)
    }

    /// All that is live at `moment`.
    pub fn live_at(&self, moment: u64, meanings: &mut Meanings<'_>) -> Vec<Live> {
        let mut lives: Vec<_> = self.lives.iter().filter(|it| it.is_live(moment)).collect();
        // Of blocks that look like the same gradient, it is the one that stays.
        lives.sort_by_key(|it| Reverse(it.until));
        let mut known = Known::of(self);
        let weights = lives.iter().filter(|it| it.inherited || meanings.of(it.stack).builds);
        let guess = Guess {
            view: self,
            weights: weights.map(|it| it.size).collect(),
            alone: self.infers_kinds(),
        };
        let classify = |life: &Life| {
            let meaning = meanings.of(life.stack);
            let is_unknown = life.inherited && life.stack == StackId::EMPTY;
            let (kind, module) = match known.take(life, guess.outlives_backward(life)) {
                Some((kind, module)) => (kind, (!module.is_empty()).then(|| module.into())),
                None if is_unknown => (Kind::BeforeRecording, None),
                None => (guess.kind(life, meaning), meaning.module.clone()),
            };
            Live { life: *life, kind, phase: (!is_unknown).then_some(meaning.phase), module }
        };
        lives.into_iter().map(classify).collect()
    }
}

/// What the labels say.
struct Known<'a> {
    /// By address and first moment.
    blocks: HashMap<(u64, u64), (Kind, &'a str)>,
    /// Gradients are made anew in each step, and labelled in few. These are the modules of those
    /// with each stack and size, in the latest step that has labels for them.
    gradients: HashMap<(StackId, u64), (u64, Vec<&'a str>)>,
}

impl<'a> Known<'a> {
    fn of(view: &'a View<'_>) -> Self {
        let mut known = Self { blocks: HashMap::default(), gradients: HashMap::default() };
        for (label, life) in &view.labels {
            let kind = match label.role {
                Role::Parameter => Kind::Parameters,
                Role::Gradient => Kind::Gradients,
                Role::OptimizerState => Kind::OptimizerState,
                Role::Held => continue,
            };
            known.blocks.entry((life.address, life.from)).or_insert((kind, &label.text));
            if kind == Kind::Gradients {
                let (ordinal, modules) =
                    known.gradients.entry((life.stack, life.size)).or_default();
                if std::mem::replace(ordinal, label.ordinal) != label.ordinal {
                    modules.clear();
                }
                modules.push(&label.text);
            }
        }
        known
    }

    fn take(&mut self, life: &Life, may_be_gradient: bool) -> Option<(Kind, &'a str)> {
        let own = self.blocks.get(&(life.address, life.from)).copied();
        let like = self.gradients.get_mut(&(life.stack, life.size)).filter(|_| may_be_gradient);
        own.or(like.and_then(|it| it.1.pop()).map(|module| (Kind::Gradients, module)))
    }
}

struct Guess<'a> {
    view: &'a View<'a>,
    /// The sizes of what may be parameters.
    weights: HashSet<u64>,
    /// Whether there are no labels. With them, what they leave out is none of their three kinds.
    alone: bool,
}

impl Guess<'_> {
    fn outlives_backward(&self, life: &Life) -> bool {
        self.view
            .runs
            .next(Phase::Backward, life.from)
            .is_none_or(|(_, last)| life.released >= last)
    }

    fn kind(&self, life: &Life, meaning: &Meaning) -> Kind {
        let survived = self.view.marks.survived(life);
        let (stays, lives_long) = (life.until == NEVER, survived >= 2);
        let if_alone = |kind| if self.alone { kind } else { Kind::Other };
        let backward = self.view.runs.next(Phase::Backward, life.from);
        let before_forward =
            self.view.runs.next(Phase::Forward, 0).is_none_or(|it| life.from < it.0);
        match meaning.phase {
            _ if meaning.communicates => Kind::Communication,
            _ if meaning.builds && (stays || survived > 0) => if_alone(Kind::Parameters),
            _ if meaning.recomputes => Kind::Activations,
            Phase::Optimizer if survived > 0 || meaning.makes_state => {
                if_alone(Kind::OptimizerState)
            }
            Phase::Backward
                if self.alone
                    && self.outlives_backward(life)
                    && self.weights.contains(&life.size) =>
            {
                Kind::Gradients
            }
            _ if lives_long => Kind::Other,
            Phase::Optimizer | Phase::Backward => Kind::Temporaries,
            Phase::Other if before_forward && stays => Kind::Other,
            // With no backward pass after it, the history may have ended before there was one.
            _ if backward.map_or(stays, |(first, _)| first <= life.released) => Kind::Activations,
            _ => Kind::Temporaries,
        }
    }
}
