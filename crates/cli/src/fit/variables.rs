//! The values of `--vary`, and their places in the job's arguments.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, bail, ensure};
use memgauge_api::{FitValue, FitValues};

/// No argument has more values than this that are worth telling apart.
const MAX_VALUES: u64 = 1 << 20;

#[derive(Debug, Clone)]
pub struct Variable {
    pub name: String,
    pub values: Values,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Values {
    /// The largest of these that fits is searched for.
    Range(Vec<u64>),
    /// Each of these gets a result of its own.
    List(Vec<FitValue>),
}

impl Variable {
    /// Reads `NAME=FIRST..LAST`, `NAME=FIRST..LAST:STEP` or `NAME=A,B`.
    pub fn parse(text: &str) -> Result<Self> {
        let Some((name, values)) = text.split_once('=') else {
            bail!("write a range such as batch=1..256, or a list such as dtype=bf16,fp32");
        };
        let name = name.trim().trim_start_matches('{').trim_end_matches('}');
        let is_in_name = |c: char| c.is_alphanumeric() || "_-.".contains(c);
        ensure!(!name.is_empty() && name.chars().all(is_in_name), "the name must be one word");
        let is_range = |(first, _): &(&str, &str)| {
            first.trim().starts_with(|c: char| c.is_ascii_digit() || c == '-')
        };
        let values = match values.split_once("..").filter(is_range) {
            Some((first, rest)) => Values::Range(range(first, rest)?),
            None => {
                let mut list = Vec::new();
                for value in values
                    .split(',')
                    .map(str::trim)
                    .filter(|it| !it.is_empty())
                    .map(FitValue::parse)
                {
                    list.extend(Some(value).filter(|value| !list.contains(value)));
                }
                let numbers = values.split(['-', ':']).map(|it| it.trim().parse::<u64>());
                if let [Ok(first), Ok(last)] = numbers.collect::<Vec<_>>()[..] {
                    bail!("write a range with two dots, as in {name}={first}..{last}");
                }
                ensure!(!list.is_empty(), "there is no value after the =");
                Values::List(list)
            }
        };
        Ok(Self { name: name.to_owned(), values })
    }

    pub fn placeholder(&self) -> String {
        format!("{{{}}}", self.name)
    }
}

fn range(first: &str, rest: &str) -> Result<Vec<u64>> {
    let (last, step) = rest.split_once(':').unwrap_or((rest, "1"));
    let numbers = [first, last.trim_start_matches('='), step];
    let [Ok(first), Ok(last), Ok(step @ 1..)] =
        numbers.map(|it| it.trim().replace('_', "").parse::<u64>())
    else {
        bail!("a range has whole numbers, as in 1..256, or with a step, as in 512..8192:512");
    };
    ensure!(first <= last, "a range must start with its smaller number");
    ensure!(
        (last - first) / step < MAX_VALUES,
        "the range is too long; give it a step, as in 512..8192:512"
    );
    Ok((0..=(last - first) / step).map(|row| first + row * step).collect())
}

/// Every combination of the listed values. With no list, there is one that is empty.
pub fn combinations(variables: &[Variable]) -> Vec<FitValues> {
    variables.iter().fold(vec![FitValues::new()], |combinations, variable| {
        let Values::List(values) = &variable.values else { return combinations };
        let with = |old: &FitValues, value: &FitValue| {
            old.clone().into_iter().chain([(variable.name.clone(), value.clone())]).collect()
        };
        combinations.iter().flat_map(|old| values.iter().map(move |it| with(old, it))).collect()
    })
}

/// Replaces each `{name}`. Any other braces stay, as those of JSON do, and so do braces in a value.
pub fn fill(argument: &OsStr, values: &FitValues) -> OsString {
    let Some(text) = argument.to_str() else { return argument.to_owned() };
    let mut parts = text.split('{');
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_once('}').and_then(|(name, rest)| Some((values.get(name)?, rest))) {
            Some((value, rest)) => filled += &format!("{value}{rest}"),
            None => filled += &format!("{{{part}"),
        }
    }
    filled.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_includes_both_ends_and_a_list_keeps_its_text() {
        let values = |text| Variable::parse(text).map(|it| it.values).ok();
        for text in ["n=2..4", " n = 2 .. 4", "{n}=2..=4", "n=2..4:1"] {
            assert_eq!(values(text), Some(Values::Range(vec![2, 3, 4])), "{text}");
        }
        assert_eq!(values("n=512..1_600:512"), Some(Values::Range(vec![512, 1024, 1536])));
        let list =
            [FitValue::Text("../a".into()), FitValue::Number(8), FitValue::Text("08".into())];
        assert_eq!(values("n=../a, 8,08,8,"), Some(Values::List(list.into())));
        for text in [
            "n",
            "=1",
            "a b=1",
            "n=",
            "n=4..2",
            "n=1-256",
            "n=1..",
            "n=-1..4",
            "n=1..4:0",
            "n=0.1..0.5",
            "n=1..9999999",
        ] {
            assert_eq!(values(text), None, "{text}");
        }
    }

    #[test]
    fn only_known_names_are_replaced() {
        let values =
            [("a", "{b}"), ("b", "2")].map(|(name, it)| (name.into(), FitValue::parse(it)));
        assert_eq!(
            fill(r#"{"x":{b},"y":"{a}{c}"}{"#.as_ref(), &values.into()),
            r#"{"x":2,"y":"{b}{c}"}{"#
        );
    }
}
