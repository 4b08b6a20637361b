//! Turns a checkpoint into one `.pi2` file, piece by piece, in little memory.
//!
//! A family's mapping reads the config and gives a blueprint: the architecture, and which rows of
//! which tensors fill each place in it. Everything after that is the same for all families.

#![forbid(unsafe_code)]

mod adapter;
mod blueprint;
mod checkpoint;
mod columns;
mod error;
mod families;
mod freshness;
mod head;
mod journal;
mod origin;
mod output;
mod predictor;
mod profile;
mod projection;
mod quantize;
mod sections;
mod settings;
mod text;

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use engine::format::{ActivationFunction, Header, Provenance};
use kernels::Encoding;

use crate::blueprint::Blueprint;
use crate::checkpoint::{Checkpoint, safetensors};
pub use crate::error::{Error, Result};
use crate::freshness::fingerprint;
pub use crate::freshness::is_done;
use crate::head::TiedPair;
use crate::journal::Entry;
pub use crate::origin::{Host, Listing, Origin};
use crate::output::Output;
use crate::settings::Settings;
use crate::text::TextFiles;
pub use crate::text::{Scheme, SpacePrefix, Strings, TokenKind, TokenList};

/// The most weights of one matrix that are handled at a time.
const PIECE_WEIGHTS: usize = 1 << 21;

/// `0..length` in parts of at most `step`.
fn ranges(length: usize, step: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..length).step_by(step).map(move |start| start..length.min(start + step))
}

/// The precision of the bulk of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    /// 4 bits, with the head, the embeddings and small attention matrices in 8.
    Q4,
    /// 8 bits throughout.
    Q8,
}

impl Weights {
    /// The encoding of the FFN.
    fn bulk(self) -> Encoding {
        if self == Self::Q4 { Encoding::Q4(quantize::table()) } else { Encoding::Q8 }
    }

    /// The encodings of a layer's query, key, value and output matrices.
    ///
    /// Errors in the values cost most for each weight, and then those in the output. They get
    /// 8 bits in that order, as long as that is for no more than a small share of the layer.
    fn attention(self, layer: &blueprint::Layer) -> [Encoding; 4] {
        const SHARE: f64 = 0.04;
        let allowance = SHARE * layer.views().map(|view| view.weights()).sum::<u64>() as f64;
        let (values, output) = (layer.qkv[2].weights.weights(), layer.output.weights.weights());
        let up_to = |total: u64| if total as f64 <= allowance { Encoding::Q8 } else { self.bulk() };
        [self.bulk(), self.bulk(), up_to(values), up_to(values + output)]
    }
}

impl FromStr for Weights {
    type Err = engine::Error;

    fn from_str(name: &str) -> engine::Result<Self> {
        let complaint = || format!("`weights` is {name:?}, but must be \"q4\" or \"q8\"");
        let known = [Self::Q4, Self::Q8].into_iter().find(|weights| weights.to_string() == name);
        known.ok_or_else(|| engine::Error::Argument(complaint()))
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if *self == Self::Q4 { "q4" } else { "q8" })
    }
}

/// One conversion.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// The checkpoint.
    pub origin: Origin<'a>,
    /// What to call the model.
    pub name: &'a str,
    /// The file to write.
    pub output: &'a Path,
    /// Its precision.
    pub weights: Weights,
    /// For a SwiGLU model: the share of gates to treat as closed. This is lossy.
    pub sparsity: Option<f32>,
    /// The text to profile with, instead of the built-in one.
    pub calibration: Option<&'a str>,
    /// Keep `output` if it was made in this way from the checkpoint as it is now.
    pub reuse: bool,
    /// The memory to stay within, if less than the system has.
    pub memory: Option<usize>,
}

/// Told how many weights are done, and of how many. An error ends the conversion.
pub type Progress<'a> = dyn FnMut(u64, u64) -> engine::Result<()> + 'a;

/// What converting a checkpoint is expected to take and to give.
pub struct Projection {
    /// Its extents have sizes, but no contents.
    pub header: Header,
    /// The size of the checkpoint's weights.
    pub download_bytes: u64,
    /// The size of the `.pi2` file.
    pub file_bytes: u64,
}

/// Projects a conversion from the config, with no weights at hand. It fails if it is unsupported.
pub fn project(origin: &Origin, name: &str, weights: Weights) -> Result<Projection> {
    adapter::refuse_files(origin)?;
    let config = Settings::required(origin, "config.json")?;
    let blueprint = families::blueprint(&config, &|_| false)?;
    let source = source(&config, &blueprint, name, weights)?;
    let dtype: Option<String> = config.find("dtype")?.or(config.find("torch_dtype")?);
    let download_bytes =
        source.parameters * if dtype.as_deref() == Some("float32") { 4 } else { 2 };
    let (header, file_bytes) = projection::header(&blueprint, source, weights)?;
    Ok(Projection { header, download_bytes, file_bytes })
}

