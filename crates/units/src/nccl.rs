//! An estimate of the device memory that NCCL takes for its buffers. `docs/dry-run-ranks.md` has
//! the measurements that it rests on.

use crate::gpu::{MIB, usual_context};

/// The buffers of a group's collectives, if it has two ranks and if it has more.
const PAIR_BYTES: u64 = 544 * MIB;
const GROUP_BYTES: u64 = 688 * MIB;

/// From Hopper on, the context and the first group together take this much beyond that.
const CONTEXT_AND_FIRST_GROUP_BYTES: u64 = 832 * MIB;

/// What NCCL and its streams take on an H100 if every group has only one rank.
const SINGLE_RANK_BYTES: u64 = 560 * MIB;

/// The buffers for sending to one peer and receiving from it: 32 channels of 14 MiB.
const PEER_BYTES: u64 = 448 * MIB;

/// Only peers in the same machine get buffers of their own.
const MAX_PEERS: u64 = 7;

/// Buffers are per channel, and NCCL opens about 4 channels over PCIe where it opens 24 over NVLink.
const PCIE_DIVISOR: u64 = 6;

/// What one rank has done in one process group.
#[derive(Debug, Clone, Copy)]
pub struct GroupUse {
    /// The number of ranks in the group.
    pub size: u32,
    /// Whether it has run a collective such as all-reduce.
    pub has_collectives: bool,
    /// How many ranks it has exchanged with directly. An all-to-all does so with all others.
    pub peers: u32,
}

/// The bytes that NCCL holds on a GPU of this compute capability.
pub fn bytes(capability: (u32, u32), groups: &[GroupUse]) -> u64 {
    let of_group = |group: &GroupUse| {
        let collectives = match (group.has_collectives, group.size) {
            (false, _) | (_, ..2) => 0,
            (_, 2) => PAIR_BYTES,
            _ => GROUP_BYTES,
        };
        collectives + u64::from(group.peers).min(MAX_PEERS) * PEER_BYTES
    };
    match (groups.iter().map(of_group).sum(), capability) {
        (0, (9, _)) if groups.iter().any(|group| group.has_collectives) => SINGLE_RANK_BYTES,
        (0, _) => 0,
        (bytes, (9..=11, _)) => bytes + CONTEXT_AND_FIRST_GROUP_BYTES - usual_context(capability),
        (bytes, (7 | 8, 0)) => bytes,
        (bytes, _) => bytes / PCIE_DIVISOR,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Gpu;

    fn mib(capability: (u32, u32), size: u32, peers: u32) -> u64 {
        bytes(capability, &[GroupUse { size, has_collectives: true, peers }]) / MIB
    }

    #[test]
    fn the_estimate_gives_the_public_figures() {
        assert_eq!([1, 2, 4].map(|size| mib((8, 0), size, 0)), [0, 544, 688]);
        let context = Gpu::named("h100").map(|it| it.context_bytes / MIB);
        assert_eq!(context.map(|it| it + mib((9, 0), 8, 0)), Ok(1520));
        assert_eq!(
            Gpu::named("h100").map(|it| it.context_bytes / MIB + mib((9, 0), 1, 0)),
            Ok(1328)
        );
        let all_to_all = (mib((9, 0), 8, 7) - mib((9, 0), 8, 0)) * MIB;
        assert!(all_to_all.abs_diff(3_280_000_000) < 20_000_000);
        assert_eq!(mib((9, 0), 1024, 1023), mib((9, 0), 8, 7));
    }
}
