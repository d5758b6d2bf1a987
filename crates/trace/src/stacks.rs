use crate::{Interner, coded_enum};

/// A reader keeps at most this many frames of a stack.
pub const MAX_STACK_DEPTH: usize = 8192;

/// A handle to a name in [`Stacks`]. The default is the empty string.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct StringId(pub(crate) u32);

/// A handle to a frame in [`Stacks`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrameId(pub(crate) u32);

/// A whole stack: a handle to its innermost node in the tree of [`Stacks`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub(crate) u32);

impl StackId {
    /// The stack with no frames.
    pub const EMPTY: Self = Self(0);

    /// The stack's index in its table. It is at most [`Stacks::node_count`].
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

coded_enum! {
    /// The kind of code that a frame belongs to.
    pub enum FrameKind {
        /// Python.
        Python = 0,
        /// C or C++.
        Native = 1,
        /// A node of a backward pass. The frames outside it are the code that started the pass.
        AutogradNode = 2,
    }
}

/// A place in code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame {
    /// Its language.
    pub kind: FrameKind,
    /// The source file, as the process named it.
    pub file: StringId,
    /// What encloses the function, such as its class. Empty where unknown.
    pub scope: StringId,
    /// The function's own name.
    pub name: StringId,
    /// The line, or 0 where unknown.
    pub line: u32,
}

/// A [`Frame`] with its names spelled out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FrameView<'a> {
    /// See [`Frame::kind`].
    pub kind: FrameKind,
    /// See [`Frame::file`].
    pub file: &'a str,
    /// See [`Frame::scope`].
    pub scope: &'a str,
    /// See [`Frame::name`].
    pub name: &'a str,
    /// See [`Frame::line`].
    pub line: u32,
}

impl<'a> FrameView<'a> {
    /// A Python frame with no known scope.
    pub fn python(file: &'a str, name: &'a str, line: u32) -> Self {
        Self { kind: FrameKind::Python, file, scope: "", name, line }
    }

    /// The file of an autograd node's frame.
    pub const AUTOGRAD_FILE: &'static str = "<autograd>";

    /// The frame of the autograd node called `name`.
    pub fn autograd_node(name: &'a str) -> Self {
        Self { kind: FrameKind::AutogradNode, ..Self::python(Self::AUTOGRAD_FILE, name, 0) }
    }

    /// The name with its scope, as in `LlamaMLP.forward`.
    pub fn function(&self) -> String {
        match self.scope {
            "" => self.name.to_owned(),
            scope => format!("{scope}.{}", self.name),
        }
    }
}

/// Interned names and frames, and a tree of (caller, frame) nodes in which a stack is one integer.
///
/// A handle is only meaningful to the table that gave it out.
#[derive(Debug, Clone)]
pub struct Stacks {
    pub(crate) strings: Interner<Box<str>>,
    pub(crate) frames: Interner<Frame>,
    /// Node `n` is `StackId(n + 1)`, and always comes after its caller.
    pub(crate) nodes: Interner<(StackId, FrameId)>,
}

impl Default for Stacks {
    fn default() -> Self {
        Self {
            strings: [Box::from("")].into_iter().collect(),
            frames: Interner::default(),
            nodes: Interner::default(),
        }
    }
}

impl Stacks {
    /// The handle of a name.
    pub fn intern_string(&mut self, text: &str) -> StringId {
        let known = self.strings.get_index_of(text);
        StringId(known.unwrap_or_else(|| self.strings.insert_full(text.into()).0) as u32)
    }

    /// The handle of a frame whose names are interned.
    pub fn intern_frame(&mut self, frame: Frame) -> FrameId {
        FrameId(self.frames.insert_full(frame).0 as u32)
    }

    /// The handle of a frame.
    pub fn intern(&mut self, view: FrameView<'_>) -> FrameId {
        let frame = Frame {
            kind: view.kind,
            file: self.intern_string(view.file),
            scope: self.intern_string(view.scope),
            name: self.intern_string(view.name),
            line: view.line,
        };
        self.intern_frame(frame)
    }

    /// The stack in which `caller` has called `frame`.
    pub fn push(&mut self, caller: StackId, frame: FrameId) -> StackId {
        StackId(self.nodes.insert_full((caller, frame)).0 as u32 + 1)
    }

    /// The stack of these frames, given innermost first.
    pub fn stack_of(&mut self, frames: impl DoubleEndedIterator<Item = FrameId>) -> StackId {
        frames.rev().fold(StackId::EMPTY, |caller, frame| self.push(caller, frame))
    }

    /// Copies a stack from the table `from` into this table.
    pub fn import(&mut self, from: &Self, stack: StackId) -> StackId {
        let frames: Vec<_> = from.walk(stack).map(|id| self.intern(from.frame(id))).collect();
        self.stack_of(frames.into_iter())
    }

    /// The frame behind a handle.
    pub fn frame(&self, id: FrameId) -> FrameView<'_> {
        let frame = self.frames[id.0 as usize];
        let text = |id: StringId| &*self.strings[id.0 as usize];
        FrameView {
            kind: frame.kind,
            file: text(frame.file),
            scope: text(frame.scope),
            name: text(frame.name),
            line: frame.line,
        }
    }

    /// The frames of a stack, innermost first.
    pub fn walk(&self, mut stack: StackId) -> impl Iterator<Item = FrameId> + '_ {
        std::iter::from_fn(move || {
            let (caller, frame) = self.nodes[stack.0.checked_sub(1)? as usize];
            stack = caller;
            Some(frame)
        })
    }

    /// The frames of a stack with their names, innermost first.
    pub fn frames(&self, stack: StackId) -> impl Iterator<Item = FrameView<'_>> {
        self.walk(stack).map(|id| self.frame(id))
    }

    /// Every frame that any stack has.
    pub fn all_frames(&self) -> impl ExactSizeIterator<Item = FrameView<'_>> {
        (0..self.frames.len() as u32).map(|id| self.frame(FrameId(id)))
    }

    /// Every name, in the order of first use.
    pub fn strings(&self) -> impl Iterator<Item = &str> {
        self.strings.iter().map(|text| &**text)
    }

    /// How many nodes the tree has.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(stacks: &mut Stacks, lines: &[u32]) -> StackId {
        let frames: Vec<_> =
            lines.iter().map(|&line| stacks.intern(FrameView::python("a.py", "f", line))).collect();
        stacks.stack_of(frames.into_iter())
    }

    #[test]
    fn stacks_with_a_common_caller_share_its_nodes() {
        let mut stacks = Stacks::default();
        let first = stack(&mut stacks, &[3, 2, 1]);
        assert_ne!(stack(&mut stacks, &[4, 2, 1]), first);
        assert_eq!(stack(&mut stacks, &[3, 2, 1]), first);
        assert_eq!(stacks.node_count(), 4);
    }

    #[test]
    fn an_imported_stack_keeps_its_frames_in_order() {
        let (mut from, mut to) = (Stacks::default(), Stacks::default());
        stack(&mut from, &[9]);
        let original = stack(&mut from, &[3, 2, 1]);
        let copy = to.import(&from, original);
        assert_eq!(to.frames(copy).map(|frame| frame.line).collect::<Vec<_>>(), [3, 2, 1]);
    }
}
