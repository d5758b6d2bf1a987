//! Draws the report's pictures as SVG. Colours are referred to by the names of the viewer's CSS
//! variables.

use std::fmt::Write;

use maud::{Markup, html};
use memgauge_analysis::Heat;
use memgauge_analysis::explore::{Axis, Flame, Scene, SegmentMap, Stacking};
use memgauge_units::size::format;

const WIDTH: usize = 1000;
const GUTTER: usize = 60;
const PLOT: usize = WIDTH - GUTTER;

/// No character of a label is wider than this.
const CHARACTER_WIDTH: usize = 7;

const HEAT_COLORS: u64 = 9;
const MAX_FLAME_DEPTH: usize = 40;
const MAX_SHAPES: usize = 1500;

fn fill(color: &str) -> String {
    format!("fill:var(--{color})")
}

fn round_to_tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

pub fn swatch(color: &str) -> Markup {
    html! { i.swatch style=(format!("background:var(--{color})")) {} }
}

/// Returns an SVG path that starts at the baseline, follows the tops of the columns, and returns to
/// the baseline.
fn area(tops: impl Iterator<Item = usize>, base: usize) -> String {
    let (mut path, mut last) = (format!("M{GUTTER} {base}"), base);
    for (column, top) in tops.enumerate() {
        if std::mem::replace(&mut last, top) != top {
            _ = write!(path, "H{}V{top}", GUTTER + column);
        }
    }
    path + &format!("H{WIDTH}V{base}")
}

pub fn timeline(scene: &Scene<'_>, moment: u64) -> Markup {
    const HEIGHT: usize = 280;
    let (outline, extent) = (scene.outline(), scene.extent(Axis::Events));
    let window = scene.window(Axis::Events, (0.0, extent), PLOT, Stacking::Kind);
    let x = |place: f64| round_to_tenths(GUTTER as f64 + place / extent * PLOT as f64);
    let y = |bytes: u64| {
        HEIGHT
            .saturating_sub((bytes as f64 / window.ceiling as f64 * HEIGHT as f64).round() as usize)
    };
    let below = |band: usize| {
        let sums = (0..PLOT).map(|column| {
            window.bands[..=band].iter().fold(0, |sum: u64, it| sum.saturating_add(it[column]))
        });
        area(sums.map(y), HEIGHT)
    };
    let used =
        (0..window.bands.len()).filter(|&band| window.bands[band].iter().any(|&bytes| bytes > 0));
    let (used, here): (Vec<_>, _) =
        (used.collect(), scene.moment(memgauge_analysis::explore::Filter { moment, search: "" }));
    html! {
        svg viewBox=(format!("0 -8 {WIDTH} {}", HEIGHT + 30)) role="img" aria-label="Memory over time, by kind" {
            @for (bytes, label) in &window.ticks {
                line.grid x1=(GUTTER) x2=(WIDTH) y1=(y(*bytes)) y2=(y(*bytes)) {}
                text x=(GUTTER - 8) y=(y(*bytes) + 4) text-anchor="end" { (label) }
            }
            @if outline.caches { path.reserved d=(area(window.reserved.iter().copied().map(y), HEIGHT)) {} }
            @for &band in used.iter().rev() { path d=(below(band)) style=(fill(&window.legend[band].color)) {} }
            @if let Some(capacity) = outline.capacity_bytes.filter(|&it| it <= window.ceiling) {
                line.limit x1=(GUTTER) x2=(WIDTH) y1=(y(capacity)) y2=(y(capacity)) {}
                text.bad x=(GUTTER + 6) y=(y(capacity).saturating_sub(5)) { "device " (format(capacity)) }
            }
            @for step in window.steps.iter().step_by(window.steps.len() / 14 + 1) {
                text x=(x((step.from + step.to) / 2.0)) y=(HEIGHT + 17) text-anchor="middle" { "step " (step.value) }
            }
            line.mark x1=(x(moment as f64 + 0.5)) x2=(x(moment as f64 + 0.5)) y1="0" y2=(y(here.requested_bytes)) {}
            @for oom in &window.ooms { circle.bad cx=(x(oom.from + 0.5)) cy="0" r="4" { title { "out of memory" } } }
        }
        ul.legend {
            @for &band in used.iter().rev() {
                li { (swatch(&window.legend[band].color)) (window.legend[band].label) b { (format(here.bands[0][band])) } }
            }
            @if outline.caches { li { (swatch("cache")) "reserved" b { (format(here.reserved_bytes)) } } }
        }
    }
}

