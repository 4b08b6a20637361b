//! Writes a blueprint's tensors, quantizing pieces of a bounded size on several threads.

use std::ops::Range;

use engine::format::{
    self, Cluster, ClusterFormats, Embedding, Extent, Format, Header, Projection, Source, Tensor,
};
use half::f16;
use kernels::{BLOCK, Encoding, LANES, padded};
use rayon::prelude::*;

use crate::blueprint::{Blueprint, Expert, Ffn, Layer, View};
use crate::checkpoint::Checkpoint;
use crate::output::Output;
use crate::quantize::{quantize, table};
use crate::text::TextFiles;
use crate::{Job, Progress, Result, Weights};

/// The most weights of one matrix in a piece.
const PIECE_WEIGHTS: usize = 1 << 21;
/// What a thread needs for one: the raw weights, their floats, and two pieces' results.
const THREAD_BYTES: usize = 32 << 20;

/// The neurons in a full cluster, of an FFN whose tokens use `active` neurons.
///
/// Flash is fastest on reads of 128 KiB to 1 MiB. Within that, smaller clusters share out better
/// among threads, but each adds a whole vector to the residual stream.
fn cluster_neurons(formats: ClusterFormats, width: usize, active: usize) -> usize {
    let bytes = |neurons| formats.bytes(neurons, width).iter().sum::<usize>();
    let suits = |&neurons: &usize| bytes(neurons) <= 512 << 10 && 12 * neurons <= active;
    [1024, 512, 256].into_iter().find(suits).unwrap_or(128)
}

struct Writer<'a, 'p> {
    checkpoint: &'a Checkpoint,
    blueprint: &'a Blueprint,
    output: &'a mut Output,
    pool: rayon::ThreadPool,
    /// The encoding of all but the head and the embeddings.
    bulk: Encoding,
    progress: &'a mut Progress<'p>,
    done: u64,
    total: u64,
}

pub(crate) fn write(
    job: &Job,
    checkpoint: &Checkpoint,
    blueprint: &Blueprint,
    source: Source,
    text: TextFiles,
    output: &mut Output,
    progress: &mut Progress,
) -> Result<Header> {
    let available = platform::available_memory().map(|bytes| bytes as usize);
    let memory = available.into_iter().chain(job.memory).min().unwrap_or(usize::MAX);
    let threads = platform::Cores::detect().usable().min(memory / 2 / THREAD_BYTES).max(1);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(|error| {
        engine::Error::Resource { what: "threads", source: std::io::Error::other(error) }
    })?;
    let bulk = if job.weights == Weights::Q4 { Encoding::Q4(table()) } else { Encoding::Q8 };
    let total = source.parameters;
    let mut writer = Writer { checkpoint, blueprint, output, pool, bulk, progress, done: 0, total };

    let tokenizer = writer.output.section(text.tokenizer_json.as_bytes())?;
    let header = Header {
        source,
        architecture: blueprint.architecture,
        text: format::Text { tokenizer, ..text.text },
        sampling: text.sampling,
        max_tokens: text.max_tokens,
        rope: writer.floats(&blueprint.rope)?,
        embedding: blueprint.embedding.as_ref().map(|view| writer.embedding(view)).transpose()?,
        layers: blueprint.layers.iter().map(|layer| writer.layer(layer)).collect::<Result<_>>()?,
        head_norm: writer.vector(&blueprint.head_norm)?,
        // Each logit is one row of the head, so its errors are not averaged away.
        head: Projection {
            column_scales: None,
            matrices: [writer.matrix(&blueprint.head, Encoding::Q8, None, |_| {})?],
        },
    };
    checkpoint.evict();
    (writer.progress)(total, total)?;
    Ok(header)
}

/// Reads part of `view`, and divides its columns by `scales`.
fn read_scaled(
    checkpoint: &Checkpoint,
    view: &View,
    rows: Range<usize>,
    scales: Option<&[f32]>,
) -> Result<Vec<f32>> {
    let mut values = checkpoint.read(view, rows, 0..padded(view.columns()))?;
    if let Some(scales) = scales {
        for row in values.chunks_exact_mut(scales.len()) {
            row.iter_mut().zip(scales).for_each(|(weight, scale)| *weight /= scale);
        }
    }
    Ok(values)
}

