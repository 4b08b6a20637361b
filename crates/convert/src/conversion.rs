//! A conversion from start to end: what is checked first, where it resumes, and what it writes.

use std::path::Path;

use engine::format::{ActivationFunction, Header, Provenance};

use crate::blueprint::Blueprint;
use crate::calibration::DEFAULT_TEXT;
use crate::checkpoint::Checkpoint;
use crate::description::Description;
use crate::freshness::{fingerprint, is_done, stamp};
use crate::head::TiedPair;
use crate::job::{Job, Weights};
use crate::journal::Entry;
use crate::origin::Origin;
use crate::output::Output;
use crate::progress::Progress;
use crate::source::{Source, safetensors};
use crate::staging::Staging;
use crate::text::TextFiles;
use crate::writing::{self, Model, Outline};
use crate::{Error, Result, adapter, head, import, inventory, text};

/// What converting a checkpoint is expected to take and to give.
pub struct Estimate {
    /// The header. Its extents have sizes, but no contents.
    pub header: Header,
    /// The size of the checkpoint's weights.
    pub download_bytes: u64,
    /// The size of the `.pi2` file.
    pub file_bytes: u64,
    needs_calibration: bool,
    /// What the user is told before the weights are read.
    notice: Option<String>,
}

/// Projects a conversion from the config, with no weights at hand. It fails if it is unsupported.
pub fn project(origin: &Origin, name: &str, weights: Weights) -> Result<Estimate> {
    let description = Description::read(*origin)?;
    project_described(&description, name, import::resolve(&description, weights), None)
}

/// `weights` is already resolved. With no `job`, every other option has its default.
fn project_described(
    description: &Description,
    name: &str,
    weights: Weights,
    job: Option<&Job>,
) -> Result<Estimate> {
    let (blueprint, config) = (description.expected_blueprint()?, &description.config);
    let gguf = description.gguf.as_ref();

    let source = Provenance {
        name: name.into(),
        family: description.family.name.into(),
        weights: weights.to_string(),
        source_types: import::source_types(gguf, &blueprint),
        fingerprint: String::new(),
        parameters: blueprint.parameters(),
    };
    let dtype: Option<String> = config.find("dtype")?.or(config.find("torch_dtype")?);
    let download_bytes = match gguf {
        Some(gguf) => gguf.file_bytes,
        None => {
            let packed: u64 = source.source_types.values().sum();
            let float_bytes = if dtype.as_deref() == Some("float32") { 4 } else { 2 };
            (source.parameters - packed) * float_bytes + packed * 17 / 32
        }
    };
    let tensors = gguf.map(|gguf| gguf as &dyn Source);
    job.map_or(Ok(()), |job| check_options(job, &blueprint))?;
    let is_made_sparse = job.is_some_and(|job| job.sparsity.is_some());
    let bundling =
        writing::bundling(&blueprint, is_made_sparse, job.is_some_and(|job| job.skip_zeros));
    let Outline { header, file_bytes } =
        writing::outline(&blueprint, tensors, source, weights, bundling)?;
    let needs_calibration = writing::needs_calibration(&blueprint, weights, bundling);
    let notice =
        gguf.and_then(|gguf| import::second_rounding_notice(gguf, &blueprint, &header, weights));
    Ok(Estimate { header, download_bytes, file_bytes, needs_calibration, notice })
}

/// Refuses the options that do not suit the model.
fn check_options(job: &Job, blueprint: &Blueprint) -> Result<()> {
    let activation = blueprint.architecture.activation;
    let is_valid =
        |&share: &f32| activation == ActivationFunction::Swiglu && share > 0.0 && share < 1.0;
    let complaint = if let Some(share) = job.sparsity.filter(|share| !is_valid(share)) {
        let why = match (activation, activation.threshold()) {
            (ActivationFunction::Swiglu, _) => "must be between 0 and 1",
            (_, None) => "it is only for SwiGLU models; leave it out",
            (_, Some(_)) => "this model is sparse already; leave it out",
        };
        format!("`sparsity` is {share}, but {why}")
    } else if job.skip_zeros && activation != ActivationFunction::SquaredRelu {
        "`skip_zeros` is only for models with a squared ReLU, such as Nemotron-H; leave it out"
            .into()
    } else if job.calibration.is_some() && !blueprint.has_separable_layers() {
        "this model's layers share embeddings or a KV cache, so it cannot be calibrated; leave `calibration` out".into()
    } else {
        return Ok(());
    };
    Err(engine::Error::Argument(complaint).into())
}

/// The files of a checkpoint, besides its config and its weights, that conversion looks for.
pub fn text_files() -> Vec<&'static str> {
    [&text::USUAL_FILES[..], &text::RARE_FILES, &[adapter::CONFIG]].concat()
}

/// The files of weights that the index in `folder` names, or the single one if there is no index.
pub fn weight_files(folder: &Path) -> Result<Vec<String>> {
    safetensors::shard_names(&Origin::folder(folder)).map(Vec::from_iter)
}

