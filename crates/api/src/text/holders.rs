//! The table of who holds the memory.

use memgauge_analysis::messages::{blocks, counted};
use memgauge_analysis::{
    Attribution, BlockFacts, Grouping, Holder, Kind, Site, shortest_unique_path,
};
use memgauge_units::size;
use textwrap::core::display_width;

use super::layout::{ACCENT, BOLD, DIM, WIDTH, clean, clip, continued_rows, paint, table};

/// How many sites are shown of a module, a kind or a phase.
const GROUP_SITES: usize = 3;

/// A site with at least one of this many bytes gets a second row, for its shape, layer and keeper.
const SMALLEST_SHARE_WITH_FACTS: u64 = 25;

/// The first `limit` holders, then one row for the rest.
///
/// Without `with_blocks`, holders under 0.01% of the total always go into that last row.
pub fn holders(all: &[Holder], limit: usize, by: Grouping, with_blocks: bool) -> String {
    let (total, common_caller) = (sum(all, |it| it.bytes), common_caller(all));
    let significant = all.iter().filter(|it| with_blocks || it.bytes >= total / 10_000).count();
    let count = limit.min(significant.max(1));
    // A row for the rest would take the place of the one holder that it stands for.
    let (shown, rest) = all.split_at(if all.len() <= count + 1 { all.len() } else { count });
    let inner_rows: Vec<_> =
        shown.iter().map(|it| inner(it, total, limit, common_caller)).collect();
    let files: Vec<_> = shown
        .iter()
        .chain(inner_rows.iter().flatten().copied())
        .filter_map(|it| Some(it.site.as_ref()?.file.as_str()))
        .collect();
    let figures = |bytes: u64, blocks: u64| {
        let share = bytes as f64 / total.max(1) as f64 * 100.0;
        let share = if share < 0.5 { "<1%".to_owned() } else { format!("{share:.0}%") };
        let blocks = with_blocks.then(|| paint(DIM, &counted(blocks, "block")));
        [size::format(bytes), paint(DIM, &share)].into_iter().chain(blocks).collect::<Vec<_>>()
    };

    let row = |holder: &Holder, inner: bool| {
        let mut row = figures(holder.bytes, holder.blocks);
        let kind = holder.kind.filter(|&it| it != Kind::BeforeRecording).map_or("", Kind::name);
        let mostly = if holder.mixed && !kind.is_empty() { "mostly " } else { "" };
        let kind = format!("{mostly}{}", kind.replace('_', " "));
        match (&holder.site, &holder.name) {
            (Some(site), _) => row.extend([
                kind,
                marked(&place(site, &files), inner),
                site.code.clone().or(site.function.clone()).unwrap_or_default(),
            ]),
            (_, Some(name)) => {
                // The name of a layer or a tensor is one of its facts, so only the other is added.
                let (name, other) = match by {
                    Grouping::Layer => (
                        blocks::layer(&holder.facts).unwrap_or(group_name(name)),
                        blocks::shape(&holder.facts),
                    ),
                    Grouping::Tensor => (group_name(name), blocks::layer(&holder.facts)),
                    _ => (group_name(name), None),
                };
                let other = other.map(|text| format!("  {}", paint(DIM, &clip(&text, 50))));
                row.push(paint(BOLD, &clip(&name, 70)) + &other.unwrap_or_default());
            }
            _ if !kind.is_empty() => {
                row.extend([kind, paint(DIM, explanation(holder.attribution))])
            }
            _ => row.push(paint(DIM, explanation(holder.attribution))),
        }
        row
    };
    let mut rows = Vec::new();
    for (holder, inner) in shown.iter().zip(&inner_rows) {
        for (share, is_inner) in
            [(holder, false)].into_iter().chain(inner.iter().map(|&it| (it, true)))
        {
            rows.push(row(share, is_inner));
            let is_large =
                holder.name.is_none() && share.bytes >= total / SMALLEST_SHARE_WITH_FACTS;
            let repeats = is_inner && share.facts == holder.facts;
            if is_large && !repeats {
                rows.extend(fact_rows(share, with_blocks));
            }
        }
    }
    // The line of code gets whatever room the other columns leave.
    let code = if with_blocks { 5 } else { 4 };
    let width = |column: usize| {
        rows.iter()
            .filter(|row| row.len() > code)
            .map(|row: &Vec<String>| display_width(&row[column]))
            .max()
    };
    let room =
        WIDTH.saturating_sub((0..code).filter_map(width).sum::<usize>() + 2 * code + 2).max(30);
    for cell in rows.iter_mut().filter_map(|row| row.get_mut(code)) {
        *cell = paint(DIM, &clip(cell, room));
    }
    if !rest.is_empty() {
        let mut row = figures(sum(rest, |it| it.bytes), sum(rest, |it| it.blocks));
        let noun = match by {
            Grouping::Line => "site",
            Grouping::File => "file",
            Grouping::Layer => "layer",
            Grouping::Tensor => "shape",
            _ => "group",
        };
        row.push(paint(DIM, &format!("{} other {noun}s", size::grouped(rest.len() as u64))));
        rows.push(row);
    }
    let caller = common_caller.map(|site| {
        let text = format!("The library lines were reached from {}.", place(site, &files));
        format!("  {}\n", paint(DIM, &text))
    });
    table(rows, if with_blocks { &[0, 1, 2] } else { &[0, 1] }) + &caller.unwrap_or_default()
}

