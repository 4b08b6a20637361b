//! The work for a few tokens, laid out as the shaders read it.
//!
//! Everything that the GPU is told goes up in one *inbox*: the inputs, the masks, the terms of the
//! final sums, and the jobs. All addresses count quads of 16 bytes.

use bytemuck::{Pod, Zeroable};
use kernels::{Activation, BLOCK, Encoding, SPAN};

use crate::{Form, Gate, Matrix, Place, Slab};

type Quad = [u32; 4];
const QUAD: usize = size_of::<Quad>();

/// The most inputs that share a job, and a pass over its weights. The shaders fix it too.
const TILE: usize = 8;
/// The quads of a block of activations, and of the mask and the outputs of a block of bundles.
const BLOCK_QUADS: usize = 3;
const FIRED_QUADS: usize = 9;
const THREADS: usize = 64;

/// The flags of `Weights::encoding`, as in `formats.wgsl`.
const HAS_TABLE: u32 = 0x100;
const HAS_MINIMUM: u32 = 0x200;
const HAS_HALVES: u32 = 0x400;
const IS_NESTED: u32 = 0x800;
/// The values of `Job::gate`, as in `jobs.wgsl`.
const GATE_ABOVE: u32 = 0;
const GATE_SILU: u32 = 1;
const GATE_GELU: u32 = 2;

/// `Weights` in `jobs.wgsl`, which describes the fields.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Weights {
    table: [i8; 16],
    offset: u32,
    block: u32,
    stride: u32,
    encoding: u32,
}

/// `Job` in `jobs.wgsl`, which describes the fields.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Job {
    weights: Weights,
    up: Weights,
    inputs: [u32; TILE],
    count: u32,
    output: u32,
    output_stride: u32,
    groups: u32,
    blocks: u32,
    cluster_groups: u32,
    cluster_blocks: u32,
    biases: u32,
    list: u32,
    gate: u32,
    threshold: f32,
    rectifies_up: u32,
}

/// A shader between two buffers. Each reads what those before it wrote.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Project,
    Fire,
    FireRows,
    Down,
    AddRows,
    Merge,
}

/// The jobs of a stage whose weights are in one buffer.
pub(crate) struct Dispatch {
    pub stage: Stage,
    pub buffer: usize,
    pub first_job: u32,
    pub workgroups: [u32; 3],
}

/// An input's way through a slab.
#[derive(Clone, Copy)]
pub struct Visit {
    /// The row of the inputs.
    pub input: usize,
    /// The row of the outputs that the slab's is added to.
    pub output: usize,
    /// Multiplies it.
    pub weight: f32,
}

/// The bytes of working memory that programs need.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    pub(crate) inbox: usize,
    /// The neurons' outputs, then each slab's, and then the sums.
    pub(crate) fired: usize,
    pub(crate) partials: usize,
    pub(crate) results: usize,
}

impl Room {
    /// For one input and one output of these lengths.
    pub fn row(inputs: usize, outputs: usize) -> Self {
        // There is a job for its sum, and up to one more of padding.
        let inbox = inputs / BLOCK * BLOCK_QUADS * QUAD + 2 * size_of::<Job>();
        Self { inbox, results: outputs * size_of::<f32>(), ..Self::default() }
    }

    /// For multiplying one input.
    pub fn product(matrix: &Matrix) -> Self {
        Self { inbox: matrix.pieces.len() * size_of::<Job>(), ..Self::default() }
    }

    /// For one visit, in a program whose outputs have this length.
    pub fn visit(slab: &Slab, outputs: usize) -> Self {
        let inbox = 2 * size_of::<Job>() + (slab.clusters + 1) * QUAD;
        let (fired, partials) = (fired_quads(slab) * QUAD, outputs * size_of::<f32>());
        Self { inbox, fired, partials, results: 0 }
    }

    fn zip(self, other: Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            inbox: combine(self.inbox, other.inbox),
            fired: combine(self.fired, other.fired),
            partials: combine(self.partials, other.partials),
            results: combine(self.results, other.results),
        }
    }

    /// For either.
    pub fn or(self, other: Self) -> Self {
        self.zip(other, usize::max)
    }

    /// For both in one program.
    pub fn and(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }

    /// For so many in one program.
    pub fn times(self, count: usize) -> Self {
        self.zip(self, |bytes, _| count * bytes)
    }

    /// What it takes on the GPU.
    pub fn bytes(self) -> usize {
        self.inbox + self.fired + self.partials + self.results
    }

    /// What one program takes on the host until it is collected.
    pub fn host_bytes(self) -> usize {
        self.inbox + self.results
    }

    /// At least what a [`Program`] takes: its inbox, and its jobs before they go there.
    pub fn program_bytes(self) -> usize {
        3 * self.inbox
    }
}

fn fired_quads(slab: &Slab) -> usize {
    slab.groups() * if slab.shape.form == Form::Dense { BLOCK_QUADS } else { FIRED_QUADS }
}

fn quads(bytes: usize) -> u32 {
    (bytes / QUAD) as u32
}

