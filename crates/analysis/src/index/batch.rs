//! The size of a batch. It is the first dimension of the model's input, and of most tensors that have
//! three dimensions or more.

use std::collections::BTreeMap;

use memgauge_trace::LayerId;

use super::device::DeviceIndex;
use super::lifetimes::Lifetime;
use super::total;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Batch {
    One,
    /// The size is known if the input and the model's own tensors agree on it.
    Many(Option<u64>),
    /// It is one of these two, because the model has layers that may take their batch second.
    Either([u64; 2]),
    Unknown,
}

impl DeviceIndex<'_> {
    /// `data` are blocks that hold no weights, in the order of their allocation. Those that the model
    /// allocated up to the moment `iteration_start` are ignored.
    pub fn batch<'a>(
        &self,
        data: impl Iterator<Item = &'a Lifetime>,
        iteration_start: u64,
    ) -> Batch {
        let sizes = |block: &Lifetime| {
            Some(&*self.trace.contexts.shape(self.shape_of(block)?.tensor()?)?.sizes)
        };
        let leading = |block, dimensions: usize| {
            sizes(block).filter(|it| it.len() >= dimensions).map(|it| it[0])
        };
        let (mut inside, outside): (Vec<&Lifetime>, Vec<&Lifetime>) = data.partition(|block| {
            self.trace.contexts.get(block.details.context).layer != LayerId::default()
        });
        inside.retain(|block| block.from > iteration_start && !block.inherited);
        let first_inside = inside.first().map_or(u64::MAX, |block| block.from);
        let mut inputs = outside.iter().rev().filter(|block| block.from < first_inside);
        let input = inputs.find_map(|block| sizes(block)?.first_chunk::<2>().copied());
        let may_be_second = self.trace.stacks.all_frames().any(|frame| {
            frame.name == "multi_head_attention_forward"
                || frame.file.ends_with("torch/nn/modules/rnn.py")
        });
        match input {
            Some([1, _] | [_, 1]) if may_be_second => return Batch::One,
            Some(both) if may_be_second => return Batch::Either(both),
            _ => {}
        }

        let mut bytes = BTreeMap::<u64, u64>::new();
        for (size, block) in inside.iter().filter_map(|it| Some((leading(it, 3)?, it))) {
            let sum = bytes.entry(size).or_default();
            *sum = sum.saturating_add(block.size);
        }
        let half = total(bytes.values().copied()) / 2;
        let is_one_inside = bytes.get(&1).is_some_and(|&of_one| of_one > half);
        match input.map(|[first, _]| first) {
            _ if is_one_inside => Batch::One,
            Some(1) => Batch::One,
            Some(size) => {
                // A whole dataset has another first dimension than the batches that are cut from it.
                let mut flat = inside.iter().filter_map(|block| leading(block, 2));
                let agrees = if bytes.is_empty() {
                    flat.any(|it| it == size)
                } else {
                    bytes.contains_key(&size)
                };
                Batch::Many(agrees.then_some(size))
            }
            None => Batch::Unknown,
        }
    }
}
