//! A GPU that holds its share of a model.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use gpu::{Adapter, Device, Matrix, Place, Program};
use kernels::LANES;
use platform::{Buffer, lock};

use super::split::{GpuPredictor, NeuronTable, Split};
use crate::error::{Interrupt, Result};
use crate::format::{Extent, Ffn, Header, ModelFile, Part, Scanner, Tensor};
use crate::pipeline::Traffic;

pub(crate) struct Gpu {
    pub split: Arc<Split>,
    /// The checksum of each panel of the head, which lets a tied one serve embeddings from flash.
    pub head_crcs: Vec<u32>,
    /// Only the thread that leads a pass takes this lock.
    submitter: Mutex<Submitter>,
    /// The number of neurons that have fired on the CPU.
    pub cpu_firings: AtomicU64,
    /// The number of neurons that have fired on the GPU.
    pub firings: AtomicU64,
}

struct Submitter {
    device: Device,
    /// Every program is written into this one in turn, so that a pass allocates nothing.
    program: Program,
}

impl Gpu {
    /// Uploads the weights, for passes of up to `chunk` tokens.
    pub fn load(
        file: &ModelFile,
        header: &Header,
        split: Arc<Split>,
        chunk: usize,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let device = Adapter::find()?.open(&split.layout, split.room(), split.in_flight(chunk))?;
        let mut upload = Upload { file, scanner: Scanner::new(file), device, interrupt };
        for (index, (on_gpu, layer)) in split.layers.iter().zip(&header.layers).enumerate() {
            let matrices = on_gpu.input.iter().chain(&on_gpu.output);
            for (matrix, tensor) in matrices.zip(header.matrices(Part::Attention(index))) {
                upload.matrix(matrix, tensor, |_| {})?;
            }
            let tensors = header.matrices(Part::Predictors(index));
            for (GpuPredictor { slab, .. }, [narrow, widen]) in
                on_gpu.predictors.iter().zip(tensors.as_chunks().0)
            {
                upload.section(narrow.data, slab.cluster(0))?;
                upload.section(widen.data, slab.cluster(0).after(narrow.data.bytes))?;
            }
            for tables in on_gpu.tables.chunk_by(|a, b| a.expert == b.expert) {
                upload.expert(&layer.ffn, tables)?;
            }
        }
        let mut head_crcs = Vec::new();
        for (matrix, &tensor) in split.head.iter().zip(&header.head.matrices) {
            upload.matrix(matrix, tensor, |panel| head_crcs.push(crc32fast::hash(panel)))?;
        }
        let submitter =
            Mutex::new(Submitter { device: upload.device, program: Program::new(split.room()) });
        Ok(Self { split, head_crcs, submitter, cpu_firings: 0.into(), firings: 0.into() })
    }

    /// Submits the program that `write` makes of each item, and returns while they run.
    pub fn start<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Program, T),
    ) -> Result<()> {
        let Submitter { device, program } = &mut *lock(&self.submitter);
        device.forget()?; // A pass that ended early has left its results behind.
        for item in items {
            write(program, item);
            device.add(program)?;
        }
        Ok(device.submit()?)
    }

    /// Waits for the programs of the last [`Self::start`], passes all their outputs to `read`, and
    /// returns the number of neurons that fired in them.
    pub fn finish(&self, read: impl FnOnce(&[f32])) -> Result<u32> {
        Ok(lock(&self.submitter).device.collect(read)?)
    }

    pub fn traffic(&self) -> Traffic {
        let gpu_firings = self.firings.load(Relaxed);
        let firings = gpu_firings + self.cpu_firings.load(Relaxed);
        Traffic { firings, gpu_firings, ..Traffic::default() }
    }
}

/// Copies sections from the file to the GPU, through one buffer.
struct Upload<'a, 'b> {
    file: &'a ModelFile,
    scanner: Scanner<'a>,
    device: Device,
    interrupt: &'a mut Interrupt<'b>,
}

impl Upload<'_, '_> {
    fn section(&mut self, extent: Extent, place: Place) -> Result<()> {
        self.scanner.scan(extent, 1, self.interrupt, |start, piece| {
            Ok(self.device.write(place.after(start), piece)?)
        })
    }

    /// Uploads a matrix, which may span several buffers, and shows each panel to `see`.
    fn matrix(
        &mut self,
        matrix: &Matrix,
        tensor: Tensor,
        mut see: impl FnMut(&[u8]),
    ) -> Result<()> {
        let panel = tensor.data.bytes / (matrix.height() / LANES);
        self.scanner.scan(tensor.data, panel, self.interrupt, |start, piece| {
            piece.chunks(panel).for_each(&mut see);
            let mut first = 0;
            for (place, bytes) in matrix.places() {
                let (from, to) = (start.max(first), (start + piece.len()).min(first + bytes));
                if from < to {
                    self.device
                        .write(place.after(from - first), &piece[from - start..to - start])?;
                }
                first += bytes;
            }
            Ok(())
        })
    }

    /// Uploads the clusters in one expert's `tables`, with their biases and thresholds.
    fn expert(&mut self, ffn: &Ffn, tables: &[NeuronTable]) -> Result<()> {
        let expert = &ffn.experts[tables[0].expert];
        let mut read = |extent: Option<Extent>| {
            extent.map(|extent| self.file.section(extent, self.interrupt)).transpose()
        };
        let biases = read(expert.biases)?;
        let thresholds = read(expert.cold.as_ref().and_then(|cold| cold.thresholds))?;
        for NeuronTable { slab, entries, .. } in tables {
            for (slot, entry) in entries.iter().enumerate() {
                self.section(entry.cluster.data, slab.cluster(slot))?;
                // An expert's vectors have one f32 for each neuron, or for each cold neuron.
                let mut write = |place, vector: &Buffer, first: usize| {
                    let values =
                        &vector.filled().as_chunks::<4>().0[first..][..entry.cluster.neurons];
                    self.device.write(place, values.as_flattened())
                };
                if let Some(biases) = &biases {
                    write(slab.biases(slot), biases, entry.first_neuron)?;
                }
                if let (Some(thresholds), Some(first)) = (&thresholds, entry.first_bundle) {
                    write(slab.thresholds(slot), thresholds, first)?;
                }
            }
        }
        Ok(())
    }
}