impl Weights {
    fn new(encoding: Encoding, place: Place, stride: usize) -> Self {
        let scales = encoding.scales();
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        Self {
            table: encoding.table().unwrap_or_default(),
            offset: quads(place.offset),
            block: quads(encoding.block_bytes()),
            stride: quads(stride),
            encoding: u32::from(encoding.bits())
                | flag(encoding.table().is_some(), HAS_TABLE)
                | flag(scales.has_minimum(), HAS_MINIMUM)
                | flag(scales.has_halves(), HAS_HALVES)
                | flag(scales.is_nested(), IS_NESTED),
        }
    }
}

/// It is reused, and allocates nothing while it stays within its [`Room`].
pub struct Program {
    inbox: Vec<Quad>,
    jobs: Vec<(Stage, usize, Job)>,
    /// For each visit: its row of the outputs, its partial sum, and its weight.
    terms: Vec<(usize, u32, f32)>,
    first_job: usize,
    /// The number of inputs and of outputs, and the quads in each.
    inputs: (usize, usize),
    outputs: (usize, usize),
    fired: usize,
}

impl Program {
    /// An empty one.
    pub fn new(room: Room) -> Self {
        let jobs = room.inbox / size_of::<Job>();
        Self {
            inbox: Vec::with_capacity(room.inbox / QUAD),
            jobs: Vec::with_capacity(jobs),
            terms: Vec::with_capacity(jobs),
            first_job: 0,
            inputs: (0, 0),
            outputs: (0, 0),
            fired: 0,
        }
    }

    /// Starts afresh, on inputs of one length, towards `rows` outputs of `width`.
    pub fn begin<'a>(
        &mut self,
        inputs: impl Iterator<Item = &'a [Activation]>,
        rows: usize,
        width: usize,
    ) {
        self.inbox.clear();
        self.jobs.clear();
        self.terms.clear();
        (self.inputs, self.outputs, self.fired) = ((0, 0), (rows, width / 4), 0);
        for input in inputs {
            self.inputs = (self.inputs.0 + 1, input.len() * BLOCK_QUADS);
            for (codes, scale) in input.iter().map(Activation::parts) {
                let halves: [[i8; BLOCK / 2]; 2] = bytemuck::cast(codes);
                let sum = |half: [i8; BLOCK / 2]| half.map(i16::from).iter().sum::<i16>().into();
                let summary: [f32; 4] = [scale, sum(halves[0]), sum(halves[1]), 0.0];
                self.inbox.extend(bytemuck::cast::<_, [Quad; 2]>(halves));
                self.inbox.push(bytemuck::cast(summary));
            }
        }
    }

    /// Sets each output, from `column` on, to its input's product with `matrix`.
    pub fn multiply(&mut self, matrix: &Matrix, mut column: usize) {
        let ((count, input_quads), (_, output_quads)) = (self.inputs, self.outputs);
        let blocks = (matrix.columns / BLOCK) as u32;
        for &(place, rows) in &matrix.pieces {
            for first in (0..count).step_by(TILE) {
                let job = Job {
                    weights: Weights::new(matrix.encoding, place, 0),
                    inputs: std::array::from_fn(|i| ((first + i) * input_quads) as u32),
                    count: TILE.min(count - first) as u32,
                    output: (first * output_quads + column / 4) as u32,
                    output_stride: output_quads as u32,
                    groups: (rows / BLOCK) as u32,
                    blocks,
                    cluster_groups: (rows / BLOCK) as u32,
                    cluster_blocks: blocks,
                    ..Job::default()
                };
                self.jobs.push((Stage::Project, place.buffer, job));
            }
            column += rows;
        }
    }

    /// Sends `count` visits through `slab`. An output adds up its visits in the order of the calls,
    /// and is 0 if it has none. Of bundles, only `picked(visit, cluster)` are computed.
    pub fn visit(
        &mut self,
        slab: &Slab,
        count: usize,
        visit: impl Fn(usize) -> Visit,
        mut picked: impl FnMut(usize, usize) -> u128,
    ) {
        let ([(first_stage, fire), (second_stage, down)], size) = (jobs(slab), fired_quads(slab));
        let (input_quads, output_quads) = (self.inputs.1, self.outputs.1);
        for first in (0..count).step_by(TILE) {
            let tile = first..count.min(first + TILE);
            let (count, output_stride) = (tile.len() as u32, output_quads as u32);
            let (output, list) = (self.fired as u32, self.inbox.len() as u32);
            let mut fire = Job { count, output, output_stride: size as u32, list, ..fire };
            let output = (self.terms.len() * output_quads) as u32;
            let mut down = Job { count, output, output_stride, ..down };
            for (slot, index) in tile.enumerate() {
                let Visit { input, output, weight } = visit(index);
                fire.inputs[slot] = (input * input_quads) as u32;
                down.inputs[slot] = self.fired as u32;
                self.fired += size;
                self.terms.push((output, (self.terms.len() * output_quads) as u32, weight));
                if slab.shape.form == Form::Bundles {
                    let masks = (0..slab.clusters).map(|cluster| picked(index, cluster));
                    self.inbox.extend(masks.map(bytemuck::cast::<_, Quad>));
                }
            }
            self.jobs.push((first_stage, slab.place.buffer, fire));
            self.jobs.push((second_stage, slab.place.buffer, down));
        }
    }

    /// Adds the sums, and returns the finished inbox.
    pub(crate) fn finish(&mut self) -> &[u8] {
        let (rows, output_quads) = self.outputs;
        if self.jobs.first().is_none_or(|(stage, ..)| *stage != Stage::Project) {
            self.terms.sort_unstable_by_key(|&(row, partial, _)| (row, partial));
            let mut terms = self.terms.iter().peekable();
            for row in 0..rows {
                let list = self.inbox.len() as u32;
                while let Some(&(_, partial, weight)) = terms.next_if(|term| term.0 == row) {
                    self.inbox.push([partial, weight.to_bits(), 0, 0]);
                }
                let job = Job {
                    count: self.inbox.len() as u32 - list,
                    output: (row * output_quads) as u32,
                    output_stride: output_quads as u32,
                    groups: output_quads.div_ceil(THREADS) as u32,
                    list,
                    ..Job::default()
                };
                self.jobs.push((Stage::Merge, 0, job));
            }
        }
        // Jobs that share weights stay side by side, and so share the GPU's cache.
        self.jobs.sort_unstable_by_key(|&(stage, buffer, job)| (stage, buffer, job.weights.offset));
        const JOB_QUADS: usize = size_of::<Job>() / QUAD;
        self.first_job = self.inbox.len().div_ceil(JOB_QUADS);
        self.inbox.resize(self.first_job * JOB_QUADS, [0; 4]);
        for &(.., job) in &self.jobs {
            self.inbox.extend(bytemuck::cast::<_, [Quad; JOB_QUADS]>(job));
        }
        bytemuck::cast_slice(&self.inbox)
    }

    /// The dispatches of the finished program. A workgroup is a job, one of its groups and, for
    /// bundles, one of its inputs. `most` is the limit on each of the three.
    pub(crate) fn dispatches(&self, most: usize) -> impl Iterator<Item = Dispatch> {
        let runs = self.jobs.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1));
        runs.flat_map(move |run| run.chunks(most)).scan(self.first_job, |next, jobs| {
            let (stage, buffer, _) = jobs[0];
            let largest =
                |field: fn(&Job) -> u32| jobs.iter().map(|j| field(&j.2)).fold(1, u32::max);
            let by_input = matches!(stage, Stage::FireRows | Stage::AddRows);
            let inputs = if by_input { largest(|job| job.count) } else { 1 };
            let workgroups = [jobs.len() as u32, largest(|job| job.groups), inputs];
            let first_job = std::mem::replace(next, *next + jobs.len()) as u32;
            Some(Dispatch { stage, buffer, first_job, workgroups })
        })
    }

    pub(crate) fn has_neurons(&self) -> bool {
        !self.terms.is_empty()
    }

    pub(crate) fn result_bytes(&self) -> usize {
        self.outputs.0 * self.outputs.1 * QUAD
    }
}