fn ranges(length: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(step).map(move |start| start..length.min(start + step))
}

impl Writer<'_, '_> {
    /// Makes the pieces in parallel, a few at a time, and stores them in order. `make` also
    /// returns how many weights it covered.
    fn pieces<P: Sync, T: Send>(
        &mut self,
        pieces: &[P],
        make: impl Fn(&P) -> Result<(T, usize)> + Sync,
        mut store: impl FnMut(&mut Output, &P, T) -> Result<()>,
    ) -> Result<()> {
        for batch in pieces.chunks(2 * self.pool.current_num_threads()) {
            let made: Result<Vec<_>> = self.pool.install(|| batch.par_iter().map(&make).collect());
            for (piece, (result, weights)) in batch.iter().zip(made?) {
                store(self.output, piece, result)?;
                self.done += weights as u64;
            }
            (self.progress)(self.done.min(self.total), self.total)?;
        }
        Ok(())
    }

    fn floats(&mut self, values: &[f32]) -> Result<Extent> {
        self.output.section(bytemuck::cast_slice(values))
    }

    fn vector(&mut self, view: &View) -> Result<Extent> {
        self.floats(&read_scaled(self.checkpoint, view, 0..1, None)?)
    }

    /// `inspect` sees the stored bytes, in whole panels.
    fn matrix(
        &mut self,
        view: &View,
        encoding: Encoding,
        scales: Option<&[f32]>,
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<Tensor> {
        let (checkpoint, rows, columns) =
            (self.checkpoint, padded(view.rows.len()), padded(view.columns()));
        let shared = rows.div_ceil(self.pool.current_num_threads());
        let step = (PIECE_WEIGHTS / columns).min(shared).next_multiple_of(BLOCK);
        let make = |rows: &Range<usize>| {
            let values = read_scaled(checkpoint, view, rows.clone(), scales)?;
            Ok((quantize(encoding, &values, columns), values.len()))
        };
        self.pieces(&ranges(rows, step).collect::<Vec<_>>(), make, |output, _, bytes| {
            inspect(&bytes);
            output.append(&bytes)
        })?;
        Ok(Tensor { format: Format(encoding), data: self.output.close_section() })
    }

    fn embedding(&mut self, view: &View) -> Result<Embedding> {
        let (panel, mut crcs) = (Encoding::Q8.bytes(LANES, padded(view.columns())), Vec::new());
        let checksum = |bytes: &[u8]| crcs.extend(bytes.chunks(panel).map(crc32fast::hash));
        let table = self.matrix(view, Encoding::Q8, None, checksum)?;
        Ok(Embedding { table, panel_crcs: self.output.section(bytemuck::cast_slice(&crcs))? })
    }

    /// Shrinks the inputs that are likely to be large, and so enlarges their weights, which then
    /// round more finely. With no calibration, the preceding norm's gains are the best guess at
    /// the inputs. They are a rough one, so only their fourth root is used.
    fn column_scales(&self, norm: &View) -> Result<Option<Vec<f32>>> {
        let gains = read_scaled(self.checkpoint, norm, 0..1, None)?;
        let squares: f32 = gains.iter().map(|gain| gain * gain).sum();
        let typical = (squares / norm.columns() as f32).sqrt();
        let scale = |gain: &f32| (typical / gain.abs()).clamp(1.0 / 16.0, 16.0).sqrt().sqrt();
        Ok((typical > 0.0).then(|| gains.iter().map(scale).collect()))
    }

    fn projection<const N: usize>(
        &mut self,
        views: [&View; N],
        scales: Option<&[f32]>,
    ) -> Result<Projection<N>> {
        let column_scales = scales.map(|scales| self.floats(scales)).transpose()?;
        let matrices = views.iter().map(|view| self.matrix(view, self.bulk, scales, |_| {}));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        Ok(Projection { column_scales, matrices: std::array::from_fn(|index| matrices[index]) })
    }

    fn layer(&mut self, layer: &Layer) -> Result<format::Layer> {
        self.checkpoint.evict();
        let attention_scales = self.column_scales(&layer.attention_norm)?;
        let ffn_scales = self.column_scales(&layer.ffn_norm)?;
        Ok(format::Layer {
            attention_norm: self.vector(&layer.attention_norm)?,
            qkv: self.projection(layer.qkv.each_ref(), attention_scales.as_deref())?,
            output: self.projection([&layer.output], None)?,
            ffn_norm: self.vector(&layer.ffn_norm)?,
            ffn: self.ffn(&layer.ffn, ffn_scales.as_deref())?,
        })
    }

    fn router(&mut self, view: &View) -> Result<Extent> {
        let weights = read_scaled(self.checkpoint, view, 0..view.rows.len(), None)?;
        let halves: Vec<_> = weights.into_iter().map(f16::from_f32).collect();
        self.output.section(bytemuck::cast_slice(&halves))
    }

    fn ffn(&mut self, ffn: &Ffn, scales: Option<&[f32]>) -> Result<format::Ffn> {
        let router = ffn.router.as_ref().map(|view| self.router(view)).transpose()?;
        let column_scales = scales.map(|scales| self.floats(scales)).transpose()?;

        let (checkpoint, shape) = (self.checkpoint, self.blueprint.architecture);
        let (formats, neurons) =
            (ClusterFormats([Format(self.bulk); 3]), padded(ffn.experts[0].gate.rows.len()));
        let size = cluster_neurons(formats, shape.width(), neurons * shape.active_experts);
        // A piece has many clusters, because a cluster's own columns of down are short reads.
        let step = (PIECE_WEIGHTS / shape.width()).next_multiple_of(size);
        let of_expert = |expert| ranges(neurons, step).map(move |range| (expert, range));
        let pieces: Vec<_> = (0..ffn.experts.len()).flat_map(of_expert).collect();

        let usage = shape.active_experts as f32 / ffn.experts.len() as f32;
        let mut experts = vec![format::Expert { usage, clusters: Vec::new() }; ffn.experts.len()];
        let make = |(expert, range): &(usize, Range<usize>)| {
            let clusters =
                clusters(checkpoint, &ffn.experts[*expert], range.clone(), size, formats, scales)?;
            Ok((clusters, 3 * range.len() * shape.hidden))
        };
        self.pieces(&pieces, make, |output, (expert, _), clusters| {
            for (neurons, bytes) in clusters {
                experts[*expert].clusters.push(Cluster { neurons, data: output.section(&bytes)? });
            }
            Ok(())
        })?;
        Ok(format::Ffn { router, column_scales, formats, experts })
    }
}

/// Cuts some of an expert's neurons into clusters of `size`, and returns their sizes and bytes.
fn clusters(
    checkpoint: &Checkpoint,
    expert: &Expert,
    neurons: Range<usize>,
    size: usize,
    formats: ClusterFormats,
    scales: Option<&[f32]>,
) -> Result<Vec<(usize, Vec<u8>)>> {
    let (width, [gate, up, down]) =
        (padded(expert.gate.columns()), formats.0.map(|format| format.0));
    let columns = checkpoint.read(&expert.down, 0..width, neurons.clone())?;
    let cluster = |own: Range<usize>| {
        let mut bytes = Vec::new();
        for (view, encoding) in [(&expert.gate, gate), (&expert.up, up)] {
            let rows = neurons.start + own.start..neurons.start + own.end;
            bytes.extend(quantize(encoding, &read_scaled(checkpoint, view, rows, scales)?, width));
        }
        let rows: Vec<_> = columns.chunks(neurons.len()).map(|row| &row[own.clone()]).collect();
        bytes.extend(quantize(down, &rows.concat(), own.len()));
        Ok((own.len(), bytes))
    };
    ranges(neurons.len(), size).map(cluster).collect()
}
