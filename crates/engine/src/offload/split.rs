//! Where everything that is offloaded lies, and the working memory that it needs. Working this out
//! needs no GPU.

use gpu::{Form, Function, Gate, Layout, Matrix, Room, Shape, Slab};
use kernels::padded;

use super::choice::{Offload, shader_gate};
use crate::error::{Error, Result};
use crate::format::{Architecture, Expert, Ffn, Header, Part, Scanner, Tensor};
use crate::limits::MAX_DECODE_ROWS;
use crate::pipeline::ClusterInfo;

/// The most tokens in one program. It bounds the working memory, whatever the prefill chunk.
pub(crate) const PROGRAM_TOKENS: usize = 32;

/// A neuron table: which of one expert's clusters a slab has, and so where its rows belong among
/// the expert's biases, thresholds and scores.
pub(crate) struct NeuronTable {
    pub slab: Slab,
    pub expert: usize,
    /// The cluster in each slot of the slab.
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
    /// The mixer's input matrices.
    pub input: Vec<Matrix>,
    /// The mixer's output matrix.
    pub output: Vec<Matrix>,
    pub predictors: Vec<GpuPredictor>,
    /// The most scores that one of the predictors gives.
    pub scores: usize,
    pub tables: Vec<NeuronTable>,
}

/// The place in the GPU's buffers of everything that is offloaded.
pub(crate) struct Split {
    pub layers: Vec<LayerOnGpu>,
    /// Empty if the head is on the CPU.
    pub head: Vec<Matrix>,
    pub(super) layout: Layout,
    /// The working memory for a program of attention or of an FFN. A pass makes one of those for
    /// every [`PROGRAM_TOKENS`] tokens, and has them all in flight at once.
    batched: Room,
    /// The working memory for a program of predictors or of the head, which is in flight alone.
    single: Room,
}

/// A cluster from [`ranking`](super::ranking), as the shaders see it.
pub(crate) fn cluster_shape(architecture: &Architecture, entry: &ClusterInfo) -> Shape {
    let (activation, width, formats) =
        (architecture.activation, architecture.width(), entry.formats);
    let gate = shader_gate(activation).expect("only clusters with a shader are ranked");
    Shape {
        form: if entry.first_bundle.is_some() { Form::Bundles } else { Form::Dense },
        function: Function { gate, rectifies_up: activation.rectifies_up() },
        encodings: (formats.gate.0, formats.up.map(|up| up.0), formats.down.0),
        inputs: width,
        neurons: entry.cluster.neurons,
        outputs: width,
    }
}

