//! Simulates cuDNN's recurrent layers. PyTorch asks where their weights are, and how much memory
//! they save for the backward pass. That saved memory is most of such a model's memory.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use crate::estimates;
use crate::ffi::{Out, SUCCESS, Status, lock};

const BAD_PARAMETER: Status = 2000;
const LSTM: c_int = 2;
const GRU: c_int = 3;

/// In training, the workspace of every cell has room for the gates of an LSTM.
const MAX_GATES: usize = 4;
const FIXED_WORKSPACE_BYTES: usize = 16 << 20;

static DESCRIPTORS: Mutex<BTreeMap<usize, Descriptor>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
enum Descriptor {
    Tensor {
        data_type: c_int,
        sizes: Vec<c_int>,
    },
    /// Time steps times batch size.
    Sequences(usize),
    Network(Network),
}

#[derive(Clone, Copy)]
struct Network {
    data_type: c_int,
    gates: usize,
    biased: bool,
    directions: usize,
    layers: usize,
    input: usize,
    hidden: usize,
    /// The width of one direction's output. It is less than `hidden` if there is a projection.
    output: usize,
}

impl Network {
    fn item_len(&self) -> usize {
        super::item_bytes(self.data_type) as usize
    }

    /// Returns the rows and columns of each matrix in one direction of one layer. The input's
    /// matrices come first, then the hidden state's, and last the projection, if any.
    fn matrices(&self, pseudo_layer: usize) -> Vec<(usize, usize)> {
        let first = pseudo_layer < self.directions;
        let input = if first { self.input } else { self.output * self.directions };
        let gates = [input, self.output].map(|columns| vec![(self.hidden, columns); self.gates]);
        let projection = (self.output != self.hidden).then_some((self.output, self.hidden));
        gates.concat().into_iter().chain(projection).collect()
    }

    /// Counts the elements of all the matrices before this layer's. All biases come after all
    /// matrices.
    fn matrices_before(&self, pseudo_layer: usize) -> usize {
        (0..pseudo_layer)
            .flat_map(|it| self.matrices(it))
            .map(|(rows, columns)| rows * columns)
            .sum()
    }

    /// Returns the offset of a bias, in elements. For the layer after the last, this is the total
    /// size of the weights.
    fn bias_at(&self, pseudo_layer: usize, id: usize) -> usize {
        let biases =
            if self.biased { (pseudo_layer * 2 * self.gates + id) * self.hidden } else { 0 };
        self.matrices_before(self.layers * self.directions) + biases
    }
}

fn set(handle: usize, descriptor: Descriptor) -> Status {
    lock(&DESCRIPTORS).insert(handle, descriptor);
    SUCCESS
}

fn get(handle: usize) -> Option<Descriptor> {
    lock(&DESCRIPTORS).get(&handle).cloned()
}

fn with_network(handle: usize, work: impl FnOnce(Network) -> Status) -> Status {
    match get(handle) {
        Some(Descriptor::Network(network)) => work(network),
        _ => BAD_PARAMETER,
    }
}

fn destroy(handle: usize) -> Status {
    lock(&DESCRIPTORS).remove(&handle);
    SUCCESS
}

makes_handle! { cudnnCreateTensorDescriptor cudnnCreateRNNDescriptor cudnnCreateRNNDataDescriptor }

no_effect! {
    cudnnSetTensorNdDescriptor cudnnRNNForward cudnnRNNBackwardData_v8 cudnnRNNBackwardWeights_v8
}

