//! Where weights lie in the GPU's buffers. It is arithmetic only, and needs no GPU.

use kernels::{BLOCK, Encoding};

/// Several pieces then share a buffer, and the largest still has few enough rows for one dispatch.
const PIECE_BYTES: usize = 32 << 20;

/// A byte of one of the buffers.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub(crate) buffer: usize,
    pub(crate) offset: usize,
}

impl Place {
    /// The place so many bytes further on.
    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// A matrix, cut by rows into pieces that fit a buffer.
#[derive(Clone)]
pub struct Matrix {
    pub(crate) encoding: Encoding,
    pub(crate) columns: usize,
    /// With the number of rows in each.
    pub(crate) pieces: Vec<(Place, usize)>,
}

impl Matrix {
    /// The length of an output.
    pub fn height(&self) -> usize {
        self.pieces.iter().map(|(_, rows)| rows).sum()
    }

    /// Where its stored bytes go, in order, and how many go to each place.
    pub fn places(&self) -> impl Iterator<Item = (Place, usize)> {
        self.pieces.iter().map(|&(place, rows)| (place, self.encoding.bytes(rows, self.columns)))
    }
}

/// How a cluster stores its neurons.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// As a gate, an up and a down matrix.
    Dense,
    /// As one bundle of three rows after another.
    Bundles,
}

/// What a gate does to its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    /// Passes it if it exceeds this, and else gives 0.
    Above(f32),
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `x` times the chance that a standard normal is below it.
    Gelu,
}

/// What a neuron computes: its gate's output, times its up row's if it has one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Function {
    /// The gate.
    pub gate: Gate,
    /// Whether a negative output of the up row counts as 0.
    pub rectifies_up: bool,
}

/// The shape of one cluster. A predictor is a dense cluster too, whose outputs are its scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// How it is stored.
    pub form: Form,
    /// What its neurons compute.
    pub function: Function,
    /// The encodings of gate, up and down.
    pub encodings: (Encoding, Option<Encoding>, Encoding),
    /// The length of an input, in whole blocks, as are the next two.
    pub inputs: usize,
    /// The number of neurons.
    pub neurons: usize,
    /// The length of an output.
    pub outputs: usize,
}

impl Shape {
    /// The sizes of gate, up and down: those of the matrices, or of one bundle's rows.
    pub(crate) fn parts(&self) -> [usize; 3] {
        let (gate, up, down) = self.encodings;
        let size = |encoding: Encoding, width, rows, columns| match self.form {
            Form::Dense => encoding.bytes(rows, columns),
            Form::Bundles => encoding.row_bytes(width),
        };
        let of_rows = |encoding| size(encoding, self.inputs, self.neurons, self.inputs);
        [of_rows(gate), up.map_or(0, of_rows), size(down, self.outputs, self.outputs, self.neurons)]
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        let count = if self.form == Form::Dense { 1 } else { self.neurons };
        count * self.parts().iter().sum::<usize>()
    }

    /// What a cluster takes on the GPU, with a bias and a threshold for each neuron.
    pub fn bytes(&self) -> usize {
        self.stored_bytes() + self.neurons * size_of::<[f32; 2]>()
    }
}

/// Clusters of one shape, which one job computes and adds up.
pub struct Slab {
    pub(crate) place: Place,
    pub(crate) shape: Shape,
    pub(crate) clusters: usize,
}

impl Slab {
    /// Where one of its clusters goes.
    pub fn cluster(&self, index: usize) -> Place {
        self.place.after(index * self.shape.stored_bytes())
    }

    /// Where the f32 biases of a cluster's gates go. They start as 0.
    pub fn biases(&self, index: usize) -> Place {
        self.cluster(self.clusters).after(index * self.shape.neurons * size_of::<f32>())
    }

    /// Where a cluster has the magnitudes up to which a bundle's gate counts as closed.
    pub fn thresholds(&self, index: usize) -> Place {
        self.biases(self.clusters + index)
    }

    /// The number of blocks of neurons in all the clusters.
    pub(crate) fn groups(&self) -> usize {
        self.clusters * self.shape.neurons / BLOCK
    }
}

/// Hands out places, in buffers that are no larger than they need to be.
pub struct Layout {
    limit: usize,
    pub(crate) buffers: Vec<usize>,
}

impl Default for Layout {
    /// Within the largest buffer that every Vulkan or Metal device can bind.
    fn default() -> Self {
        Self::new(128 << 20)
    }
}

impl Layout {
    /// Only a single cluster that exceeds `limit` gets a larger buffer.
    pub fn new(limit: usize) -> Self {
        Self { limit, buffers: Vec::new() }
    }

    /// The size of all its buffers.
    pub fn bytes(&self) -> usize {
        self.buffers.iter().sum()
    }

    /// Makes room for a matrix.
    pub fn matrix(&mut self, encoding: Encoding, rows: usize, columns: usize) -> Matrix {
        let step = BLOCK * self.fitting(encoding.bytes(BLOCK, columns));
        let heights = (0..rows).step_by(step).map(|first| step.min(rows - first));
        let pieces = heights.map(|rows| (self.take(encoding.bytes(rows, columns)), rows)).collect();
        Matrix { encoding, columns, pieces }
    }

    /// The most clusters in a slab. Each slab's down is summed apart, so shorter slabs give the GPU
    /// more to do at once. Bundles need that more: they are added one after another.
    pub fn slab_clusters(&self, shape: &Shape) -> usize {
        let neurons = if shape.form == Form::Dense { 4096 } else { 1024 };
        (neurons / shape.neurons).clamp(1, self.fitting(shape.bytes()))
    }

    /// Makes room for up to [`Self::slab_clusters`].
    pub fn slab(&mut self, shape: Shape, clusters: usize) -> Slab {
        Slab { place: self.take(clusters * shape.bytes()), shape, clusters }
    }

    fn fitting(&self, bytes: usize) -> usize {
        (self.limit.min(PIECE_BYTES) / bytes).max(1)
    }

    fn take(&mut self, bytes: usize) -> Place {
        if self.buffers.last().is_none_or(|used| used + bytes > self.limit) {
            self.buffers.push(0);
        }
        let buffer = self.buffers.len() - 1;
        self.buffers[buffer] += bytes;
        Place { buffer, offset: self.buffers[buffer] - bytes }
    }
}
