//! What is live at a moment, as the tree of the job's modules.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::{Filter, Scene};
use crate::index::kinds::Kind;

/// No model is nested this deeply, but a trace may be hostile.
const MAX_DEPTH: usize = 32;

/// A model, a module, or a list of modules.
#[derive(Debug, Clone, Default, Serialize)]
pub struct LayerNode {
    /// Its name in its parent. It is empty for the memory that belongs to no module.
    pub name: String,
    /// The module's class, if it has memory of its own.
    pub class: Option<String>,
    /// The bytes in it and below it.
    pub bytes: u64,
    /// The same bytes, by kind.
    pub kinds: BTreeMap<Kind, u64>,
    /// What is below it, largest first.
    pub children: Vec<LayerNode>,
    #[serde(skip)]
    by_name: BTreeMap<String, LayerNode>,
}

impl LayerNode {
    fn sorted(mut self) -> Self {
        let children = std::mem::take(&mut self.by_name).into_iter();
        self.children = children.map(|(name, child)| Self { name, ..child.sorted() }).collect();
        self.children.sort_by_key(|child| Reverse(child.bytes));
        self
    }
}

impl Scene<'_> {
    /// The models, largest first.
    pub fn layer_tree(&self, filter: Filter<'_>) -> Vec<LayerNode> {
        let mut root = LayerNode::default();
        for block in self.live(filter) {
            let (layer, size) = (block.layer.as_deref(), block.lifetime.size);
            let path =
                layer.iter().flat_map(|layer| layer.path.split('.')).filter(|it| !it.is_empty());
            let names = [layer.map_or("", |layer| &layer.model)].into_iter().chain(path);
            let own = names.take(MAX_DEPTH).fold(&mut root, |parent, name| {
                let node = parent.by_name.entry(name.to_owned()).or_default();
                for bytes in [&mut node.bytes, node.kinds.entry(block.kind).or_default()] {
                    *bytes = bytes.saturating_add(size);
                }
                node
            });
            own.class = layer.map(|layer| layer.class.clone());
        }
        root.sorted().children
    }
}
