//! Estimates of the workspace that cuDNN asks for. `docs/dry-run-accuracy.md` has the measurements
//! that they rest on.

use crate::estimates::HEADER_BYTES;

/// Tensor cores read channels in groups of this many bytes, so cuDNN pads its copies to that.
const CHANNEL_BYTES: u64 = 16;

/// A first layer, which has a stride and up to this many channels, is padded only to that.
const FEW_CHANNELS: u64 = 4;

/// Winograd's algorithm turns each tile of 4 by 4 into one of 6 by 6, for a 3 by 3 filter. With fewer
/// channels than this, it does so within one kernel, and stores no tiles.
const WINOGRAD_CHANNELS: u64 = 64;

/// The compute capability of the H100, on which the rules that name it were measured.
const HOPPER: u64 = 9;

/// The dimensions are the batch or the filters, the channels, and then the spatial ones.
#[derive(Debug, Clone, Default)]
pub struct Tensor {
    pub item_bytes: u64,
    pub sizes: Vec<u64>,
    pub strides: Vec<u64>,
}

impl Tensor {
    fn size(&self, axis: usize) -> u64 {
        self.sizes.get(axis).map_or(1, |&size| size.max(1))
    }

    fn positions(&self) -> u64 {
        self.sizes.iter().skip(2).product()
    }

    fn bytes(&self) -> u64 {
        self.item_bytes * self.sizes.iter().product::<u64>()
    }

    fn is_channels_last(&self) -> bool {
        self.strides.get(1) == Some(&1) || self.positions() == 1
    }

    /// The size of the channels-last copy that tensor cores need, or 0 if they can use the tensor.
    fn copy_bytes(&self, is_first_layer: bool, groups: u64) -> u64 {
        let channels = match self.size(1) {
            ..=FEW_CHANNELS if is_first_layer => FEW_CHANNELS,
            channels if groups > 1 => groups * (channels / groups).next_power_of_two(),
            channels => channels.next_multiple_of(CHANNEL_BYTES / self.item_bytes.max(1)),
        };
        let is_usable = self.is_channels_last() && channels == self.size(1);
        if is_usable { 0 } else { self.bytes() / self.size(1) * channels }
    }
}

/// What one of cuDNN's graphs needs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Workspace {
    /// The name of the estimate in a capture.
    pub cause: &'static str,
    /// What each engine takes, in the order in which PyTorch tries them. It takes the next one if a
    /// workspace does not fit.
    pub engines: Vec<u64>,
    /// With this much, some fast engine can run. cuDNN may take more, but only if that is free.
    pub enough_bytes: u64,
    /// Whether the first engine rounds float32 to TF32, which a job can forbid.
    pub uses_tf32: bool,
}

/// What a convolution computes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// The tensors of a forward pass, which name those of its backward passes too.
pub struct Convolution<'a> {
    pub x: &'a Tensor,
    pub w: &'a Tensor,
    pub y: &'a Tensor,
    pub pass: Pass,
    pub is_dilated: bool,
}

impl Convolution<'_> {
    pub fn workspace(&self, major_version: u64) -> Workspace {
        let Self { x, w, y, .. } = *self;
        let uses_tf32 = x.item_bytes == 4 && major_version >= 8;
        let is_depthwise = w.size(1) == 1 && x.size(1) > 1;
        let is_matrix_product = w.positions() == 1 && !self.has_stride();
        let is_hopper = major_version == HOPPER;
        let is_first_layer = self.has_stride() && !is_hopper;
        // Hopper pads the channels of each group to a power of two.
        let groups = if is_hopper && !is_depthwise { x.size(1) / w.size(1) } else { 1 };
        let inputs = x.copy_bytes(is_first_layer, groups) + w.copy_bytes(is_first_layer, 1);
        let all_copies = inputs + y.copy_bytes(false, groups);
        // Hopper has kernels that read an image's few channels as they are, but not for all passes.
        let reads_few_channels = is_hopper
            && x.size(1) <= FEW_CHANNELS
            && match self.pass {
                Pass::Forward => !(self.has_stride() || uses_tf32 && x.is_channels_last()),
                Pass::InputGradient => uses_tf32 && !x.is_channels_last(),
                Pass::WeightGradient => false,
            };
        let on_tensor_cores = (x.item_bytes == 2 || uses_tf32).then_some(match () {
            () if is_depthwise || is_matrix_product || reads_few_channels => 0,
            // Elsewhere, the forward kernels for TF32 write their output in either layout.
            () if uses_tf32 && self.pass == Pass::Forward && !is_hopper => inputs,
            () => all_copies,
        });
        let without_tensor_cores = match self.pass {
            _ if !is_hopper => self.winograd_bytes(),
            Pass::WeightGradient => self.winograd_bytes().or((x.item_bytes == 4
                && !is_depthwise
                && !is_matrix_product
                && x.size(1) > FEW_CHANNELS)
                .then_some(all_copies)),
            Pass::Forward | Pass::InputGradient => None,
        };
        let engines = on_tensor_cores.into_iter().chain(without_tensor_cores).chain([0]);
        let engines: Vec<_> =
            engines.map(|bytes| if bytes > 0 { bytes + HEADER_BYTES } else { 0 }).collect();
        Workspace {
            cause: "convolution",
            enough_bytes: all_copies.max(engines[0]),
            engines,
            uses_tf32,
        }
    }

    /// Without a stride, the output lacks at most the filter's width.
    fn has_stride(&self) -> bool {
        (2..self.x.sizes.len())
            .any(|axis| self.y.size(axis) + self.w.size(axis) <= self.x.size(axis))
    }

    /// The transformed input, output and filter, if float32 without tensor cores would use them.
    fn winograd_bytes(&self) -> Option<u64> {
        let Self { x, w, y, .. } = *self;
        let is_suitable = match w.sizes[..] {
            [filters, channels, 3, 3] => filters.min(channels) >= WINOGRAD_CHANNELS,
            [_, channels, 5, 5] => channels > FEW_CHANNELS,
            _ => false,
        };
        (is_suitable && x.item_bytes == 4 && !self.has_stride() && !self.is_dilated)
            .then(|| (x.bytes() + y.bytes()) * 36 / 16 + w.bytes() * 36 / 9)
    }
}

