//! What is live at a moment, as a tree of calls.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use memgauge_trace::FrameId;
use serde::Serialize;

use super::moment::{MAX_FRAMES, by_stack};
use super::{Filter, Scene};
use crate::index::kinds::Kind;
use crate::index::site::{Owner, Site, Sites};

/// A node under one of this many parts of the whole is narrower than a pixel, and is left out.
const RESOLUTION: u64 = 2000;
const MAX_NODES: usize = 6000;

/// A flame graph.
#[derive(Debug, Clone, Serialize)]
pub struct Flame {
    /// The bytes of the whole graph.
    pub bytes: u64,
    /// The nodes. Each comes before those that it calls.
    pub nodes: Vec<FlameNode>,
}

/// One call.
#[derive(Debug, Clone, Serialize)]
pub struct FlameNode {
    /// A hash of the calls that lead to it, which stays the same from moment to moment.
    pub id: u32,
    /// The depth, which is 0 for the outermost call.
    pub depth: usize,
    /// The bytes to the left of this node.
    pub start: u64,
    /// The bytes that this call and its callees allocated.
    pub bytes: u64,
    /// The line, or `None` for blocks with no stack.
    pub site: Option<Site>,
    /// The kind that has nine tenths of the bytes, if there is one.
    pub kind: Option<Kind>,
    /// Whether it is the user's own code.
    pub own: bool,
}

#[derive(Default)]
struct Node {
    frame: Option<FrameId>,
    bytes: u64,
    kinds: Vec<(Kind, u64)>,
    children: Vec<usize>,
}

impl Scene<'_> {
    /// Without `all_frames`, the frames of C++ are left out, and so are torch's, except the innermost.
    pub fn flame(&self, filter: Filter<'_>, all_frames: bool) -> Flame {
        let (sites, mut live) = (Sites::new(self.trace, false), self.live(filter));
        let (mut tree, mut known) = (vec![Node::default()], HashMap::default());
        live.sort_by_key(|it| it.kind);
        for share in live.chunk_by(|a, b| a.kind == b.kind).flat_map(by_stack) {
            let mut innermost = true;
            let is_shown = |&frame: &FrameId| match sites.owner(frame) {
                Owner::Native => all_frames,
                owner => std::mem::take(&mut innermost) || all_frames || owner != Owner::Torch,
            };
            let mut frames: Vec<_> = self
                .trace
                .stacks
                .walk(share.stack)
                .filter(is_shown)
                .take(MAX_FRAMES)
                .map(Some)
                .collect();
            frames.resize(frames.len().max(1), None);
            tree[0].bytes = tree[0].bytes.saturating_add(share.bytes);
            frames.into_iter().rev().fold(0, |caller: usize, frame| {
                let place = *known.entry((caller, frame)).or_insert_with(|| {
                    let place = tree.len();
                    tree.push(Node { frame, ..Node::default() });
                    tree[caller].children.push(place);
                    place
                });
                let node = &mut tree[place];
                node.bytes = node.bytes.saturating_add(share.bytes);
                match node.kinds.last_mut() {
                    Some((kind, bytes)) if *kind == share.kind => {
                        *bytes = bytes.saturating_add(share.bytes)
                    }
                    _ => node.kinds.push((share.kind, share.bytes)),
                }
                place
            });
        }

        let mut flame = Flame { bytes: tree[0].bytes, nodes: Vec::new() };
        let mut open = std::collections::VecDeque::from([(0, 0, 0, 0)]);
        while let Some((place, depth, mut start, caller)) =
            open.pop_front().filter(|_| flame.nodes.len() < MAX_NODES)
        {
            let mut children = std::mem::take(&mut tree[place].children);
            children.retain(|&it| tree[it].bytes > flame.bytes / RESOLUTION);
            children.sort_by_key(|&it| Reverse(tree[it].bytes));
            for child in children {
                let Node { frame, bytes, ref kinds, .. } = tree[child];
                let kind = kinds
                    .iter()
                    .find(|&&(_, own)| own >= bytes - bytes / 10)
                    .map(|&(kind, _)| kind);
                let (site, own) = (
                    frame.map(|it| sites.describe(it)),
                    frame.is_some_and(|it| sites.owner(it) == Owner::User),
                );
                let line = site.as_ref().map(|site| (&site.file, site.line, &site.function));
                let id = FixedState::default().hash_one((caller, line)) as u32;
                flame.nodes.push(FlameNode { id, depth, start, bytes, site, kind, own });
                open.push_back((child, depth + 1, start, id));
                start = start.saturating_add(bytes);
            }
        }
        flame
    }
}
