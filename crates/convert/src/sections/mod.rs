//! Writes a blueprint's tensors, quantizing pieces of a bounded size on several threads.

mod clusters;
mod ffn;

use std::ops::Range;
use std::time::{Duration, Instant};

use engine::format::{self, Embedding, Extent, Format, Header, Projection, Provenance, Tensor};
use kernels::{BLOCK, Encoding, LANES, padded};
use rayon::prelude::*;

pub(crate) use self::clusters::cluster_neurons;
use crate::blueprint::{Affine, Blueprint, Layer, View};
use crate::checkpoint::Checkpoint;
use crate::columns::{Columns, Scaling};
use crate::journal::{Entry, State};
use crate::output::Output;
use crate::profile::{MissCurve, Profiler};
use crate::quantize::quantize_weighted;
use crate::text::TextFiles;
use crate::{Job, PIECE_WEIGHTS, Progress, Result, Weights, ranges};

/// What a thread needs for a piece: the raw weights, their floats, and two pieces' results.
const THREAD_BYTES: usize = 32 << 20;

/// The most work that is lost if the process is killed, besides the layer in hand.
const SAVE_PERIOD: Duration = Duration::from_secs(2);

struct Writer<'a, 'p> {
    checkpoint: &'a Checkpoint<'a>,
    blueprint: &'a Blueprint,
    output: &'a mut Output,
    pool: &'a rayon::ThreadPool,
    /// `None` where calibration has little to tell: a dense model in 8 bits with every neuron kept.
    profiler: Option<Profiler<'a>>,
    sparsity: Option<f32>,
    weights: Weights,
    progress: &'a mut Progress<'p>,
    done: u64,
    total: u64,
}

pub(crate) fn write(
    job: &Job,
    (checkpoint, blueprint): (&Checkpoint, &Blueprint),
    (source, mut text, saved): (Provenance, TextFiles, Option<Entry>),
    output: &mut Output,
    progress: &mut Progress,
) -> Result<Header> {
    let available = platform::available_memory().map(|bytes| bytes as usize);
    let memory = available.into_iter().chain(job.memory).min().unwrap_or(usize::MAX);
    let threads = platform::Cores::detect().usable().min(memory / 2 / THREAD_BYTES).max(1);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(|error| {
        engine::Error::Resource { what: "threads", source: std::io::Error::other(error) }
    })?;
    let (state, residual) = saved.map(|entry| (entry.state, entry.residual)).unzip();
    if state.is_none() {
        blueprint.outer_views().try_for_each(|view| checkpoint.check(view))?;
    }
    let (calibration, bos) = (text.calibration.take(), text.text.bos);
    let profiler =
        calibration.map(|ids| Profiler::new(checkpoint, blueprint, &pool, (&ids, bos), residual));
    let mut writer = Writer {
        checkpoint,
        blueprint,
        output,
        pool: &pool,
        profiler: profiler.transpose()?,
        sparsity: job.sparsity,
        weights: job.weights,
        progress,
        done: 0,
        total: source.parameters,
    };
    let mut state = match state {
        Some(state) => {
            drop(text);
            state
        }
        None => State { header: writer.outer(source, text)?, miss_curve: MissCurve::new() },
    };
    writer.layers(&mut state, job.origin.streamed)?;
    let miss_rates = writer.profiler.map(|_| state.miss_curve.points()).unwrap_or_default();
    Ok(Header { miss_rates, ..state.header })
}

impl Writer<'_, '_> {
    /// All but the layers. The head goes first, so that the shard of a tied table can be released.
    fn outer(&mut self, source: Provenance, text: TextFiles) -> Result<Header> {
        let Blueprint { architecture, rope, embedding, positions, head_norm, head, .. } =
            self.blueprint;
        let tokenizer = self.output.section(text.tokenizer_json.as_bytes())?;
        drop(text.tokenizer_json);
        let positions =
            positions.as_ref().map(|view| self.matrix(view, Encoding::Q8, None, |_| {}));
        Ok(Header {
            source,
            architecture: *architecture,
            text: format::Text { tokenizer, ..text.text },
            sampling: text.sampling,
            max_tokens: text.max_tokens,
            positions: positions.transpose()?,
            rope: self.floats(rope)?,
            embedding: embedding.as_ref().map(|view| self.embedding(view)).transpose()?,
            layers: Vec::new(),
            head_norm: self.norm(head_norm)?,
            // Each logit is one row of the head, so its errors are not averaged away.
            head: self.projection([head], [Encoding::Q8], None)?,
            miss_rates: Vec::new(),
        })
    }