/// The dimensions are the batch, the heads, the tokens and the width of a head.
///
/// The gradient of the queries is summed in float32, and so is one number for each of their rows.
/// If several heads share their keys and values, those gradients are first kept for each head.
pub fn attention_backward(queries: &Tensor, keys: &Tensor) -> Workspace {
    let rows = queries.size(0) * queries.size(1) * queries.size(2);
    let sharing = queries.size(1) / keys.size(1);
    let of_each_head = if sharing > 1 { 2 * sharing * keys.bytes() } else { 0 };
    let bytes = 4 * rows * (queries.size(3) + 1) + of_each_head + HEADER_BYTES;
    Workspace { cause: "attention", engines: vec![bytes], enough_bytes: bytes, uses_tf32: false }
}

/// On Hopper, PyTorch builds that backward pass from simple operations, and sizes the sums in float32
/// itself. Shared keys and values then show as a reduction over the heads.
pub fn reduction(input: &Tensor, output: &Tensor) -> Option<Workspace> {
    let is_over_heads = input.sizes.len() == 4
        && input.size(1) > output.size(1)
        && [0, 2, 3].iter().all(|&axis| input.size(axis) == output.size(axis));
    let bytes = 2 * (input.size(1) / output.size(1)) * output.bytes() + HEADER_BYTES;
    is_over_heads.then(|| Workspace {
        cause: "attention",
        engines: vec![bytes],
        enough_bytes: bytes,
        uses_tf32: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(item_bytes: u64, sizes: &[u64]) -> Tensor {
        let strides = (1..=sizes.len()).map(|axis| sizes[axis..].iter().product()).collect();
        Tensor { item_bytes, sizes: sizes.into(), strides }
    }

    fn forward(item_bytes: u64, shapes: [&[u64]; 3], major_version: u64) -> u64 {
        let [x, w, y] = shapes.map(|sizes| tensor(item_bytes, sizes));
        Convolution { x: &x, w: &w, y: &y, pass: Pass::Forward, is_dilated: false }
            .workspace(major_version)
            .engines[0]
    }

    #[test]
    fn the_estimate_gives_the_public_figures() {
        let video: [&[u64]; 3] =
            [&[1, 256, 6, 160, 640], &[256, 256, 3, 3, 3], &[1, 256, 4, 160, 640]];
        assert_eq!(forward(2, video, 12), 527_826_960);
        let image: [&[u64]; 3] = [&[4, 192, 896, 512], &[96, 192, 3, 3], &[4, 96, 896, 512]];
        assert_eq!((forward(4, image, 8) * 10) >> 20, 13_446);
    }

    #[test]
    fn attention_with_shared_keys_takes_what_an_h100_does() {
        let [queries, keys] = [32, 8].map(|heads| tensor(2, &[1, heads, 4096, 128]));
        assert_eq!(attention_backward(&queries, &keys).engines[0] >> 10, 134_742_272 >> 10);
        assert_eq!(reduction(&queries, &keys).map(|it| it.engines[0] >> 20), Some(64));
        assert_eq!(reduction(&queries, &tensor(4, &[1, 32, 4096, 1])), None);
    }

    #[test]
    fn hopper_copies_the_output_of_tf32_and_nothing_of_an_image() {
        let (data, image): (&[u64], &[u64]) = (&[8, 64, 32, 32], &[8, 3, 32, 32]);
        let copies = 4 * (2 * 8 * 64 * 32 * 32 + 64 * 64 * 9);
        assert_eq!(forward(4, [data, &[64, 64, 3, 3], data], HOPPER), copies + HEADER_BYTES);
        assert_eq!([2, 4].map(|it| forward(it, [image, &[64, 3, 3, 3], data], HOPPER)), [0, 0]);
    }

    #[test]
    fn a_convolution_that_converts_no_layout_needs_nothing() {
        let data: &[u64] = &[8, 64, 32, 32];
        assert_eq!(forward(4, [data, &[64, 64, 7, 7], data], 7), 0);
        assert_eq!(forward(2, [data, &[64, 64, 1, 1], data], 8), 0);
        assert_eq!(forward(2, [data, &[64, 1, 3, 3], data], 8), 0);
        let last = |sizes| Tensor { strides: vec![0, 1, 0, 0], ..tensor(2, sizes) };
        let (x, w) = (&last(data), &last(&[64, 64, 3, 3]));
        let found = Convolution { x, w, y: x, pass: Pass::Forward, is_dilated: false }.workspace(8);
        assert_eq!((found.engines[0], found.enough_bytes), (0, 0));
    }
}
