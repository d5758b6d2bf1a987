//! The names of a trace's modules, and how repeated layers are folded into one name.

use std::sync::Arc;

use foldhash::HashMap;
use memgauge_trace::{Interner, ModuleId, Trace};

/// One instance of a module.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Layer {
    /// The class of its model, with a number like `#2` from the second model of that class on.
    pub model: String,
    /// Its path in `named_modules()`, which is empty for the model itself.
    pub path: String,
    pub class: String,
    /// The elements of each of its own parameters. Layers that differ in these are not repeats.
    pub parameter_elements: Vec<u64>,
    /// Whether the process has other models with layers, so that the path alone is not enough.
    pub has_other_models: bool,
}

pub type Layers = HashMap<ModuleId, Arc<Layer>>;

pub fn of(trace: &Trace) -> Layers {
    let mut numbers = HashMap::<&str, Interner<u64>>::default();
    trace
        .modules
        .values()
        .for_each(|it| _ = numbers.entry(&it.model).or_default().insert(it.model_number));
    let with_layers = trace.modules.values().filter(|module| !module.path.is_empty());
    let has_other_models = with_layers.map(|it| it.model_number).collect::<Interner<_>>().len() > 1;
    let layers = trace.modules.iter().map(|(&id, module)| {
        let model = match numbers[&*module.model].get_index_of(&module.model_number) {
            Some(row @ 1..) => format!("{} #{}", module.model, row + 1),
            _ => module.model.clone(),
        };
        let (path, class) = (module.path.clone(), module.class.clone());
        let parameter_elements = module.parameter_elements.clone();
        (id, Arc::new(Layer { model, path, class, parameter_elements, has_other_models }))
    });
    layers.collect()
}

/// Splits a path like `layers.3.mlp` or `outputs[3].loss`, so that each index is a part of its own.
fn parts(path: &str) -> impl Iterator<Item = &str> {
    path.split_inclusive(['.', '[', ']']).flat_map(|part| {
        let name = part.trim_end_matches(['.', '[', ']']);
        [name, &part[name.len()..]]
    })
}

fn is_index(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())
}

/// The path with a `*` for each index. Repeated layers have the same pattern.
pub fn pattern(path: &str) -> String {
    parts(path).map(|part| if is_index(part) { "*" } else { part }).collect()
}

/// Merges paths that have the same pattern. An index stays if all of them agree on it.
pub fn fold<'a>(mut paths: impl Iterator<Item = &'a str>) -> String {
    let mut folded: Vec<_> = parts(paths.next().unwrap_or_default()).collect();
    for path in paths {
        folded
            .iter_mut()
            .zip(parts(path))
            .filter(|(a, b)| *a != b)
            .for_each(|(part, _)| *part = "*");
    }
    folded.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_indices_that_differ_are_folded() {
        assert_eq!(pattern("layers.12.fc2.0"), "layers.*.fc2.*");
        assert_eq!(fold(["layers.1.net.0", "layers.12.net.0"].into_iter()), "layers.*.net.0");
        assert_eq!(fold(["log[0]['a1']", "log[7]['a1']"].into_iter()), "log[*]['a1']");
    }
}
