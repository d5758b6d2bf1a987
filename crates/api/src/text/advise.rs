//! `advise`.

use memgauge_analysis::messages::advise::{NO_CURE, headline, is_wide, peak_or_range};
use memgauge_analysis::{Cure, Cures, Plan, Run};
use memgauge_units::size::format;

use super::findings::notes;
use super::layout::{BAD, BOLD, DIM, GOOD, WARNING, clean, hanging, join, paint, paragraph};

/// The text of `memgauge advise`. What makes the job fit comes first.
pub fn advise(run: &Run, answer: &Cures) -> String {
    cures(answer, &run.lead().map(|lead| clean(&lead.name)).unwrap_or_default())
}

pub(super) fn cures(cures: &Cures, place: &str) -> String {
    let headline = headline(cures.peak_requested_bytes, cures.is_lower_bound, place);
    let list = match &cures.cures[..] {
        [] => paragraph(NO_CURE),
        all => {
            paragraph(&paint(BOLD, "Each cure by itself:"))
                + &String::from_iter(all.iter().map(cure))
        }
    };
    join([
        paragraph(&paint(BOLD, &headline)),
        cures.plan.as_ref().map(plan).unwrap_or_default(),
        list,
        notes(&cures.notes),
    ])
}

fn plan(plan: &Plan) -> String {
    let style = match plan.fits {
        Some(true) => GOOD.bold(),
        Some(false) => BAD,
        None => WARNING,
    };
    let steps = (1..)
        .zip(&plan.cures)
        .map(|(number, cure): (u32, _)| hanging(&format!("  {number}. "), &explanation(cure)));
    paragraph(&paint(style, &plan.message)) + &steps.collect::<String>()
}

fn explanation(cure: &Cure) -> String {
    format!("{} {}", clean(&cure.words.action), paint(DIM, &cure.words.price))
}

fn cure(cure: &Cure) -> String {
    let (least, most) = (cure.min_peak_requested_bytes, cure.max_peak_requested_bytes);
    let (peak, before) =
        (cure.peak_requested_bytes, cure.peak_requested_bytes.saturating_add(cure.saved_bytes));
    let title = match () {
        _ if cure.setting.is_some() => format!("{} of reserved memory", format(cure.saved_bytes)),
        _ if is_wide(least, peak, most) => {
            let [surely, perhaps] = [most, least].map(|peak| format(before.saturating_sub(peak)));
            format!("{surely} to {perhaps}, for a peak of {}", peak_or_range(least, peak, most))
        }
        _ => format!("{}, for a peak of {}", format(cure.saved_bytes), format(peak)),
    };
    let title = format!("{} saves {title}", cure.kind);
    format!("\n  {}\n{}", paint(GOOD, &title), hanging("    ", &explanation(cure)))
}