/// Converts, unless `job.reuse` finds that done. The output appears whole or not at all, and a
/// conversion that was stopped goes on from the last layer that it saved.
pub fn convert(job: Job, progress: &mut Progress) -> Result<()> {
    // The stamp is taken before anything is read, so that any later change is noticed.
    let stamp = stamp(&job);
    let description = Description::read(job.origin)?;
    let job = Job { weights: import::resolve(&description, job.weights), ..job };
    let projection = project_described(&description, job.name, job.weights, Some(&job))?;
    if job.reuse && is_done(&job)? {
        return Ok(());
    }

    let calibration = crc32fast::hash(job.calibration.unwrap_or_default().as_bytes());
    let fingerprint = fingerprint(stamp?, job.weights);
    let key = format!("{} {fingerprint} {calibration}", job.name);
    let total = projection.header.source.parameters;
    let mut output = Output::create(job.output, key, &mut || progress(0, total))?;
    // Another process may have done the work while this one waited for its turn.
    if job.reuse && is_done(&job)? {
        return Ok(());
    }
    let outcome = write(&job, description, fingerprint, projection, &mut output, progress);
    platform::trim_heap();
    outcome
}

fn write(
    job: &Job,
    mut description: Description,
    fingerprint: String,
    projection: Estimate,
    output: &mut Output,
    progress: &mut Progress,
) -> Result<()> {
    let origin = job.origin;
    let Estimate { header: outline, file_bytes, needs_calibration, notice, .. } = projection;
    let (source, vocabulary) = (outline.source.clone(), { outline }.architecture.vocabulary);
    let total = source.parameters;
    let weights_in = |bytes: u64| (total as f64 * bytes as f64 / file_bytes as f64) as u64;
    let saved = resume(job, output, |bytes| progress(weights_in(bytes).min(total - 1), total))?;
    let profiled = needs_calibration || job.sparsity.is_some() || job.calibration.is_some();
    let calibration = profiled.then(|| job.calibration.unwrap_or(DEFAULT_TEXT));
    let (family, config) = (description.family.name, &description.config);
    let gguf_text = description.gguf_text.take();
    let text = TextFiles::read(&origin, family, config, gguf_text, vocabulary, calibration)?;
    platform::trim_heap();
    let unwritten = file_bytes.saturating_sub(saved.as_ref().map_or(0, |entry| entry.length));
    origin.host.map_or(Ok(()), |host| host.reserve(unwritten))?;
    notice.map_or(Ok(()), |notice| origin.notify(&notice))?;

    // With an index, no weights are fetched until their names are known to be right.
    let checkpoint = description.open_weights()?;
    let blueprint = locate(&description, &checkpoint, saved.as_ref(), &mut || progress(0, total))?;
    let done = saved.as_ref().map_or(0, |entry| entry.state.header.layers.len());
    for layer in blueprint.layers.iter().skip(done).filter(|_| !origin.drops_shards) {
        inventory::check_layer(&checkpoint, layer)?;
    }
    let staging = &Staging::new(&checkpoint, &blueprint, job.memory)?;
    if let Some(host) = origin.host.filter(|_| staging.is_active()) {
        host.reserve(unwritten + staging.extra_disk(file_bytes))?;
    }
    let source = Provenance { fingerprint, parameters: blueprint.parameters(), ..source };
    let model = Model { checkpoint: &checkpoint, blueprint: &blueprint, staging, source, text };
    let header = writing::write(job, model, saved, output, progress)?;
    if !staging.finish()? {
        output.continue_from(None)?;
        return Err(Error::WrongHash { path: origin.path.into() });
    }
    if self::fingerprint(stamp(job)?, job.weights) != header.source.fingerprint {
        return Err(Error::checkpoint(origin.path, "changed during the conversion; try again"));
    }
    output.finish(&header)
}

/// Where an earlier run of this conversion stopped, unless what it wrote has been damaged since.
/// `poll` is told how many bytes that run wrote.
fn resume(
    job: &Job,
    output: &mut Output,
    mut poll: impl FnMut(u64) -> engine::Result<()>,
) -> Result<Option<Entry>> {
    let mut saved = output.saved()?;
    if let Some(entry) = &saved
        && !output.is_intact(&entry.state.header, &mut || poll(entry.length))?
    {
        let output = job.output.display();
        job.origin
            .notify(&format!("the unfinished {output} is damaged, so it is started again"))?;
        saved = None;
    }
    output.continue_from(saved.as_ref())?;
    Ok(saved)
}

/// Where each part of the model is, now that the checkpoint's tensors are known.
fn locate(
    description: &Description,
    checkpoint: &Checkpoint,
    saved: Option<&Entry>,
    poll: &mut engine::Interrupt,
) -> Result<Blueprint> {
    let mut blueprint = description.blueprint(checkpoint)?;
    head::use_lone_head(checkpoint, &mut blueprint);
    inventory::check_names(description.family, checkpoint, &blueprint)?;
    if let Some(pair) = TiedPair::find(checkpoint, &blueprint) {
        // A conversion that resumes has compared them already, and may have dropped their shards.
        let differs = match saved {
            Some(entry) => entry.state.header.embedding.is_some(),
            None => pair.differs(checkpoint, poll)?,
        };
        if differs {
            pair.untie(&mut blueprint);
        }
    }
    description.notify_of_other_class()?;
    Ok(blueprint)
}
