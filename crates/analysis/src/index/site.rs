//! Picks from a stack the line that the job's author would recognise.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;

use foldhash::HashMap;
use memgauge_trace::{FrameId, FrameKind, FrameView, LoggedFrame, StackId, Trace, fact};
use serde::Serialize;

use super::source::Sources;

/// A file is compared with at most this many others of its name, because a trace may be hostile.
const MAX_NAMESAKES: usize = 1000;

/// About the length of a loop's body.
const NEARBY_LINES: u32 = 20;

/// A line of code.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Site {
    /// The file, as the job named it.
    pub file: String,
    /// The line, or `None` for a whole file or an autograd node.
    pub line: Option<u32>,
    /// The function, with its class where that is known.
    pub function: Option<String>,
    /// The text of the line, if the file is at hand and has not changed since the recording.
    pub code: Option<String>,
    /// The file's name, with as many folders as it takes to tell it from the job's other files.
    #[serde(skip)]
    pub short_file: String,
}

/// The shortest end of `file`, in whole names, that none of `others` ends in.
pub fn shortest_unique_path<'a>(file: &'a str, others: &[&str]) -> &'a str {
    let mut tails = file.rmatch_indices(['/', '\\']).map(|(at, _)| &file[at..]);
    let is_unique = |tail: &&str| {
        !matches!(&tail[1..], "__init__.py" | "__main__.py")
            && others.iter().all(|other| *other == file || !other.ends_with(tail))
    };
    tails.find(is_unique).map_or(file, |tail| &tail[1..])
}

impl Site {
    /// The file's name and the line, as in `train.py:31`.
    pub fn place(&self) -> String {
        let file = &self.short_file;
        match (self.line, &self.function) {
            (Some(line), _) => format!("{file}:{line}"),
            (None, function) => function.as_deref().unwrap_or(file).to_owned(),
        }
    }
}

/// Whose code a frame is. A later variant tells the user more than an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// C or C++ code, which is never a site.
    Native,
    Torch,
    AutogradNode,
    Library,
    User,
}

/// The two frames of a stack that a report shows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SiteFrames {
    /// The innermost frame of the highest [`Owner`] on the stack.
    pub site: Option<FrameId>,
    /// The frame that the same rule picks among those that the site called.
    pub callee: Option<FrameId>,
}

/// The sites of a trace's stacks, worked out on first use.
pub struct Sites<'a> {
    pub trace: &'a Trace,
    short_files: OnceCell<HashMap<&'a str, &'a str>>,
    owners: RefCell<HashMap<FrameId, Owner>>,
    frames: RefCell<HashMap<StackId, SiteFrames>>,
    sources: Sources<'a>,
}

impl<'a> Sites<'a> {
    /// The source files that the trace names are opened only if `with_code` is set.
    pub fn new(trace: &'a Trace, with_code: bool) -> Self {
        let sources = Sources::new(with_code.then_some(trace));
        Self {
            trace,
            short_files: OnceCell::new(),
            owners: RefCell::default(),
            frames: RefCell::default(),
            sources,
        }
    }

    pub fn frames(&self, stack: StackId) -> SiteFrames {
        *self.frames.borrow_mut().entry(stack).or_insert_with(|| {
            let (mut highest, mut frames) = (Owner::Native, SiteFrames::default());
            for frame in self.trace.stacks.walk(stack) {
                let owner = self.owner(frame);
                if owner > highest && !is_default_device_wrapper(self.trace.stacks.frame(frame)) {
                    (highest, frames) =
                        (owner, SiteFrames { site: Some(frame), callee: frames.site });
                }
            }
            frames
        })
    }

    pub fn owner(&self, frame: FrameId) -> Owner {
        let roots = self.trace.capture().map_or(&[][..], |it| &it.metadata.library_roots);
        let mut owners = self.owners.borrow_mut();
        *owners.entry(frame).or_insert_with(|| owner(self.trace.stacks.frame(frame), roots))
    }

    pub fn describe(&self, frame: FrameId) -> Site {
        let frame = self.trace.stacks.frame(frame);
        let line = Some(frame.line).filter(|_| frame.kind != FrameKind::AutogradNode);
        self.site_at(frame.file, line, Some(frame.function()))
    }

    /// The line of a frame and `count` lines on each side of it, with their numbers.
    pub fn lines_around(&self, frame: FrameId, count: u32) -> Vec<(u32, String)> {
        let frame = self.trace.stacks.frame(frame);
        self.sources
            .lines(frame.file, frame.line.saturating_sub(count)..=frame.line.saturating_add(count))
    }

    fn site_at(&self, file: &str, line: Option<u32>, function: Option<String>) -> Site {
        Site {
            file: file.to_owned(),
            line,
            function,
            code: line.and_then(|line| self.sources.line(file, line)),
            short_file: self.short_files().get(file).copied().unwrap_or(file).to_owned(),
        }
    }