fn source(
    config: &Settings,
    blueprint: &Blueprint,
    name: &str,
    weights: Weights,
) -> Result<Provenance> {
    Ok(Provenance {
        name: name.into(),
        family: families::name(config)?.into(),
        weights: weights.to_string(),
        fingerprint: String::new(),
        parameters: blueprint.parameters(),
    })
}

/// The files of a checkpoint, besides its config and its weights, that conversion looks for.
pub fn text_files() -> Vec<&'static str> {
    [&text::USUAL_FILES[..], &text::RARE_FILES, &[adapter::CONFIG]].concat()
}

/// The files of weights that the index in `folder` names, or the single one if there is no index.
pub fn weight_files(folder: &Path) -> Result<Vec<String>> {
    safetensors::shards(&Origin::folder(folder)).map(Vec::from_iter)
}

/// Converts, unless `job.reuse` finds that done. The output appears whole or not at all, and a
/// conversion that was stopped goes on from the last layer that it saved.
pub fn convert(job: Job, progress: &mut Progress) -> Result<()> {
    let projection = project(&job.origin, job.name, job.weights)?;
    let activation = projection.header.architecture.activation;
    let is_valid =
        |&share: &f32| activation == ActivationFunction::Swiglu && share > 0.0 && share < 1.0;
    if let Some(share) = job.sparsity.filter(|share| !is_valid(share)) {
        let why = match activation {
            ActivationFunction::Swiglu => "must be between 0 and 1",
            ActivationFunction::Gelu => "it is only for SwiGLU models; leave it out",
            _ => "this model is sparse already; leave it out",
        };
        return Err(engine::Error::Argument(format!("`sparsity` is {share}, but {why}")).into());
    }
    if job.reuse && is_done(&job)? {
        return Ok(());
    }

    let calibration = crc32fast::hash(job.calibration.unwrap_or_default().as_bytes());
    let key = format!("{} {} {calibration}", job.name, fingerprint(&job)?);
    let total = projection.header.source.parameters;
    let mut output = Output::create(job.output, key, &mut || progress(0, total))?;
    // Another process may have done the work while this one waited for its turn.
    if job.reuse && is_done(&job)? {
        return Ok(());
    }
    let outcome = write(&job, projection, &mut output, progress);
    platform::trim_heap();
    outcome
}

fn write(
    job: &Job,
    projection: Projection,
    output: &mut Output,
    progress: &mut Progress,
) -> Result<()> {
    let (origin, fingerprint) = (job.origin, fingerprint(job)?);
    let Projection { header: outline, file_bytes, download_bytes } = projection;
    let total = outline.source.parameters;
    let weights_in = |bytes: u64| (total as f64 * bytes as f64 / file_bytes as f64) as u64;
    let saved = resume(job, output, |bytes| progress(weights_in(bytes).min(total - 1), total))?;
    let is_plain = outline.architecture.activation.threshold().is_none()
        && job.sparsity.is_none()
        && outline.layers.iter().all(|layer| layer.ffn.router.is_none());
    let profiled = !is_plain || job.weights == Weights::Q4 || job.calibration.is_some();
    let calibration = profiled.then(|| job.calibration.unwrap_or(profile::DEFAULT_TEXT));
    let config = Settings::required(&origin, "config.json")?;
    let text = TextFiles::read(&origin, &config, { outline }.architecture.vocabulary, calibration)?;
    platform::trim_heap();
    let unwritten = file_bytes.saturating_sub(saved.as_ref().map_or(0, |entry| entry.length));
    origin.host.map_or(Ok(()), |host| host.reserve(unwritten, download_bytes))?;

    // With an index, no weights are fetched until their names are known to be right.
    let checkpoint = Checkpoint::open(origin)?;
    let blueprint = locate(job, &config, &checkpoint, saved.as_ref(), &mut || progress(0, total))?;
    let done = saved.as_ref().map_or(0, |entry| entry.state.header.layers.len());
    for layer in blueprint.layers.iter().skip(done).filter(|_| !origin.streamed) {
        checkpoint.check_layer(layer)?;
    }
    let source = Provenance { fingerprint, ..source(&config, &blueprint, job.name, job.weights)? };
    let header =
        sections::write(job, (&checkpoint, &blueprint), (source, text, saved), output, progress)?;
    if self::fingerprint(job)? != header.source.fingerprint {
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
    job: &Job,
    config: &Settings,
    checkpoint: &Checkpoint,
    saved: Option<&Entry>,
    poll: &mut engine::Interrupt,
) -> Result<Blueprint> {
    let mut blueprint = families::blueprint(config, &|name| checkpoint.has(name))?;
    head::use_lone_head(checkpoint, &mut blueprint);
    checkpoint.check_names(&blueprint)?;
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
    families::notify_of_other_class(&job.origin, config)?;
    Ok(blueprint)
}
