//! A binary search that remembers its last answer.

use std::cell::Cell;

/// Blocks are visited in the order of their allocation, so a search among steps, phases or calls nearly
/// always ends where the previous one did.
#[derive(Debug, Default)]
pub struct Cursor(Cell<usize>);

impl Cursor {
    /// The same as [`slice::partition_point`].
    #[inline]
    pub fn partition_point<T>(&self, items: &[T], is_before: impl Fn(&T) -> bool) -> usize {
        let is_answer = |(before, after): (&[T], &[T])| {
            before.last().is_none_or(&is_before) && !after.first().is_some_and(&is_before)
        };
        if !items.split_at_checked(self.0.get()).is_some_and(is_answer) {
            self.0.set(items.partition_point(is_before));
        }
        self.0.get()
    }

    /// The same for a long list whose answer moves on a little with each search.
    pub fn after<T>(&self, items: &[T], is_before: impl Fn(&T) -> bool) -> usize {
        const REACH: usize = 64;
        let near = items.get(self.0.get()..).unwrap_or_default().iter().take(REACH);
        self.0.set(self.0.get() + near.take_while(|it| is_before(it)).count());
        self.partition_point(items, is_before)
    }
}
