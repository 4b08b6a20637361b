//! Turns a folder of safetensors into one `.pi2` file, piece by piece, in little memory.
//!
//! A family's mapping reads the config and gives a blueprint: the architecture, and which rows of
//! which tensors fill each place in it. Everything after that is the same for all families.

#![forbid(unsafe_code)]

mod blueprint;
mod checkpoint;
mod columns;
mod error;
mod families;
mod output;
mod predictor;
mod profile;
mod projection;
mod quantize;
mod rope;
mod sections;
mod settings;
mod text;

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::str::FromStr;

use engine::format::{Activation, Header, ModelFile, Source};
use kernels::Encoding;

use crate::checkpoint::Checkpoint;
pub use crate::error::{Error, Result};
use crate::output::Output;
use crate::settings::Settings;
pub use crate::text::FILES as TEXT_FILES;
use crate::text::TextFiles;

/// Part of every fingerprint. Raise it when the same checkpoint would convert to a better file.
const RECIPE: u32 = 2;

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
        let (values, output) = (layer.qkv[2].weights(), layer.output.weights());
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
    pub folder: &'a Path,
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

/// Checks that the model whose `config.json` is in `folder` is one that can be converted.
pub fn check_config(folder: &Path) -> Result<()> {
    families::blueprint(&Settings::required(folder, "config.json")?).map(drop)
}

/// What converting a checkpoint is expected to take and to give.
pub struct Projection {
    /// Its extents have sizes, but no contents.
    pub header: Header,
    /// The size of the checkpoint's weights.
    pub download_bytes: u64,
    /// The size of the `.pi2` file.
    pub file_bytes: u64,
}

/// Projects a conversion from the `config.json` in `folder`, with no weights at hand.
pub fn project(folder: &Path, name: &str, weights: Weights) -> Result<Projection> {
    let config = Settings::required(folder, "config.json")?;
    let blueprint = families::blueprint(&config)?;
    let parameters = blueprint.views().map(|view| view.weights()).sum();
    let source = Source {
        name: name.into(),
        family: config.get("model_type")?,
        weights: weights.to_string(),
        fingerprint: String::new(),
        parameters,
    };
    let (header, file_bytes) = projection::header(&blueprint, source, weights)?;
    let dtype: Option<String> = config.find("dtype")?.or(config.find("torch_dtype")?);
    let download_bytes = parameters * if dtype.as_deref() == Some("float32") { 4 } else { 2 };
    Ok(Projection { header, download_bytes, file_bytes })
}

/// The files of weights that the index in `folder` names, or the single one if there is no index.
pub fn weight_files(folder: &Path) -> Result<Vec<String>> {
    checkpoint::Index::read(folder).map(|index| index.files())
}

/// Converts, unless `job.reuse` finds that done. The output appears whole or not at all.
pub fn convert(job: Job, progress: &mut Progress) -> Result<()> {
    let config = Settings::required(job.folder, "config.json")?;
    let blueprint = families::blueprint(&config)?;
    let checkpoint = Checkpoint::open(job.folder)?;
    checkpoint.check(&blueprint)?;
    let smooth = blueprint.architecture.activation == Activation::Swiglu;
    if let Some(share) = job.sparsity.filter(|&share| !(smooth && share > 0.0 && share < 1.0)) {
        let why = if smooth {
            "must be between 0 and 1"
        } else {
            "this model is sparse already; leave it out"
        };
        return Err(engine::Error::Argument(format!("`sparsity` is {share}, but {why}")).into());
    }
    let fingerprint = fingerprint(&job, &checkpoint);
    let is_done = || {
        let header = || ModelFile::open(job.output)?.header();
        job.reuse && header().is_ok_and(|header| header.source.fingerprint == fingerprint)
    };
    if is_done() {
        return Ok(());
    }

    let total = blueprint.views().map(|view| view.weights()).sum();
    let mut output = Output::create(job.output, &mut || progress(0, total))?;
    // Another process may have done the work while this one waited for its turn.
    if is_done() {
        return Ok(());
    }
    let is_plain = smooth && job.sparsity.is_none() && blueprint.layers[0].ffn.router.is_none();
    let profiled = !is_plain || job.weights == Weights::Q4 || job.calibration.is_some();
    let calibration = profiled.then(|| job.calibration.unwrap_or(profile::DEFAULT_TEXT));
    let text =
        TextFiles::read(job.folder, &config, blueprint.architecture.vocabulary, calibration)?;
    platform::trim_heap();
    let source = Source {
        name: job.name.into(),
        family: config.get("model_type")?,
        weights: job.weights.to_string(),
        fingerprint: fingerprint.clone(),
        parameters: total,
    };
    let header =
        sections::write(&job, &checkpoint, &blueprint, source, text, &mut output, progress)?;
    if self::fingerprint(&job, &checkpoint) != fingerprint {
        return Err(Error::checkpoint(job.folder, "changed during the conversion; try again"));
    }
    output.finish(&header)?;
    platform::trim_heap();
    Ok(())
}

/// Covers the size and the time of every file that a conversion reads.
fn fingerprint(job: &Job, checkpoint: &Checkpoint) -> String {
    let mut hasher = crc32fast::Hasher::new();
    let settings = ["config.json", checkpoint::INDEX].into_iter().chain(text::FILES);
    for path in settings.map(|name| job.folder.join(name)).chain(checkpoint.paths()) {
        // Unlike the time of modification, the time of change cannot be set back.
        let stamp = path
            .metadata()
            .map(|file| [file.size().cast_signed(), file.ctime(), file.ctime_nsec()]);
        hasher.update(bytemuck::cast_slice(&stamp.unwrap_or_default()));
    }
    hasher.update(&job.sparsity.unwrap_or(0.0).to_le_bytes());
    format!("{RECIPE}-{}-{:08x}", job.weights, hasher.finalize())
}
