//! `fit`.

use memgauge_analysis::messages::counted;
use memgauge_analysis::{FitResult, FitSearch, FitValues, Run};
use memgauge_units::size::format;

use super::advise::cures;
use super::layout::{ACCENT, BAD, BOLD, DIM, GOOD, WARNING, clean, join, paint, paragraph, table};
use super::shell_word;

/// The text of `memgauge fit`. It ends with the command lines to use.
pub fn fit(search: &FitSearch) -> String {
    let results = &search.results;
    let mut remarks = Vec::new();
    for note in results.iter().flat_map(|result| &result.notes) {
        remarks.extend(Some(note.clone()).filter(|note| !remarks.contains(note)));
    }
    let mut errors: Vec<_> = results.iter().filter_map(|result| result.error.as_deref()).collect();
    errors.dedup();
    let errors =
        errors.iter().map(|error| String::from_iter(error.lines().map(|it| clean(it) + "\n")));
    // Advice is long, so it is shown only if nothing at all fits.
    let nothing_fits = results.iter().all(|result| result.fits != Some(true));
    let advice =
        results.iter().find_map(|it| Some((it, it.advice.as_ref()?))).filter(|_| nothing_fits);
    let advice =
        advice.map(|(result, advice)| cures(advice, &fit_name(&result.gpu, &result.values)));
    let kept = match &results[..] {
        [FitResult { capture: Some(folder), .. }] => {
            format!(" The capture of the answer is in {}.", shell_word(folder))
        }
        _ => String::new(),
    };
    let took = format!("That took {}.{kept}", counted(search.runs, "dry run"));
    join(
        [if let [only] = &results[..] { verdict(only) } else { overview(results) }]
            .into_iter()
            .chain([String::from_iter(remarks.iter().map(|it| paragraph(&clean(it))))])
            .chain(errors)
            .chain(advice)
            .chain([paragraph(&paint(DIM, &took)), commands(results)]),
    )
}

fn assignments(values: &FitValues) -> String {
    clean(&Vec::from_iter(values.iter().map(|(name, value)| format!("{name}={value}"))).join(" "))
}

/// A GPU and some values, as in `h100, batch=24`.
pub fn fit_name(gpu: &str, values: &FitValues) -> String {
    let parts = [clean(gpu), assignments(values)];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(", ")
}

fn verdict(result: &FitResult) -> String {
    let (gpu, values) = (clean(&result.gpu), assignments(&result.values));
    let (Some(true), Some(peak), Some(spare)) =
        (result.fits, result.peak_reserved_bytes, result.spare_bytes)
    else {
        return paragraph(&match result.fits {
            None => paint(WARNING, &format!("There is no answer for {gpu}.")),
            _ => paint(BAD, &format!("Nothing fits on {gpu}, not even {values}.")),
        });
    };
    let [peak, spare] = [peak, spare].map(format);
    let margin = Some(result.margin_bytes).filter(|&bytes| bytes > 0).map(|bytes| {
        paragraph(&format!("Each run had to leave {} free, which --margin sets.", format(bytes)))
    });
    let retries = result.retries.filter(|&count| count > 0).map(|count| {
        let instead = match &result.values_without_retries {
            Some(values) => format!("The largest with no retries is {}.", assignments(values)),
            None => "No value was seen to fit without them.".to_owned(),
        };
        paragraph(&format!(
            "The allocator retries {} there, which slows a job. {instead}",
            counted(count, "time")
        ))
    });
    paragraph(&paint(
        GOOD.bold(),
        &format!("{values} fits on {gpu}, with {peak} reserved and {spare} to spare."),
    )) + &margin.unwrap_or_default()
        + &retries.unwrap_or_default()
}

fn overview(results: &[FitResult]) -> String {
    let heading =
        ["GPU", "values", "verdict", "reserved", "spare", "retries", "with no retries", "capture"];
    let row = |result: &FitResult| {
        let other = result.values_without_retries.as_ref().filter(|it| **it != result.values);
        let differs = |(name, value): &(&String, _)| result.values.get(*name) != Some(*value);
        let other = other
            .map(|it| it.iter().filter(differs).map(|(a, b)| (a.clone(), b.clone())).collect());
        vec![
            clean(&result.gpu),
            paint(BOLD, &assignments(&result.values)),
            match result.fits {
                Some(true) => paint(GOOD, "fits"),
                Some(false) => paint(BAD, "does not fit"),
                None => paint(WARNING, "no answer"),
            },
            result.peak_reserved_bytes.map(format).unwrap_or_default(),
            result.spare_bytes.map(format).unwrap_or_default(),
            result.retries.map(|count| count.to_string()).unwrap_or_default(),
            other.as_ref().map(assignments).unwrap_or_default(),
            paint(DIM, &clean(result.capture.as_deref().unwrap_or_default())),
        ]
    };
    let heading = heading.map(|it| paint(DIM, it)).to_vec();
    table([heading].into_iter().chain(results.iter().map(row)).collect(), &[3, 4, 5])
}

fn commands(results: &[FitResult]) -> String {
    let has_several_gpus = results.iter().any(|result| result.gpu != results[0].gpu);
    let line = |result: &FitResult| {
        let gpu =
            if has_several_gpus { format!("  # {}", clean(&result.gpu)) } else { String::new() };
        Some(format!("{}{}\n", paint(ACCENT, result.command.as_ref()?), paint(DIM, &gpu)))
    };
    results.iter().filter_map(line).collect()
}

/// Why a run of a search has no verdict. It `is_idle` if it ended without calling its model.
pub fn fit_failure(values: &FitValues, run: &Run, is_idle: bool, output: &str) -> String {
    let what = match () {
        _ if is_idle => "ended before it ran its model, as it does if its data do not fill a batch",
        _ if run.end.is_complete_success() => "put nothing on the GPU",
        _ => "did not reach its end, and not for lack of GPU memory",
    };
    let outcome = run.report().outcome_message.filter(|_| !run.end.is_complete_success());
    let first = [Some(format!("With {}, the job {what}.", assignments(values))), outcome];
    format!("{}\n{output}", Vec::from_iter(first.into_iter().flatten()).join(" "))
        .trim_end()
        .to_owned()
}

/// What bears on a value that fits. `ended_range` names the range, if that is its last value.
pub fn fit_notes(run: &Run, ended_range: Option<&str>, has_no_effect: bool) -> Vec<String> {
    let end = ended_range.map(|name| match has_no_effect {
        true => {
            format!("The peak was the same in every run, so check that the job uses {{{name}}}.")
        }
        false => format!("The range of {name} ends there, so a value beyond it may fit too."),
    });
    let open =
        run.devices().filter_map(|device| device.fit.as_ref()).find(|fit| fit.fits.is_none());
    let guesses = run.needs_other_guesses().then(|| {
        "The job read values that a dry run has to guess. `memgauge dry-run` with this answer shows \
         whether other guesses change it."
            .to_owned()
    });
    end.into_iter()
        .chain(
            open.and_then(|fit| fit.basis())
                .map(|it| format!("That is not certain for a real GPU. {it}")),
        )
        .chain(guesses)
        .collect()
}