pub fn flame(flame: &Flame) -> Markup {
    let width = |bytes: u64| round_to_tenths(bytes as f64 / flame.bytes as f64 * WIDTH as f64);
    let nodes = flame
        .nodes
        .iter()
        .filter(|it| it.depth < MAX_FLAME_DEPTH && width(it.bytes) >= 3.0)
        .take(MAX_SHAPES);
    let rows = nodes.clone().map(|it| it.depth + 1).max().unwrap_or(0);
    html! {
        svg viewBox=(format!("0 0 {WIDTH} {}", rows * 20)) role="img" aria-label="Flame graph" {
            @for node in nodes {
                @let function = node.site.as_ref().map_or("no stack", |site| site.function.as_deref().unwrap_or_default());
                @let function: String = function.chars().take(120).collect();
                @let place = node.site.as_ref().filter(|site| site.line.is_some()).map(|site| site.place());
                @let name = format!("{function} {}", place.unwrap_or_default());
                // A line number that is cut short would be another line's.
                @let fits = (name.chars().count() * CHARACTER_WIDTH + 10) as f64 <= width(node.bytes);
                svg x=(width(node.start)) y=(node.depth * 20) width=(width(node.bytes)) height="20" {
                    title { (name) ": " (format(node.bytes)) }
                    rect.call width="100%" height="20" fill-opacity="0.45" style=(fill(node.kind.map_or("rest", |it| it.name()))) {}
                    @if width(node.bytes) > 40.0 { text x="5" y="14" { @if fits { (name) } @else { (function) } } }
                }
            }
        }
    }
}

/// Draws the 12 segments with the most free space, each as a bar.
pub fn segments(map: &SegmentMap) -> Markup {
    let mut segments: Vec<_> = map.segments.iter().collect();
    segments.sort_by_key(|it| std::cmp::Reverse(it.free_bytes));
    segments.truncate(12);
    let longest = segments.iter().map(|it| it.bytes).max().unwrap_or(1);
    let width = |bytes: u64| round_to_tenths(bytes as f64 / longest as f64 * (PLOT - 100) as f64);
    html! {
        p.notes {
            "Of " (format(map.reserved_bytes)) " in segments, " (format(map.pinned_bytes)) " is free but shares a segment with live blocks, and "
            (format(map.empty_bytes)) " is in empty segments. The segments below have the most free space."
        }
        svg viewBox=(format!("0 0 {WIDTH} {}", segments.len() * 20)) role="img" aria-label="Segments" {
            pattern #free width="5" height="5" patternUnits="userSpaceOnUse" patternTransform="rotate(45)" {
                rect width="1.5" height="5" style=(fill("pinned")) {}
            }
            @for (row, segment) in segments.iter().enumerate() {
                g transform=(format!("translate({GUTTER} {})", row * 20)) {
                    text x="-8" y="12" text-anchor="end" { (format(segment.bytes)) }
                    rect width=(width(segment.bytes)) height="16" style=(fill("cache")) {}
                    @if !segment.pieces.is_empty() { rect width=(width(segment.bytes)) height="16" fill="url(#free)" {} }
                    @for piece in segment.pieces.iter().take(MAX_SHAPES / 12) {
                        rect x=(width(piece.offset)) width=(width(piece.bytes).max(1.0)) height="16" style=(fill(piece.kind.name())) {}
                    }
                    text x=(width(segment.bytes) + 8.0) y="12" { (format(segment.free_bytes)) " free" }
                }
            }
        }
    }
}

/// Draws a heat map of ranks by steps. With many ranks, each row shows the maximum of several.
pub fn heat(heat: &Heat) -> Markup {
    let groups: Vec<_> = heat.rows.chunks(heat.rows.len().div_ceil(128)).collect();
    let (columns, [low, high]) = (heat.steps.div_ceil(heat.width) as usize, heat.scale);
    let height = (320 / groups.len()).clamp(2, 18);
    let mut paths = vec![String::new(); HEAT_COLORS as usize];
    for (row, ranks) in groups.iter().enumerate() {
        let shade = |column: usize| {
            let value = ranks.iter().filter_map(|it| *it.values.get(column)?).max()?;
            Some(
                (u128::from(value.saturating_sub(low)) * u128::from(HEAT_COLORS - 1)
                    / u128::from((high - low).max(1))) as usize,
            )
        };
        let (shades, mut left): (Vec<_>, _) = ((0..columns).map(shade).collect(), 0);
        for run in shades.chunk_by(|a, b| a == b) {
            run[0]
                .inspect(|&shade| _ = write!(paths[shade], "M{left} {row}h{0}v1h-{0}z", run.len()));
            left += run.len();
        }
    }
    html! {
        svg viewBox=(format!("0 0 {WIDTH} {}", groups.len() * height + 20)) role="img" aria-label="Ranks by steps" {
            g shape-rendering="crispEdges" transform=(format!("translate({GUTTER}) scale({} {height})", PLOT as f64 / columns as f64)) {
                @for (shade, path) in paths.iter().enumerate() { path d=(path) style=(fill(&format!("heat-{shade}"))) {} }
            }
            @for (row, ranks) in groups.iter().enumerate().step_by(16usize.div_ceil(height).next_power_of_two()) {
                @let y = row * height + height / 2 + 4;
                // The name of a file is too long for the gutter.
                @if ranks[0].name.len() * CHARACTER_WIDTH > GUTTER + CHARACTER_WIDTH {
                    text x=(GUTTER + 6) y=(y) { (ranks[0].name) }
                } @else {
                    text x=(GUTTER - 8) y=(y) text-anchor="end" { (ranks[0].name) }
                }
            }
            text x=(GUTTER) y=(groups.len() * height + 16) { "step 1" }
            text x=(WIDTH) y=(groups.len() * height + 16) text-anchor="end" { "step " (heat.steps) }
        }
        ul.legend { li { (swatch("heat-0")) (format(low)) " or less" } li { (swatch("heat-8")) (format(high)) } }
    }
}
