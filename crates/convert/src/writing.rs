//! Takes a blueprint through the writer, layer by layer: into a file, or only to count its bytes.

use std::time::{Duration, Instant};

use engine::format::{ActivationFunction, Header, Provenance, SECTION_ALIGNMENT, Text};
use kernels::{MAX_ROWS, padded};

use crate::blueprint::{Blueprint, Layer, LayerEncodings, LayerScalings};
use crate::calibration::{
    AssumedActivity, Calibrator, MissCurve, ObservedActivity, observed_scalings,
    scalings_from_gains,
};
use crate::checkpoint::Checkpoint;
use crate::columns::Scaling;
use crate::job::{Job, Weights};
use crate::journal::{Entry, State};
use crate::output::Output;
use crate::progress::{Meter, Progress};
use crate::sections::{Bundling, Sink, Workshop, Writer};
use crate::source::Source;
use crate::staging::Staging;
use crate::text::TextFiles;
use crate::widths::Widths;
use crate::{Error, Result, inventory};

/// What a thread needs for a piece: the raw weights, their floats, and two pieces' results.
const THREAD_BYTES: usize = 32 << 20;
/// The most work that is lost if the process is killed, besides the layer in hand.
const SAVE_PERIOD: Duration = Duration::from_secs(2);
/// More would not fit in a header.
const MAX_CLUSTERS: usize = 1 << 19;
/// About what a `tokenizer.json` takes for each token.
const TOKENIZER_BYTES_PER_TOKEN: usize = 60;

/// The file that a conversion is expected to write.
pub(crate) struct Outline {
    /// The header. Its extents have sizes, but no contents.
    pub header: Header,
    pub file_bytes: u64,
}

/// Whether experts get bundles. `is_made_sparse` says that a SwiGLU model is given lossy thresholds.
///
/// A squared ReLU gets no predictors, which would not fit in memory for thousands of experts. Its
/// bundles then save arithmetic but no reads, and have measured no faster, so it has to ask for them.
pub(crate) fn bundling(blueprint: &Blueprint, is_made_sparse: bool, skip_zeros: bool) -> Bundling {
    let activation = blueprint.architecture.activation;
    if activation == ActivationFunction::SquaredRelu {
        return Bundling { has_bundles: skip_zeros, is_predicted: false };
    }
    let has_shared = blueprint.layers.iter().any(|layer| layer.ffn.shared.is_some());
    let has_bundles = is_made_sparse || activation.threshold().is_some();
    Bundling { has_bundles, is_predicted: has_bundles && !has_shared }
}

/// Whether calibration has something to tell. It has little for a dense model in 8 bits. An import
/// does without it unless the model is sparse, because the engine learns how experts are used.
pub(crate) fn needs_calibration(
    blueprint: &Blueprint,
    weights: Weights,
    bundling: Bundling,
) -> bool {
    let is_mixture = blueprint.layers.iter().any(|layer| layer.ffn.router.is_some());
    blueprint.has_separable_layers()
        && (weights.is_narrow() || bundling.has_bundles || weights != Weights::Auto && is_mixture)
}

/// Counts what [`write`] would write, with no weights at hand. `tensors` are the checkpoint's, if
/// they are known without fetching.
pub(crate) fn outline(
    blueprint: &Blueprint,
    tensors: Option<&dyn Source>,
    source: Provenance,
    weights: Weights,
    bundling: Bundling,
) -> Result<Outline> {
    let experts = blueprint.layers.iter().flat_map(|layer| &layer.ffn.experts);
    let clusters = experts.map(|expert| expert.gate.rows.len().div_ceil(MAX_ROWS));
    if clusters.sum::<usize>() > MAX_CLUSTERS {
        return Err(Error::Unsupported("it has more clusters than a header can list".into()));
    }
    // The preamble comes first.
    let (architecture, mut file_bytes) = (blueprint.architecture, SECTION_ALIGNMENT);
    let sink = Sink::Counting { file_bytes: &mut file_bytes, source: tensors };
    let mut writer = Writer { sink, architecture, weights };
    let tokenizer_bytes = TOKENIZER_BYTES_PER_TOKEN * padded(architecture.vocabulary);
    let text = Text {
        tokenizer: writer.sink.values(tokenizer_bytes, |_| Ok([0u8; 0]))?,
        vocabulary_crc: 0,
        bos: None,
        eos: Vec::new(),
        chat_template: None,
        named_tokens: Default::default(),
    };
    let widths = Widths::choose(blueprint, weights, bundling);
    let mut header = blueprint.write_outer(&mut writer, widths.outer, source, text)?;
    let is_calibrated = needs_calibration(blueprint, weights, bundling);
    for (layer, encodings) in blueprint.layers.iter().zip(widths.layers) {
        let scalings = LayerScalings {
            input: Some(Scaling::neutral(architecture.width())),
            output: is_calibrated.then(|| Scaling::neutral(padded(layer.output.weights.columns()))),
            ffn: Scaling::neutral(architecture.width()),
            shared: Scaling::neutral(architecture.width()),
        };
        let mut activity = AssumedActivity::new(&layer.ffn, architecture.active_experts, bundling);
        header.layers.push(layer.write(&mut writer, encodings, scalings, &mut activity)?);
    }
    header.check_shapes().map_err(|why| {
        Error::Unsupported(format!("it is beyond the limits of a .pi2 file: {why}"))
    })?;
    Ok(Outline { header, file_bytes })
}

/// A checkpoint that has been read as far as its weights.
pub(crate) struct Model<'a> {
    pub checkpoint: &'a Checkpoint<'a>,
    pub blueprint: &'a Blueprint,
    pub staging: &'a Staging<'a>,
    pub source: Provenance,
    pub text: TextFiles,
}

