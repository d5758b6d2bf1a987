//! What each live block is for: by the job's own objects where a capture has them, and otherwise by
//! its stack and its life.

use std::cmp::Reverse;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use memgauge_trace::{Label, Role, StackId};
use serde::Serialize;

use crate::lives::{Life, NEVER};
use crate::marks::Runs;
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
        self.known.alone
    }

    /// All that is live at `moment`.
    pub fn live_at(&self, moment: u64, meanings: &mut Meanings<'_>) -> Vec<Live> {
        let classify = |life: &Life| {
            let meaning = meanings.of(life.stack);
            let (kind, module) = match self.known.blocks.get(&(life.address, life.from)) {
                Some(&(kind, module)) => (kind, (!module.is_empty()).then(|| module.into())),
                None => (self.guess(life, meaning), meaning.module.clone()),
            };
            Live { life: *life, kind, phase: (!is_unknown(life)).then_some(meaning.phase), module }
        };
        self.lives.iter().filter(|it| it.is_live(moment)).map(classify).collect()
    }

    pub fn kind(&self, life: &Life, meanings: &mut Meanings<'_>) -> Kind {
        let known = self.known.blocks.get(&(life.address, life.from));
        known.map_or_else(|| self.guess(life, meanings.of(life.stack)), |it| it.0)
    }

    fn guess(&self, life: &Life, meaning: &Meaning) -> Kind {
        let Known { alone, weights, .. } = &self.known;
        let survived = self.marks.survived(life);
        let (stays, lives_long) = (life.until == NEVER, survived >= 2);
        let if_alone = |kind| if *alone { kind } else { Kind::Other };
        let before_forward = || self.runs.next(Phase::Forward, 0).is_none_or(|it| life.from < it.0);
        let backward = || self.runs.next(Phase::Backward, life.from);
        match meaning.phase {
            _ if is_unknown(life) => Kind::BeforeRecording,
            _ if meaning.communicates => Kind::Communication,
            _ if meaning.builds && (stays || survived > 0) => if_alone(Kind::Parameters),
            _ if meaning.recomputes => Kind::Activations,
            Phase::Optimizer if survived > 0 || meaning.makes_state => {
                if_alone(Kind::OptimizerState)
            }
            Phase::Backward
                if weights.contains(&life.size) && outlives_backward(life, &self.runs) =>
            {
                Kind::Gradients
            }
            _ if lives_long => Kind::Other,
            Phase::Optimizer | Phase::Backward => Kind::Temporaries,
            Phase::Other if stays && before_forward() => Kind::Other,
            // With no backward pass after it, the history may have ended before there was one.
            _ if backward().map_or(stays, |(first, _)| first <= life.released) => Kind::Activations,
            _ => Kind::Temporaries,
        }
    }
}

fn is_unknown(life: &Life) -> bool {
    life.inherited && life.stack == StackId::EMPTY
}

fn outlives_backward(life: &Life, runs: &Runs) -> bool {
    runs.next(Phase::Backward, life.from).is_none_or(|(_, last)| life.released >= last)
}

/// What the labels say, and what stands in for them.
pub struct Known<'a> {
    /// The kind and the module, by address and first moment.
    blocks: HashMap<(u64, u64), (Kind, &'a str)>,
    /// Whether there are no labels. With them, what they leave out is none of their three kinds.
    alone: bool,
    /// Without them, the sizes of what may be parameters.
    weights: HashSet<u64>,
}

impl<'a> Known<'a> {
    pub fn of(
        labels: &[(&'a Label, Life)],
        lives: &[Life],
        runs: &Runs,
        meanings: &mut Meanings<'_>,
    ) -> Self {
        let alone = !labels.iter().any(|it| it.0.role == Role::Parameter);
        let weights = lives.iter().take_while(|_| alone);
        let weights = weights.filter(|it| it.inherited || meanings.of(it.stack).builds);
        let mut known = Self {
            blocks: HashMap::default(),
            alone,
            weights: weights.map(|it| it.size).collect(),
        };
        // For each stack and size, the modules of such gradients in the latest step with labels.
        let mut gradients = HashMap::<_, (u64, Vec<&str>, Vec<&Life>)>::default();
        for (label, life) in labels {
            let kind = match label.role {
                Role::Parameter => Kind::Parameters,
                Role::Gradient => Kind::Gradients,
                Role::OptimizerState => Kind::OptimizerState,
                Role::Held => continue,
            };
            known.blocks.entry((life.address, life.from)).or_insert((kind, &label.text));
            if kind == Kind::Gradients {
                let (ordinal, modules, _) = gradients.entry((life.stack, life.size)).or_default();
                if std::mem::replace(ordinal, label.ordinal) != label.ordinal {
                    modules.clear();
                }
                modules.push(&label.text);
            }
        }
        for life in lives.iter().take_while(|_| !labels.is_empty()) {
            let like = gradients.get_mut(&(life.stack, life.size));
            like.filter(|_| outlives_backward(life, runs))
                .into_iter()
                .for_each(|it| it.2.push(life));
        }
        gradients
            .into_values()
            .for_each(|(_, modules, lives)| known.add_gradients(&modules, &lives));
        known
    }

    /// Gradients are made anew in each step, and labelled in few. Of the blocks that look like them,
    /// there are as many at a time as `modules`, and it is those that stay longest.
    fn add_gradients(&mut self, modules: &[&'a str], lives: &[&Life]) {
        let mut by_death = lives.to_vec();
        by_death.sort_by_key(|it| (it.until, Reverse(it.from)));
        for (dead, life) in (1..).zip(by_death) {
            let others = lives.partition_point(|it| it.from < life.until).saturating_sub(dead);
            if let Some(module) = modules.iter().nth_back(others) {
                self.blocks.entry((life.address, life.from)).or_insert((Kind::Gradients, module));
            }
        }
    }
}
