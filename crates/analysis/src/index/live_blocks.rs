//! All that is known about each block that is live at a moment.

use std::rc::Rc;
use std::sync::Arc;

use memgauge_trace::{Keeper, ModuleId};

use super::device::DeviceIndex;
use super::kinds::Kind;
use super::layers::Layer;
use super::lifetimes::Lifetime;
use super::shapes::BlockShape;
use super::stack_roles::Phase;

/// A block that is live at some moment.
#[derive(Debug, Clone)]
pub struct LiveBlock {
    pub lifetime: Lifetime,
    pub kind: Kind,
    /// It is `None` for a block from before the recording.
    pub phase: Option<Phase>,
    /// The class of the innermost module that is not one of torch's.
    pub module: Option<Rc<str>>,
    pub layer: Option<Arc<Layer>>,
    pub shape: Option<BlockShape>,
    pub is_recomputed: bool,
    pub keeper: Option<Keeper>,
}

impl DeviceIndex<'_> {
    /// Every block that is live at `moment`.
    pub fn live_at(&self, moment: u64) -> Vec<LiveBlock> {
        let live = self.lifetimes.iter().filter(|block| block.is_live(moment));
        live.map(|block| self.describe(block, moment)).collect()
    }

    /// All that is known about a block at `moment`.
    pub fn describe(&self, block: &Lifetime, moment: u64) -> LiveBlock {
        let labelled = self.labelled_kinds.get(block).map(|label| label.module);
        let module = match labelled.filter(|module| !module.is_empty()) {
            Some(module) => Some(module.into()),
            None => self.roles.of(block.stack).module.clone().or_else(|| {
                let forward = self.trace.contexts.get(block.details.context).forward_stack;
                self.roles.of(forward).module.clone()
            }),
        };
        let later = &self.lifetimes[self.lifetimes.partition_point(|it| it.from <= moment)..];
        let next_allocation = later.first().map_or(u64::MAX, |it| it.from);
        LiveBlock {
            lifetime: *block,
            kind: self.kind(block),
            phase: (!block.has_unknown_origin()).then(|| self.phase(block)),
            module,
            layer: self.module_of(block).and_then(|module| self.layers.get(&module)).cloned(),
            shape: self.shape_of(block),
            is_recomputed: self.roles.of(block.stack).recomputes,
            keeper: self.notes.keeper(block, moment, next_allocation).cloned(),
        }
    }

    /// The module that owns the block, or else the one that was being called. In a backward pass, that
    /// is the module whose forward pass made the running node.
    pub fn module_of(&self, block: &Lifetime) -> Option<ModuleId> {
        let owner = self.notes.tensors.get(&block.key()).and_then(|&(module, _)| module);
        let context = self.trace.contexts.get(block.details.context);
        // Any node of a checkpoint may start its recomputation, so that node's layer says nothing.
        let by_node = || {
            self.named_module(context.forward_layer)
                .filter(|_| !self.roles.of(block.stack).recomputes)
        };
        owner.or_else(|| self.named_module(context.layer)).or_else(by_node)
    }
}
