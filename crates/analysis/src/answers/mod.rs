//! The answers of the commands. Serialised, they are the output of `--json`, so their field names are
//! kept from release to release.
//!
//! Each trace is first reduced to a small summary, so that a run of any number of ranks can be read.

pub mod advise;
pub mod causes;
pub mod check;
pub mod diff;
pub mod dry_run;
pub mod fit;
pub mod hardware;
pub mod heat;
pub mod leaks;
pub mod logs;
pub mod named_device;
pub mod peak;
pub mod recorded_gpu;
pub mod report;
pub mod rerun;
pub mod run;
pub mod summary;
pub mod top;
pub mod tune;

/// The version of the JSON. It changes only if a key changes its meaning, which is not planned.
pub const SCHEMA: u32 = 1;

#[cfg(test)]
mod tests {
    use schemars::generate::SchemaSettings;
    use schemars::transform::{RecursiveTransform, Transform};

    use super::*;

    /// `tests/test_answers.py` checks the Python classes against the same file.
    #[test]
    fn the_stored_schema_describes_the_answers() {
        type All = (
            report::Report,
            peak::Peak,
            leaks::Leaks,
            diff::Diff,
            check::Check,
            tune::Tune,
            fit::FitSearch,
        );
        let generator = SchemaSettings::default().for_serialize().into_generator();
        let mut schema = generator.into_root_schema_for::<All>();
        RecursiveTransform(|part: &mut schemars::Schema| {
            for key in ["description", "title", "format", "minimum", "maximum", "required"] {
                part.remove(key);
            }
        })
        .transform(&mut schema);
        let types = schema.get("$defs").and_then(|types| types.as_object()).unwrap();
        let lines: Vec<_> =
            types.iter().map(|(name, schema)| format!("\"{name}\": {schema}")).collect();
        let text = format!("{{\n{}\n}}\n", lines.join(",\n"));
        expect_test::expect_file!["../../../../tests/fixtures/answer_types.json"].assert_eq(&text);
    }
}
