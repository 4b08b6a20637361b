//! Writes a blueprint's tensors, quantizing pieces of a bounded size on several threads.

mod clusters;
mod ffn;

use std::ops::Range;

use engine::format::{self, Embedding, Extent, Format, Header, Projection, Source, Tensor};
use kernels::{BLOCK, Encoding, LANES, padded};
use rayon::prelude::*;

pub(crate) use self::clusters::cluster_neurons;
use crate::blueprint::{Blueprint, Layer, View};
use crate::checkpoint::Checkpoint;
use crate::columns::{Columns, Scaling};
use crate::output::Output;
use crate::profile::{MissCurve, Profiler};
use crate::quantize::quantize_weighted;
use crate::text::TextFiles;
use crate::{Job, PIECE_WEIGHTS, Progress, Result, Weights, ranges};

/// What a thread needs for a piece: the raw weights, their floats, and two pieces' results.
const THREAD_BYTES: usize = 32 << 20;

struct Writer<'a, 'p> {
    checkpoint: &'a Checkpoint,
    blueprint: &'a Blueprint,
    output: &'a mut Output,
    pool: &'a rayon::ThreadPool,
    /// `None` where calibration has little to tell: a dense model in 8 bits with every neuron kept.
    profiler: Option<Profiler<'a>>,
    miss_curve: MissCurve,
    sparsity: Option<f32>,
    weights: Weights,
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
    let (weights, total) = (job.weights, source.parameters);
    let calibration = text.calibration.as_deref().map(|ids| (ids, text.text.bos));
    let profiler =
        calibration.map(|text| Profiler::new(checkpoint, blueprint, &pool, text)).transpose()?;
    let (pool, miss_curve, sparsity) = (&pool, MissCurve::new(), job.sparsity);
    let mut writer = Writer {
        checkpoint,
        blueprint,
        output,
        pool,
        profiler,
        miss_curve,
        sparsity,
        weights,
        progress,
        done: 0,
        total,
    };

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
        head: writer.projection([&blueprint.head], [Encoding::Q8], None)?,
        miss_rates: writer
            .profiler
            .as_ref()
            .map(|_| writer.miss_curve.points())
            .unwrap_or_default(),
    };
    checkpoint.evict();
    (writer.progress)(total, total)?;
    Ok(header)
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
        self.floats(&self.checkpoint.gather_rows(view, &[0])?)
    }

    /// `inspect` sees the stored bytes, in whole panels.
    fn matrix(
        &mut self,
        view: &View,
        encoding: Encoding,
        scaling: Option<&Scaling>,
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<Tensor> {
        let (checkpoint, rows, columns) =
            (self.checkpoint, padded(view.rows.len()), padded(view.columns()));
        let shared = rows.div_ceil(self.pool.current_num_threads());
        let step = (PIECE_WEIGHTS / columns).min(shared).next_multiple_of(BLOCK);
        let make = |rows: &Range<usize>| {
            let mut values = checkpoint.read(view, rows.clone(), 0..columns)?;
            scaling.inspect(|scaling| scaling.divide(&mut values));
            let importance = scaling.map_or(&[1.0; BLOCK][..], |scaling| &scaling.importance);
            Ok((quantize_weighted(encoding, &values, columns, importance), values.len()))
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

    fn projection<const N: usize>(
        &mut self,
        views: [&View; N],
        encodings: [Encoding; N],
        scaling: Option<&Scaling>,
    ) -> Result<Projection<N>> {
        let column_scales = scaling.map(|scaling| self.floats(&scaling.scales)).transpose()?;
        let matrices = (0..N).map(|i| self.matrix(views[i], encodings[i], scaling, |_| {}));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        Ok(Projection { column_scales, matrices: std::array::from_fn(|index| matrices[index]) })
    }

    fn layer(&mut self, layer: &Layer) -> Result<format::Layer> {
        self.checkpoint.evict();
        let (progress, done, total) = (&mut self.progress, self.done.min(self.total), self.total);
        let observation = self
            .profiler
            .as_mut()
            .map(|p| p.run(layer, &mut || progress(done, total)))
            .transpose()?;
        let guess = |norm| -> Result<_> {
            Ok(Columns::guessed(&self.checkpoint.gather_rows(norm, &[0])?).scaling())
        };
        let (qkv, mixed, ffn) = match observation.as_ref().map(|seen| &seen.columns) {
            Some([qkv, mixed, ffn]) => (qkv.scaling(), Some(mixed.scaling()), ffn.scaling()),
            None => (guess(&layer.attention_norm)?, None, guess(&layer.ffn_norm)?),
        };
        let [query, key, value, output] = self.weights.attention(layer);
        Ok(format::Layer {
            attention_norm: self.vector(&layer.attention_norm)?,
            qkv: self.projection(layer.qkv.each_ref(), [query, key, value], Some(&qkv))?,
            rope: layer.rope,
            window: layer.window,
            output: self.projection([&layer.output], [output], mixed.as_ref())?,
            ffn_norm: self.vector(&layer.ffn_norm)?,
            ffn: self.ffn(&layer.ffn, &ffn, observation)?,
        })
    }
}