/// The rows below a holder's own, which start under its kind.
fn fact_rows(holder: &Holder, with_blocks: bool) -> Vec<Vec<String>> {
    // Nobody wonders why the model and its optimizer are kept.
    let is_expected =
        matches!(holder.kind, Some(Kind::Parameters | Kind::Gradients | Kind::OptimizerState));
    let kept_by = holder.facts.kept_by.clone().filter(|it| !is_expected || it.is_surprising());
    let text = blocks::describe(&BlockFacts { kept_by, ..holder.facts.clone() });
    let (columns, indent) = if with_blocks { (3, 34) } else { (2, 20) };
    text.map(|text| continued_rows(&clip(&text, 3 * WIDTH), columns, WIDTH - indent))
        .unwrap_or_default()
}

/// The site, like `trainer.train()`, through which several groups got most of the memory.
fn common_caller(groups: &[Holder]) -> Option<&Site> {
    let leaders =
        || groups.iter().filter(|it| it.name.is_some()).filter_map(|it| it.inside.first());
    let site = leaders().next()?.site.as_ref()?;
    let led: Vec<_> =
        leaders().filter(|it| it.site.as_ref() == Some(site) && !it.inside.is_empty()).collect();
    let bytes = led.iter().map(|it| it.bytes).fold(0, u64::saturating_add);
    (led.len() > 2 && bytes > sum(groups, |it| it.bytes) / 2).then_some(site)
}

/// The rows below a holder's own.
fn inner<'a>(
    holder: &'a Holder,
    total: u64,
    limit: usize,
    common_caller: Option<&Site>,
) -> Vec<&'a Holder> {
    let shares = holder.inside.iter().flat_map(|it| {
        let is_skipped =
            common_caller.is_some() && it.site.as_ref() == common_caller && !it.inside.is_empty();
        if is_skipped { &it.inside[..] } else { std::slice::from_ref(it) }
    });
    let count = match holder.name {
        Some(_) if holder.bytes > total / 50 && shares.clone().any(|it| it.site.is_some()) => {
            GROUP_SITES
        }
        // One line that holds most of the memory tells little by itself.
        None if holder.bytes > total / 2 && holder.inside.len() > 1 => limit.saturating_sub(3),
        _ => 0,
    };
    shares.filter(|it| it.bytes >= holder.bytes / 1000).take(count).collect()
}

/// Styles a place for a row of its own, or for a row inside another.
pub fn marked(place: &str, inner: bool) -> String {
    if inner { format!("└ {}", paint(DIM, place)) } else { paint(ACCENT, place) }
}

/// A module's name is the user's own, and stays as it is.
fn group_name(name: &str) -> String {
    let ours = [
        Kind::OptimizerState.name(),
        Kind::BeforeRecording.name(),
        "no_module",
        "no_layer",
        "no_shape",
    ];
    if ours.contains(&name) { name.replace('_', " ") } else { name.to_owned() }
}

fn sum(holders: &[Holder], of: fn(&Holder) -> u64) -> u64 {
    holders.iter().map(of).fold(0, u64::saturating_add)
}

fn explanation(attribution: Attribution) -> &'static str {
    match attribution {
        Attribution::BeforeHistory => "allocated before recording, or before its oldest event",
        Attribution::Unlisted => "small blocks that the size cap left unlisted",
        _ => "no Python stack (on a GPU, mostly the backward pass)",
    }
}

/// `model.py:141`, with as many folders as it takes to tell the file from the `others`.
pub fn place(site: &Site, others: &[&str]) -> String {
    let among_others = shortest_unique_path(&site.file, others);
    // A notebook's cell has a name that is no part of its file's.
    let is_path = site.file.ends_with(&site.short_file);
    let short = if is_path && among_others.len() > site.short_file.len() {
        among_others
    } else {
        &site.short_file
    };
    let skipped = short.chars().count().saturating_sub(60);
    let short: String = "…".chars().take(skipped).chain(short.chars().skip(skipped)).collect();
    match site.line {
        Some(line) => format!("{}:{line}", clean(&short)),
        None => clean(&short),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_keeps_only_the_folders_that_tell_it_apart() {
        let files =
            ["/w/a/model.py", "/w/b/model.py", r"D:\w\train.py", "/w/nets/__init__.py", "x.py"];
        let shown = files.map(|file| {
            place(
                &Site {
                    file: file.into(),
                    line: Some(3),
                    function: None,
                    code: None,
                    short_file: String::new(),
                },
                &files,
            )
        });
        assert_eq!(
            shown,
            ["a/model.py:3", "b/model.py:3", "train.py:3", "nets/__init__.py:3", "x.py:3"]
        );
    }
}
