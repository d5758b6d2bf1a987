//! How a recording differs from PyTorch's own history.

use memgauge_trace::Event;

pub fn event(event: Event, stream: u64, line: Option<(&str, u32)>) -> String {
    let Event { action, size, address, .. } = event;
    let place = line.map(|(file, line)| format!(", from {file}:{line}")).unwrap_or_default();
    format!("{} of {size} bytes at {address:#x} on stream {stream:#x}{place}", action.name())
}

pub fn mismatch(number: u64, ours: Option<String>, theirs: Option<String>) -> String {
    let [ours, theirs] = [ours, theirs].map(|it| it.unwrap_or_else(|| "nothing".into()));
    format!("For event {number}, PyTorch has {theirs}. The recording has {ours}.")
}
