//! Where everything that is offloaded lies, and the working memory that it needs. It takes no GPU.

use gpu::{Form, Function, Gate, Layout, Matrix, Room, Shape, Slab};
use kernels::padded;

use super::Offload;
use crate::format::{ActivationFunction, Architecture, Expert, Ffn, Header, Part, Scanner, Tensor};
use crate::limits::MAX_DECODE_ROWS;
use crate::pipeline::ClusterInfo;

/// The most tokens in one submission. It bounds the working memory, whatever the prefill chunk.
pub(crate) const SUBMISSION_TOKENS: usize = 32;

/// A neuron table: which of one expert's clusters a slab has, and so where its rows belong among
/// the expert's biases, thresholds and scores.
pub(crate) struct NeuronTable {
    pub slab: Slab,
    pub expert: usize,
    pub entries: Vec<ClusterInfo>,
}

/// One expert's predictor, which the GPU runs as a dense cluster whose outputs are the scores.
pub(crate) struct GpuPredictor {
    pub expert: usize,
    pub slab: Slab,
}

/// What the GPU has of one layer. Any of the lists can be empty.
#[derive(Default)]
pub(crate) struct LayerOnGpu {
    pub qkv: Vec<Matrix>,
    pub output: Vec<Matrix>,
    pub predictors: Vec<GpuPredictor>,
    /// The most scores that one of the predictors gives.
    pub scores: usize,
    pub tables: Vec<NeuronTable>,
}

pub(crate) struct Split {
    pub layers: Vec<LayerOnGpu>,
    pub head: Vec<Matrix>,
    pub(super) layout: Layout,
    /// For a submission of which a step makes one for each batch, and for one that comes alone.
    batched: Room,
    single: Room,
}

pub(crate) fn cluster_shape(architecture: &Architecture, entry: &ClusterInfo) -> Shape {
    let (activation, width, formats) =
        (architecture.activation, architecture.width(), entry.formats);
    let gate = match activation {
        ActivationFunction::Swiglu => Gate::Silu,
        ActivationFunction::Gelu => Gate::Gelu,
        ActivationFunction::Reglu(threshold) => Gate::Above(threshold),
        ActivationFunction::Drelu | ActivationFunction::Relu => Gate::Above(0.0),
    };
    Shape {
        form: if entry.first_bundle.is_some() { Form::Bundles } else { Form::Dense },
        function: Function { gate, rectifies_up: activation.rectifies_up() },
        encodings: (formats.gate.0, formats.up.map(|up| up.0), formats.down.0),
        inputs: width,
        neurons: entry.cluster.neurons,
        outputs: width,
    }
}

pub(crate) fn predictor_shape(architecture: &Architecture, expert: &Expert) -> Option<Shape> {
    let (predictor, cold) = expert.predictor().zip(expert.cold.as_ref())?;
    let gate = Gate::Above(if predictor.shipped { 0.0 } else { f32::MIN });
    Some(Shape {
        form: Form::Dense,
        function: Function { gate, rectifies_up: false },
        encodings: (predictor.narrow.format.0, None, predictor.widen.format.0),
        inputs: architecture.width(),
        neurons: predictor.rank,
        outputs: cold.neurons(),
    })
}

impl Split {
    pub fn new(header: &Header, offload: &Offload, predicts: bool) -> Self {
        let (shape, width) = (&header.architecture, header.architecture.width());
        let mut this = Self {
            layers: Vec::new(),
            head: Vec::new(),
            layout: Layout::default(),
            batched: Room::default(),
            single: Room::default(),
        };
        for (index, layer) in header.layers.iter().enumerate() {
            let mut share = LayerOnGpu::default();
            if offload.has(Part::Attention(index)) {
                let (heights, mut room) = (shape.qkv_heights(), Room::default());
                share.qkv = this.projection(&layer.qkv.matrices, &heights, width, &mut room);
                share.output =
                    this.projection(&layer.output.matrices, &[width], heights[0], &mut room);
                this.batched = this.batched.or(room.times(SUBMISSION_TOKENS));
            }
            if predicts && offload.has(Part::Predictors(index)) {
                this.place_predictors(shape, &layer.ffn, &mut share);
            }
            share.tables = this.tables(shape, offload.entries(header, index, predicts));
            this.layers.push(share);
        }
        if offload.has(Part::Head) {
            let (heights, mut room) = ([padded(shape.vocabulary)], Room::default());
            this.head = this.projection(&header.head.matrices, &heights, width, &mut room);
            this.single = this.single.or(room.times(MAX_DECODE_ROWS));
        }
        this
    }

