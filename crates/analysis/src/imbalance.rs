//! A rank whose peak stands out from those of its peers.

use std::collections::BTreeMap;

use memgauge_units::size::format;

use crate::{DeviceReport, FileReport, Finding, FindingKind, diff};

/// It must exceed the median by a tenth, and by this much.
const ENOUGH: u64 = 1 << 20;

/// Each rank comes with its fullest device. Pipeline stages differ by design, so each is taken alone.
pub fn find(ranks: &[(&FileReport, &DeviceReport)]) -> Vec<Finding> {
    let mut peers = BTreeMap::<_, Vec<&DeviceReport>>::new();
    for (file, device) in ranks {
        peers.entry((file.stage(), device.device_type)).or_default().push(device);
    }
    let judge = |((stage, _), mut devices): ((Option<u32>, _), Vec<&DeviceReport>)| {
        devices.sort_by_key(|it| (it.peak_requested_bytes, std::cmp::Reverse(it.rank)));
        let (worst, usual) = (*devices.last()?, devices[(devices.len() - 1) / 2]);
        let excess = worst.peak_requested_bytes - usual.peak_requested_bytes;
        if worst.rank == usual.rank || excess < ENOUGH.max(usual.peak_requested_bytes / 10) {
            return None;
        }
        let mut changes = diff::changes(&usual.holders, &worst.holders);
        changes.retain(|it| it.delta_bytes > 0 && it.delta_bytes.unsigned_abs() >= excess / 10);
        let sites: Vec<_> = changes
            .iter()
            .take(3)
            .map(|it| format!("{} from {}", format(it.delta_bytes.unsigned_abs()), it.place))
            .collect();
        let message = format!(
            "Rank {} peaked at {}{}, which is {} above rank {}, the median{}.{}",
            worst.rank,
            format(worst.peak_requested_bytes),
            worst.peak_step.map(|step| format!(" in step {step}")).unwrap_or_default(),
            format(excess),
            usual.rank,
            stage.map(|stage| format!(" of pipeline stage {stage}")).unwrap_or_default(),
            if sites.is_empty() {
                String::new()
            } else {
                format!(" It has more: {}.", sites.join(", "))
            },
        );
        let site = changes.into_iter().next().and_then(|it| it.site);
        Some(Finding {
            rank: worst.rank,
            ..Finding::new(FindingKind::Imbalance, Some(excess), site, message)
        })
    };
    peers.into_iter().filter_map(judge).collect()
}
