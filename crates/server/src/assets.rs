//! The page's files, which are part of the program.

macro_rules! files {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../../viewer/src/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files!(
    "index.html" "icon.svg" "theme.css" "page.css" "main.js" "api.js" "state.js" "dom.js" "format.js"
    "canvas.js" "summary.js" "heat.js" "timeline.js" "plot.js" "rulers.js" "moment.js" "table.js"
    "flame.js" "segments.js"
);

/// A file's type and its text.
pub fn get(name: &str) -> Option<(&'static str, &'static str)> {
    let kind = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some((kind, FILES.iter().find(|it| it.0 == name)?.1))
}