    /// The short name of each of the trace's files. The user's files give way only to each other, so
    /// that a library's `utils.py` does not make the user's longer. A notebook's cell has its own name.
    pub fn short_files(&self) -> &HashMap<&'a str, &'a str> {
        self.short_files.get_or_init(|| {
            let roots = self.trace.capture().map_or(&[][..], |it| &it.metadata.library_roots);
            let frames: HashMap<_, _> =
                self.trace.stacks.all_frames().map(|it| (it.file, it)).collect();
            let mut by_name = HashMap::<_, Vec<_>>::default();
            for (file, frame) in frames {
                by_name
                    .entry(file.rsplit(['/', '\\']).next())
                    .or_default()
                    .push((file, owner(frame, roots)));
            }
            let namesakes = by_name.values().flat_map(|files| {
                files.iter().map(|&(file, owner)| {
                    let rivals =
                        files.iter().take(MAX_NAMESAKES).filter(|(_, other)| *other >= owner);
                    (
                        file,
                        shortest_unique_path(file, &rivals.map(|&(it, _)| it).collect::<Vec<_>>()),
                    )
                })
            });
            let cell = |file| self.trace.fact(None, &format!("{}{file}", fact::CELL_PREFIX));
            namesakes.map(|(file, short)| (file, cell(file).unwrap_or(short))).collect()
        })
    }

    /// The one line of the user's files whose code `matches`. If several do, only one that stands
    /// alone just after `near` counts, because a wrong line is worse than none.
    pub fn find_line(&self, near: Option<&Site>, matches: impl Fn(&str) -> bool) -> Option<Site> {
        let roots = &self.trace.capture()?.metadata.library_roots;
        let frames: BTreeMap<_, _> =
            self.trace.stacks.all_frames().map(|it| (it.file, it)).collect();
        let files = frames.into_values().filter(|&frame| owner(frame, roots) == Owner::User);
        let mut found: Vec<_> = files
            .flat_map(|it| {
                self.sources.find(it.file, &matches).into_iter().map(move |line| (it.file, line))
            })
            .collect();
        if found.len() > 1 {
            let (near_file, first) = near.and_then(|near| Some((&near.file, near.line?)))?;
            found.retain(|(file, line)| {
                file == near_file && (first..first.saturating_add(NEARBY_LINES)).contains(line)
            });
        }
        let [(file, line)] = found[..] else { return None };
        Some(self.site_at(file, Some(line), None))
    }

    /// The innermost line of a library other than torch, if the site called into one.
    pub fn library_frame(&self, stack: StackId) -> Option<FrameId> {
        let callee = self.frames(stack).callee.filter(|&it| self.owner(it) == Owner::Library)?;
        // While a compiled function runs its graph, its frame stays on the function's first line.
        let inner = self.trace.stacks.walk(stack).take_while(|&it| it != callee);
        let mut files = inner.map(|it| self.trace.stacks.frame(it).file);
        (!files.any(|file| file.ends_with("torch/_functorch/aot_autograd.py"))).then_some(callee)
    }

    pub fn site(&self, stack: StackId) -> Option<Site> {
        self.frames(stack).site.map(|frame| self.describe(frame))
    }
}

/// The site of a traceback in a log, by the same rule as that of a stack.
pub fn of_traceback(frames: &[LoggedFrame]) -> Option<Site> {
    let LoggedFrame { file, line, function } = frames
        .iter()
        .max_by_key(|it| owner(FrameView::python(&it.file, &it.function, it.line), &[]))?;
    Some(Site {
        file: file.clone(),
        line: Some(*line),
        function: Some(function.clone()),
        code: None,
        short_file: shortest_unique_path(file, &[]).to_owned(),
    })
}

/// With a default device set, every call of torch goes through this frame, so it says nothing.
fn is_default_device_wrapper(frame: FrameView<'_>) -> bool {
    frame.name.ends_with("__torch_function__")
        && frame.file.replace('\\', "/").ends_with("torch/utils/_device.py")
}