/// An expert's predictor as the shaders see it. `None` if the expert has none.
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
    /// Lays out a plan's choice, unless that is for another model or exceeds the plan's ceiling.
    pub fn checked(header: &Header, offload: &Offload, predicts: bool) -> Result<Self> {
        let refuse = |why| Err(Error::Argument(format!("the plan {why}; make a new one")));
        let (layers, known) = (header.layers.len(), Vec::from_iter(header.parts()));
        if offload.clusters.len() > layers || !offload.parts.iter().all(|part| known.contains(part))
        {
            return refuse(format!(
                "puts a layer on the GPU that is not among the model's {layers}"
            ));
        }
        if !offload.suits_experts_of(header) {
            return refuse("has an `expert_usage` that does not suit the model's experts".into());
        }
        let split = Self::new(header, offload, predicts);
        let (bytes, memory) = (split.bytes(), offload.memory);
        if bytes > memory {
            return refuse(format!("puts {bytes} bytes on the GPU, but allows {memory}"));
        }
        Ok(split)
    }

    /// Lays out `offload`. `predicts` says whether decoding uses predictors.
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
            let mut on_gpu = LayerOnGpu::default();
            if offload.has(Part::Attention(index)) {
                let (heights, mut room) = (layer.mixer.input_heights(shape), Room::default());
                let mixed_width = layer.mixer.mixed_width(shape);
                on_gpu.input = this.projection(&layer.input.matrices, &heights, width, &mut room);
                on_gpu.output =
                    this.projection(&layer.output.matrices, &[width], mixed_width, &mut room);
                this.batched = this.batched.or(room.times(PROGRAM_TOKENS));
            }
            if predicts && offload.has(Part::Predictors(index)) {
                this.place_predictors(shape, &layer.ffn, &mut on_gpu);
            }
            on_gpu.tables = this.tables(shape, offload.entries(header, index, predicts));
            this.layers.push(on_gpu);
        }
        if offload.has(Part::Head) {
            let (heights, mut room) = ([padded(shape.vocabulary)], Room::default());
            this.head = this.projection(&header.head.matrices, &heights, width, &mut room);
            this.single = this.single.or(room.times(MAX_DECODE_ROWS));
        }
        this
    }

    /// Places a projection's matrices, and widens `room` to what one token needs for them.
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

    fn place_predictors(&mut self, shape: &Architecture, ffn: &Ffn, on_gpu: &mut LayerOnGpu) {
        for (index, expert) in ffn.experts.iter().enumerate() {
            if let Some(predictor) = predictor_shape(shape, expert) {
                on_gpu
                    .predictors
                    .push(GpuPredictor { expert: index, slab: self.layout.slab(predictor, 1) });
                on_gpu.scores = on_gpu.scores.max(predictor.outputs);
            }
        }
        for GpuPredictor { slab, .. } in &on_gpu.predictors {
            // Each route has an output, and a token two inputs.
            let route =
                Room::row(2 * shape.width(), on_gpu.scores).and(Room::visit(slab, on_gpu.scores));
            self.single = self.single.or(route.times(MAX_DECODE_ROWS * shape.active_experts));
        }
    }

    /// Places those of a layer's clusters that are on the GPU. A slab has clusters of one expert and
    /// one shape.
    fn tables(&mut self, shape: &Architecture, mut entries: Vec<ClusterInfo>) -> Vec<NeuronTable> {
        let (mut tables, width) = (Vec::new(), shape.width());
        entries.retain(|entry| entry.on_gpu);
        for of_expert in entries.chunk_by(|a, b| a.expert == b.expert) {
            let mut room = Room::default();
            for alike in
                of_expert.chunk_by(|a, b| cluster_shape(shape, a) == cluster_shape(shape, b))
            {
                let (common, expert) = (cluster_shape(shape, &alike[0]), alike[0].expert);
                for entries in alike.chunks(self.layout.slab_clusters(&common)) {
                    let slab = self.layout.slab(common, entries.len());
                    room = room.and(Room::visit(&slab, width));
                    tables.push(NeuronTable { slab, expert, entries: entries.into() });
                }
            }
            let token = Room::row(width, width).and(room.times(shape.active_experts));
            self.batched = self.batched.or(token.times(PROGRAM_TOKENS));
        }
        tables
    }

    pub fn is_empty(&self) -> bool {
        self.layout.bytes() == 0
    }

    /// The clusters on the GPU.
    pub fn clusters(&self) -> impl Iterator<Item = &ClusterInfo> {
        self.layers.iter().flat_map(|on_gpu| &on_gpu.tables).flat_map(|table| &table.entries)
    }

    /// The working memory of the largest program.
    pub fn room(&self) -> Room {
        self.batched.or(self.single)
    }

    /// The bytes on the GPU: the weights and the working memory.
    pub fn bytes(&self) -> usize {
        self.layout.bytes() + self.room().bytes()
    }

    /// The room for all the programs that are in flight at once, in a pass of up to `chunk`
    /// tokens.
    pub(super) fn in_flight(&self, chunk: usize) -> Room {
        self.batched.times(chunk.div_ceil(PROGRAM_TOKENS)).or(self.single)
    }

    /// What driving the GPU takes in memory: the transfers, the program, and the upload's buffers.
    pub fn host_bytes(&self, chunk: usize) -> usize {
        let driving = self.in_flight(chunk).host_bytes() + self.room().program_bytes();
        if self.is_empty() { 0 } else { driving + 3 * Scanner::PIECE }
    }
}