/// Writes every section, or those that come after what an earlier run `saved`.
pub(crate) fn write(
    job: &Job,
    Model { checkpoint, blueprint, staging, source, mut text }: Model,
    saved: Option<Entry>,
    output: &mut Output,
    progress: &mut Progress,
) -> Result<Header> {
    let (pool, meter) = (thread_pool(job)?, Meter::new(progress, source.parameters));
    let (state, residual) = saved.map(|entry| (entry.state, entry.residual)).unzip();
    if state.is_none() {
        blueprint.outer_views().try_for_each(|view| checkpoint.check(view))?;
        staging.outer()?;
    }
    let (calibration, bos) = (text.calibration.take(), text.text.bos);
    let workshop = Workshop { checkpoint, pool: &pool, meter: &meter };
    let calibrator = calibration
        .map(|ids| {
            Calibrator::new(workshop, blueprint, &ids, bos, job.weights.is_narrow(), residual)
        })
        .transpose()?;
    let bundling = bundling(blueprint, job.sparsity.is_some(), job.skip_zeros);
    let widths = &Widths::choose(blueprint, job.weights, bundling);
    let mut writing = Writing { job, workshop, blueprint, widths, bundling, output, calibrator };
    let mut state = match state {
        Some(state) => {
            drop(text);
            state
        }
        None => State { header: writing.outer(source, text)?, miss_curve: MissCurve::new() },
    };
    writing.remaining_layers(&mut state, staging)?;
    let miss_rates = writing.calibrator.map(|_| state.miss_curve.points()).unwrap_or_default();
    Ok(Header { miss_rates, ..state.header })
}

fn thread_pool(job: &Job) -> engine::Result<rayon::ThreadPool> {
    let available = platform::available_memory().map(|bytes| bytes as usize);
    let memory = available.into_iter().chain(job.memory).min().unwrap_or(usize::MAX);
    let threads = platform::Cores::detect().usable().min(memory / 2 / THREAD_BYTES).max(1);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(|error| {
        engine::Error::Resource { what: "threads", source: std::io::Error::other(error) }
    })
}

/// A conversion that is writing its file.
struct Writing<'a, 'm> {
    job: &'a Job<'a>,
    workshop: Workshop<'a, 'm>,
    blueprint: &'a Blueprint,
    widths: &'a Widths,
    bundling: Bundling,
    output: &'a mut Output,
    /// `None` if the model is not calibrated.
    calibrator: Option<Calibrator<'a, 'm>>,
}

impl<'m> Writing<'_, 'm> {
    fn writer(&mut self) -> Writer<'_, 'm> {
        Writer {
            sink: Sink::Storing { workshop: self.workshop, storage: self.output },
            architecture: self.blueprint.architecture,
            weights: self.job.weights,
        }
    }

    fn outer(&mut self, source: Provenance, files: TextFiles) -> Result<Header> {
        let TextFiles { tokenizer_json: json, text, sampling, max_tokens, .. } = files;
        let (blueprint, encodings, mut writer) = (self.blueprint, self.widths.outer, self.writer());
        let tokenizer = writer.sink.values(json.len(), |_| Ok(json.into_bytes()))?;
        let header =
            blueprint.write_outer(&mut writer, encodings, source, Text { tokenizer, ..text })?;
        Ok(Header { sampling, max_tokens, ..header })
    }

    /// Writes the layers that `state` lacks. A shard is released only once the work on it is saved.
    fn remaining_layers(&mut self, state: &mut State, staging: &Staging) -> Result<()> {
        let Workshop { checkpoint, meter, .. } = self.workshop;
        let (mut last_save, mut released) = (Instant::now(), 0);
        loop {
            checkpoint.evict();
            let rest = &self.blueprint.layers[state.header.layers.len()..];
            let spent = match self.job.origin.drops_shards {
                true => inventory::shards_unused_by(checkpoint, rest),
                false => Default::default(),
            };
            let drops_source = spent.len() > released || staging.is_active();
            if drops_source || last_save.elapsed() > SAVE_PERIOD && !rest.is_empty() {
                let residual = self.calibrator.as_ref().map(Calibrator::residual);
                self.output.save(state, &residual.unwrap_or_default())?;
                spent.iter().try_for_each(|shard| checkpoint.release(shard))?;
                (last_save, released) = (Instant::now(), spent.len());
            }
            meter.set_remaining(rest.iter().map(Layer::parameters).sum())?;
            let Some(layer) = rest.first() else { return Ok(()) };
            inventory::check_layer(checkpoint, layer)?;
            let index = state.header.layers.len();
            staging.layer(index)?;
            state.header.layers.push(self.layer(
                layer,
                self.widths.layers[index],
                &mut state.miss_curve,
            )?);
        }
    }

    fn layer(
        &mut self,
        layer: &Layer,
        encodings: LayerEncodings,
        miss_curve: &mut MissCurve,
    ) -> Result<engine::format::Layer> {
        let (workshop, blueprint, ffn) = (self.workshop, self.blueprint, &layer.ffn);
        let Some(calibrator) = &mut self.calibrator else {
            let scalings = scalings_from_gains(workshop.checkpoint, layer)?;
            let mut activity = AssumedActivity::new(
                ffn,
                blueprint.architecture.active_experts,
                Bundling::default(),
            );
            return layer.write(&mut self.writer(), encodings, scalings, &mut activity);
        };
        let observation = calibrator.observe(layer)?;
        let (scalings, sparsity) = (observed_scalings(&observation), self.job.sparsity);
        let mut activity = ObservedActivity::new(
            workshop,
            blueprint,
            ffn,
            observation,
            sparsity,
            self.bundling,
            miss_curve,
        );
        layer.write(&mut self.writer(), encodings, scalings, &mut activity)
    }
}