    /// Writes those that `state` lacks. A shard is released only once the work on it is saved.
    fn layers(&mut self, state: &mut State, streamed: bool) -> Result<()> {
        let (checkpoint, mut saved, mut released) = (self.checkpoint, Instant::now(), 0);
        loop {
            checkpoint.evict();
            let rest = &self.blueprint.layers[state.header.layers.len()..];
            let spent = if streamed { checkpoint.shards_without(rest) } else { Default::default() };
            if spent.len() > released || saved.elapsed() > SAVE_PERIOD && !rest.is_empty() {
                self.output.save(state, self.profiler.as_ref().map_or(&[], Profiler::residual))?;
                spent.iter().try_for_each(|shard| checkpoint.release(shard))?;
                (saved, released) = (Instant::now(), spent.len());
            }
            self.done =
                self.total - rest.iter().flat_map(Layer::views).map(View::weights).sum::<u64>();
            (self.progress)(self.done, self.total)?;
            let Some(layer) = rest.first() else { return Ok(()) };
            checkpoint.check_layer(layer)?;
            state.header.layers.push(self.layer(layer, &mut state.miss_curve)?);
        }
    }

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
            (self.progress)(self.done.min(self.total - 1), self.total)?;
        }
        Ok(())
    }

    fn floats(&mut self, values: &[f32]) -> Result<Extent> {
        self.output.section(bytemuck::cast_slice(values))
    }

    /// `None` if there are no `values`.
    fn optional(&mut self, values: &[f32]) -> Result<Option<Extent>> {
        (!values.is_empty()).then(|| self.floats(values)).transpose()
    }

    fn norm(&mut self, norm: &Affine) -> Result<Extent> {
        self.floats(&self.checkpoint.norm(norm)?)
    }

    /// The encoding for a view, and whether that keeps its blocks as they are. They must then not
    /// be scaled.
    fn encoding(&self, view: &View, wanted: Encoding, by_column: bool) -> Result<(Encoding, bool)> {
        let own = self.checkpoint.own_encoding(view, by_column)?;
        let kept = own.filter(|&own| own != Encoding::Q8 || wanted == Encoding::Q8);
        Ok((kept.unwrap_or(wanted), kept.is_some()))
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
        let (encoding, _) = self.encoding(view, Encoding::Q8, false)?;
        let (panel, mut crcs) = (encoding.bytes(LANES, padded(view.columns())), Vec::new());
        let checksum = |bytes: &[u8]| crcs.extend(bytes.chunks(panel).map(crc32fast::hash));
        let table = self.matrix(view, encoding, None, checksum)?;
        Ok(Embedding { table, panel_crcs: self.output.section(bytemuck::cast_slice(&crcs))? })
    }

    fn projection<const N: usize>(
        &mut self,
        modules: [&Affine; N],
        mut encodings: [Encoding; N],
        scaling: Option<&Scaling>,
    ) -> Result<Projection<N>> {
        let (views, mut scaling) = (modules.map(|module| &module.weights), scaling.cloned());
        for (view, encoding) in views.iter().zip(&mut encodings) {
            let (chosen, kept) = self.encoding(view, *encoding, false)?;
            (*encoding, scaling) =
                (chosen, scaling.map(|own| if kept { own.unscaled() } else { own }));
        }
        let column_scales =
            scaling.as_ref().map(|scaling| self.floats(&scaling.scales)).transpose()?;
        let biases = self.checkpoint.vectors(modules.iter().flat_map(|module| &module.biases))?;
        let matrices =
            (0..N).map(|i| self.matrix(views[i], encodings[i], scaling.as_ref(), |_| {}));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        let matrices = std::array::from_fn(|index| matrices[index]);
        Ok(Projection { column_scales, matrices, biases: self.optional(&biases)? })
    }

    fn layer(&mut self, layer: &Layer, miss_curve: &mut MissCurve) -> Result<format::Layer> {
        let (progress, done, total) = (&mut self.progress, self.done.min(self.total), self.total);
        let observation = self
            .profiler
            .as_mut()
            .map(|p| p.run(layer, &mut || progress(done, total)))
            .transpose()?;
        let guess = |norm: &Affine| -> Result<_> {
            Ok(Columns::guessed(&self.checkpoint.vectors([&norm.weights])?).scaling())
        };
        let (qkv, mixed, ffn) = match observation.as_ref().map(|seen| &seen.columns) {
            Some([qkv, mixed, ffn]) => (qkv.scaling(), Some(mixed.scaling()), ffn.scaling()),
            None => (guess(&layer.attention_norm)?, None, guess(&layer.ffn_norm)?),
        };
        let [query, key, value, output] = self.weights.attention(layer);
        let head_norms = layer.head_norms.as_ref().map(|views| self.checkpoint.head_norms(views));
        Ok(format::Layer {
            attention_norm: self.norm(&layer.attention_norm)?,
            qkv: self.projection(layer.qkv.each_ref(), [query, key, value], Some(&qkv))?,
            head_norms: self.optional(&head_norms.transpose()?.unwrap_or_default())?,
            rope: layer.rope,
            window: layer.window,
            output: self.projection([&layer.output], [output], mixed.as_ref())?,
            ffn_norm: self.norm(&layer.ffn_norm)?,
            ffn: self.ffn(&layer.ffn, ffn, observation, miss_curve)?,
            parallel: layer.parallel,
        })
    }
}