    /// Widens `room` to what one token needs for it.
    fn projection(
        &mut self,
        tensors: &[Tensor],
        heights: &[usize],
        columns: usize,
        room: &mut Room,
    ) -> Vec<Matrix> {
        let place =
            |(tensor, &rows): (&Tensor, _)| self.layout.matrix(tensor.format.0, rows, columns);
        let matrices: Vec<_> = tensors.iter().zip(heights).map(place).collect();
        let row = Room::row(columns, heights.iter().sum());
        *room = room.or(matrices.iter().map(Room::product).fold(row, Room::and));
        matrices
    }

    fn place_predictors(&mut self, shape: &Architecture, ffn: &Ffn, share: &mut LayerOnGpu) {
        for (index, expert) in ffn.experts.iter().enumerate() {
            if let Some(own) = predictor_shape(shape, expert) {
                share
                    .predictors
                    .push(GpuPredictor { expert: index, slab: self.layout.slab(own, 1) });
                share.scores = share.scores.max(own.outputs);
            }
        }
        for GpuPredictor { slab, .. } in &share.predictors {
            // Each route has an output, and a token two inputs.
            let route =
                Room::row(2 * shape.width(), share.scores).and(Room::visit(slab, share.scores));
            self.single = self.single.or(route.times(MAX_DECODE_ROWS * shape.active_experts));
        }
    }

    fn tables(&mut self, shape: &Architecture, mut entries: Vec<ClusterInfo>) -> Vec<NeuronTable> {
        let (mut tables, width) = (Vec::new(), shape.width());
        entries.retain(|entry| entry.on_gpu);
        for own in entries.chunk_by(|a, b| a.expert == b.expert) {
            let mut room = Room::default();
            for alike in own.chunk_by(|a, b| cluster_shape(shape, a) == cluster_shape(shape, b)) {
                let (common, expert) = (cluster_shape(shape, &alike[0]), alike[0].expert);
                for entries in alike.chunks(self.layout.slab_clusters(&common)) {
                    let slab = self.layout.slab(common, entries.len());
                    room = room.and(Room::visit(&slab, width));
                    tables.push(NeuronTable { slab, expert, entries: entries.into() });
                }
            }
            let token = Room::row(width, width).and(room.times(shape.active_experts));
            self.batched = self.batched.or(token.times(SUBMISSION_TOKENS));
        }
        tables
    }

    pub fn is_empty(&self) -> bool {
        self.layout.bytes() == 0
    }

    pub fn clusters(&self) -> usize {
        self.layers.iter().flat_map(|share| &share.tables).map(|table| table.entries.len()).sum()
    }

    pub fn room(&self) -> Room {
        self.batched.or(self.single)
    }

    /// All that it takes on the GPU.
    pub fn bytes(&self) -> usize {
        self.layout.bytes() + self.room().bytes()
    }

    /// For all that is submitted at once, in a step of up to `chunk` tokens.
    pub(super) fn in_flight(&self, chunk: usize) -> Room {
        self.batched.times(chunk.div_ceil(SUBMISSION_TOKENS)).or(self.single)
    }

    /// What driving the GPU takes in memory: the transfers, the program, and the upload's buffers.
    pub fn host_bytes(&self, chunk: usize) -> usize {
        let own = self.in_flight(chunk).host_bytes() + self.room().program_bytes();
        if self.is_empty() { 0 } else { own + 3 * Scanner::PIECE }
    }
}