entry_points! {
    fn cudnnDestroyTensorDescriptor(handle: usize) {
        destroy(handle)
    }

    fn cudnnDestroyRNNDescriptor(handle: usize) {
        destroy(handle)
    }

    fn cudnnDestroyRNNDataDescriptor(handle: usize) {
        destroy(handle)
    }

    /// This works only for the descriptors that `cudnnGetRNNWeightParams` fills.
    fn cudnnGetTensorNdDescriptor(
        handle: usize, room: c_int, kind: Out<c_int>, count: Out<c_int>, dimensions: Out<c_int>, strides: Out<c_int>,
    ) {
        let Some(Descriptor::Tensor { data_type, sizes }) = get(handle) else { return BAD_PARAMETER };
        let wanted = 0..sizes.len().min(room.max(0) as usize);
        kind.put(data_type);
        count.put(sizes.len() as c_int);
        dimensions.put_all(&sizes[wanted.clone()]);
        strides.put_all(&wanted.map(|axis| sizes[axis + 1..].iter().product()).collect::<Vec<_>>())
    }

    fn cudnnSetRNNDescriptor_v8(
        handle: usize, _algorithm: c_int, cell: c_int, bias: c_int, direction: c_int, _input_mode: c_int,
        data_type: c_int, _precision: c_int, _math: c_int, input: u32, hidden: u32, output: u32, layers: u32,
    ) {
        let [input, hidden, output, layers] = [input, hidden, output, layers].map(|it| it as usize);
        let gates = match cell {
            LSTM => 4,
            GRU => 3,
            _ => 1,
        };
        let (biased, directions) = (bias != 0, if direction == 0 { 1 } else { 2 });
        set(handle, Descriptor::Network(Network { data_type, gates, biased, directions, layers, input, hidden, output }))
    }

    fn cudnnSetRNNDataDescriptor(handle: usize, _: c_int, _: c_int, steps: u32, batch: u32) {
        set(handle, Descriptor::Sequences(steps as usize * batch as usize))
    }

    fn cudnnGetRNNWeightSpaceSize(_: usize, network: usize, out: Out<usize>) {
        with_network(network, |network| {
            out.put(network.bias_at(network.layers * network.directions, 0) * network.item_len())
        })
    }

    fn cudnnGetRNNWeightParams(
        _: usize, network: usize, pseudo_layer: u32, _len: usize, weights: usize, id: u32,
        matrix: usize, matrix_at: Out<usize>, bias: usize, bias_at: Out<usize>,
    ) {
        with_network(network, |network| {
            let (layer, id) = (pseudo_layer as usize, id as usize);
            let matrices = network.matrices(layer);
            let Some(&(rows, columns)) = matrices.get(id) else { return BAD_PARAMETER };
            let describe = |handle, columns: usize| {
                let sizes = vec![1, rows as c_int, columns as c_int];
                set(handle, Descriptor::Tensor { data_type: network.data_type, sizes })
            };
            let address = |items: usize| weights + items * network.item_len();
            let within: usize = matrices[..id].iter().map(|(rows, columns)| rows * columns).sum();
            describe(matrix, columns);
            describe(bias, 1);
            matrix_at.put(address(network.matrices_before(layer) + within));
            let has_bias = network.biased && id < 2 * network.gates;
            bias_at.put(if has_bias { address(network.bias_at(layer, id)) } else { 0 })
        })
    }

    /// These rules were measured on an H100. Training keeps some vectors for each position in each
    /// layer, and the outputs of all layers but the last. The workspace holds one layer's gates, the
    /// input and two copies of the weights.
    fn cudnnGetRNNTempSpaceSizes(
        _: usize, network: usize, training: c_int, data: usize, workspace: Out<usize>, reserve: Out<usize>,
    ) {
        let Some(Descriptor::Sequences(positions)) = get(data) else { return BAD_PARAMETER };
        with_network(network, |network| {
            let state = positions * network.directions * network.hidden * network.item_len();
            let vectors = match network.gates {
                4 => 5,
                3 => 6,
                _ => 1,
            };
            let saved = if training == 0 { 0 } else { state * ((vectors + 1) * network.layers - 1) };
            // Another version of cuDNN may save one vector more or less.
            let doubt = (state * network.layers * usize::from(saved > 0)) as u64;
            estimates::add("recurrent", saved as u64, doubt.min(saved as u64), doubt);
            let gates = if training == 0 { network.gates } else { MAX_GATES };
            let weights = network.matrices_before(network.layers * network.directions);
            let copies = (positions * network.input + 2 * weights) * network.item_len();
            let bytes = state * gates + copies + FIXED_WORKSPACE_BYTES;
            workspace.put(estimates::workspace("recurrent", bytes as u64) as usize);
            reserve.put(saved)
        })
    }
}
