//! A GPU that holds its share of a model.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpu::{Adapter, Device, Matrix, Place, Program};
use kernels::LANES;
use platform::lock;

use super::{GpuPredictor, NeuronTable, Split};
use crate::error::{Interrupt, Result};
use crate::format::{Extent, Ffn, Header, ModelFile, Part, Scanner, Tensor};
use crate::pipeline::Traffic;

pub(crate) struct Gpu {
    pub split: Split,
    /// The checksum of each panel of the head, which lets a tied one serve embeddings from flash.
    pub head_crcs: Vec<u32>,
    /// Only a step's leader takes it.
    queue: Mutex<(Device, Program)>,
    /// The neurons that have fired on each side.
    pub cpu_firings: AtomicU64,
    pub firings: AtomicU64,
}

impl Gpu {
    /// Uploads the weights, for steps of up to `chunk` tokens.
    pub fn load(
        file: &ModelFile,
        header: &Header,
        split: Split,
        chunk: usize,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let device = Adapter::find()?.open(&split.layout, split.room(), split.in_flight(chunk))?;
        let mut upload = Upload { file, scanner: Scanner::new(file), device, interrupt };
        for (index, (share, layer)) in split.layers.iter().zip(&header.layers).enumerate() {
            let matrices = share.qkv.iter().chain(&share.output);
            for (matrix, tensor) in matrices.zip(header.matrices(Part::Attention(index))) {
                upload.matrix(matrix, tensor, |_| {})?;
            }
            let tensors = header.matrices(Part::Predictors(index));
            for (GpuPredictor { slab, .. }, [narrow, widen]) in
                share.predictors.iter().zip(tensors.as_chunks().0)
            {
                upload.section(narrow.data, slab.cluster(0))?;
                upload.section(widen.data, slab.cluster(0).after(narrow.data.bytes))?;
            }
            for tables in share.tables.chunk_by(|a, b| a.expert == b.expert) {
                upload.expert(&layer.ffn, tables)?;
            }
        }
        let mut head_crcs = Vec::new();
        for (matrix, &tensor) in split.head.iter().zip(&header.head.matrices) {
            upload.matrix(matrix, tensor, |panel| head_crcs.push(crc32fast::hash(panel)))?;
        }
        let queue = Mutex::new((upload.device, Program::new(split.room())));
        Ok(Self { split, head_crcs, queue, cpu_firings: 0.into(), firings: 0.into() })
    }

    /// Submits the program that `write` makes of each item, and returns while they run.
    pub fn start<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Program, T),
    ) -> Result<()> {
        let (device, program) = &mut *lock(&self.queue);
        device.forget(); // A step that ended early has left its results behind.
        for item in items {
            write(program, item);
            device.submit(program)?;
        }
        Ok(())
    }

    /// Waits for those programs, passes on all their outputs, and returns their firings.
    pub fn finish(&self, read: impl FnOnce(&[f32])) -> Result<u32> {
        Ok(lock(&self.queue).0.collect(read)?)
    }

    pub fn traffic(&self) -> Traffic {
        let gpu_firings = self.firings.load(Relaxed);
        let firings = gpu_firings + self.cpu_firings.load(Relaxed);
        Traffic { firings, gpu_firings, ..Traffic::default() }
    }
}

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

    /// `see` gets each panel.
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

    /// All the tables of one expert.
    fn expert(&mut self, ffn: &Ffn, tables: &[NeuronTable]) -> Result<()> {
        let expert = &ffn.experts[tables[0].expert];
        let mut read = |extent: Option<Extent>| {
            extent.map(|own| self.file.section(own, self.interrupt)).transpose()
        };
        let biases = read(expert.biases)?;
        let thresholds = read(expert.cold.as_ref().and_then(|cold| cold.thresholds))?;
        for NeuronTable { slab, entries, .. } in tables {
            for (slot, entry) in entries.iter().enumerate() {
                self.section(entry.cluster.data, slab.cluster(slot))?;
                let vectors = [
                    (&biases, Some(entry.first_neuron), slab.biases(slot)),
                    (&thresholds, entry.first_bundle, slab.thresholds(slot)),
                ];
                for (all, first, place) in vectors {
                    let Some((all, first)) = all.as_ref().zip(first) else { continue };
                    let own = &all.filled().as_chunks::<4>().0[first..][..entry.cluster.neurons];
                    self.device.write(place, own.as_flattened())?;
                }
            }
        }
        Ok(())
    }
}