/// A snapshot may come from any machine, so the owner is judged mostly by the form of the path.
fn owner(frame: FrameView<'_>, library_roots: &[String]) -> Owner {
    match frame.kind {
        FrameKind::Python => {}
        FrameKind::Native => return Owner::Native,
        FrameKind::AutogradNode => return Owner::AutogradNode,
    }
    let path = frame.file.replace('\\', "/");
    let parts: Vec<&str> = path.split('/').collect();
    let name = parts.last().copied().unwrap_or_default();
    let installed = parts.iter().rposition(|it| matches!(*it, "site-packages" | "dist-packages"));
    let is_torch = |package: &str| matches!(package, "torch" | "torch_npu");

    // The next part of the path tells a checkout of PyTorch from a user's folder called `torch`.
    let in_torch_checkout = parts.windows(2).any(|pair| {
        const INSIDE: [&str; 7] =
            ["nn", "optim", "autograd", "cuda", "distributed", "utils", "amp"];
        pair[0] == "torch"
            && (INSIDE.contains(&pair[1]) || pair[1].starts_with('_') && pair[1] != "__init__.py")
    });
    // Inductor names each file by its hash, in a cache that may be anywhere.
    let hash = name.strip_prefix('c').and_then(|name| name.strip_suffix(".py"));
    let generated = hash
        .is_some_and(|it| it.len() == 51 && it.chars().all(|c| c.is_ascii_alphanumeric()))
        || name.starts_with("<eval_with_key>")
        || parts.iter().any(|part| part.starts_with("torchinductor_"));
    let in_torch = match installed {
        Some(at) => parts.get(at + 1).is_some_and(|package| is_torch(package)),
        None => in_torch_checkout,
    };
    // A dry run's wrappers stand inside torch's own calls. Only its trials allocate for themselves.
    let is_dry_run_wrapper = path.contains("/memgauge/_dry_run/") && name != "trials.py";
    if in_torch || generated || is_dry_run_wrapper {
        return Owner::Torch;
    }

    let standard = parts.windows(2).any(|pair| {
        let unix = pair[0].starts_with("lib") && pair[1].starts_with("python3");
        unix || pair[1] == "Lib" && frame.file.contains('\\')
    });
    // At the top level, `<string>` is a `python -c` script. Deeper down it is generated code, such
    // as the methods of a dataclass.
    let has_no_file =
        name.starts_with("<frozen ") || name == "<string>" && frame.name != "<module>";
    let console_script = matches!(parts[..], [.., "bin", _]) && !name.contains('.');
    let under_root = |root: &String| {
        frame.file.strip_prefix(root.as_str()).is_some_and(|rest| rest.starts_with(['/', '\\']))
    };
    if installed.is_some()
        || standard
        || has_no_file
        || console_script
        || library_roots.iter().any(under_root)
    {
        Owner::Library
    } else {
        Owner::User
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_told_apart_by_its_path() {
        let cases = [
            ("/srv/job/train.py", Owner::User),
            ("train.py", Owner::User),
            ("/srv/torch/train.py", Owner::User),
            ("/srv/job/lib/data.py", Owner::User),
            ("/opt/vendored-too/x.py", Owner::User),
            (r"D:\work\model.py", Owner::User),
            ("/tmp/ipykernel_41/2871.py", Owner::User),
            ("<stdin>", Owner::User),
            ("/v/lib/python3.11/site-packages/transformers/trainer.py", Owner::Library),
            ("/v/lib/python3.11/site-packages/keras/torch/nn/core.py", Owner::Library),
            ("/usr/lib64/python3.12/contextlib.py", Owner::Library),
            (r"C:\Python312\Lib\threading.py", Owner::Library),
            ("/v/bin/torchrun", Owner::Library),
            ("/opt/vendored/x.py", Owner::Library),
            ("<frozen runpy>", Owner::Library),
            ("<string>", Owner::Library),
            ("/usr/local/lib/python3.10/dist-packages/torch/_tensor.py", Owner::Torch),
            (r"C:\v\Lib\site-packages\torch\nn\functional.py", Owner::Torch),
            ("/src/pytorch/torch/nn/modules/linear.py", Owner::Torch),
            ("/cache/7o/c7oudyhed2fty2jhslylxkmiiqpgm4bbjebv633rvzvkmkynnio4.py", Owner::Torch),
            ("/v/site-packages/memgauge/_dry_run/patch.py", Owner::Torch),
            ("/tmp/torchinductor_me/ab/cab.py", Owner::Torch),
        ];
        for (file, expected) in cases {
            let frame = FrameView::python(file, "f", 1);
            assert_eq!(owner(frame, &["/opt/vendored".into()]), expected, "{file}");
        }
    }

    #[test]
    fn the_wrapper_of_a_default_device_is_passed_over() {
        let mut trace = Trace::default();
        let [wrapper, linear, user] = [
            ("/v/site-packages/torch/utils/_device.py", "__torch_function__"),
            ("/v/site-packages/torch/nn/modules/linear.py", "forward"),
            ("train.py", "main"),
        ]
        .map(|(file, name)| trace.stacks.intern(FrameView::python(file, name, 1)));
        let through_a_layer = trace.stacks.stack_of([wrapper, linear, user].into_iter());
        let direct = trace.stacks.stack_of([wrapper, user].into_iter());
        let (sites, site) = (Sites::new(&trace, false), Some(user));
        assert_eq!(sites.frames(through_a_layer), SiteFrames { site, callee: Some(linear) });
        assert_eq!(sites.frames(direct), SiteFrames { site, callee: None });
    }

    #[test]
    fn the_site_is_the_innermost_frame_of_the_highest_owner() {
        let [torch, library] = ["/v/site-packages/torch/a.py", "/v/site-packages/trl/b.py"];
        let cases: [(&[&str], _); 4] = [
            (&[torch, library, "model.py", torch, "train.py"], Some("model.py")),
            (&[torch, library, "/v/site-packages/trl/outer.py"], Some(library)),
            (&[torch], Some(torch)),
            (&[], None),
        ];
        for (files, expected) in cases {
            let mut trace = Trace::default();
            let stacks = &mut trace.stacks;
            let frames: Vec<_> =
                files.iter().map(|it| stacks.intern(FrameView::python(it, "f", 1))).collect();
            let stack = stacks.stack_of(frames.into_iter());
            assert_eq!(
                Sites::new(&trace, false).site(stack).map(|it| it.file).as_deref(),
                expected
            );
        }
    }
}