/// The two jobs of a slab, but for their inputs and outputs.
fn jobs(slab: &Slab) -> [(Stage, Job); 2] {
    let (shape, [gate_bytes, up_bytes, down_bytes]) = (&slab.shape, slab.shape.parts());
    let (gate, up, down) = shape.encodings;
    let weights = |encoding, offset| {
        Weights::new(encoding, slab.place.after(offset), gate_bytes + up_bytes + down_bytes)
    };
    let blocks = |length: usize| (length / BLOCK) as u32;
    let (kind, threshold) = match shape.function.gate {
        Gate::Above(threshold) => (GATE_ABOVE, threshold),
        Gate::Silu => (GATE_SILU, 0.0),
        Gate::Gelu => (GATE_GELU, 0.0),
    };
    let fire = Job {
        weights: weights(gate, 0),
        up: up.map(|up| weights(up, gate_bytes)).unwrap_or_default(),
        groups: slab.groups() as u32,
        blocks: blocks(shape.inputs),
        cluster_groups: blocks(shape.neurons),
        cluster_blocks: blocks(shape.inputs),
        biases: quads(slab.biases(0).offset),
        gate: kind,
        threshold,
        rectifies_up: shape.function.rectifies_up.into(),
        ..Job::default()
    };
    let down = Job {
        weights: weights(down, gate_bytes + up_bytes),
        groups: blocks(shape.outputs),
        blocks: slab.groups() as u32,
        cluster_groups: blocks(shape.outputs),
        cluster_blocks: blocks(shape.neurons),
        ..Job::default()
    };
    let spans = shape.outputs.div_ceil(SPAN) as u32;
    match shape.form {
        Form::Dense => [(Stage::Fire, fire), (Stage::Down, down)],
        Form::Bundles => [(Stage::FireRows, fire), (Stage::AddRows, Job { groups: spans, ..down })],
    }
}
