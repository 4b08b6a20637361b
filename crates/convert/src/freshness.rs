//! Tells whether a `.pi2` file is what converting its checkpoint would give now.

use std::os::unix::fs::MetadataExt;

use engine::format::{Header, ModelFile, Text};

use crate::description::Description;
use crate::head::TiedPair;
use crate::job::{Job, Weights};
use crate::source::safetensors;
use crate::{Origin, Result, adapter, text};

/// Part of every fingerprint. Raising it converts every model again, so a correction that concerns
/// only some belongs in [`has_known_fault`].
const RECIPE: u32 = 3;

/// Whether `job.output` was made in this way from the checkpoint as it is now.
///
/// A `q4` file that records no quantized types serves for `auto` too. Either its source is floats,
/// or version 0.1.0 made it by default.
pub fn is_done(job: &Job) -> Result<bool> {
    let (stamp, header) = (stamp(job)?, ModelFile::open(job.output).and_then(|file| file.header()));
    Ok(header.is_ok_and(|header| {
        let is_in = |weights| header.source.fingerprint == fingerprint(stamp, weights);
        let serves_auto = is_in(Weights::Q4) && header.source.source_types.is_empty();
        (is_in(job.weights) || job.weights == Weights::Auto && serves_auto)
            && !has_known_fault(&job.origin, &header)
    }))
}

/// What the header says of the checkpoint with this `stamp`, and of the way it was converted.
pub(crate) fn fingerprint(stamp: u32, weights: Weights) -> String {
    format!("{RECIPE}-{weights}-{stamp:08x}")
}

/// Covers the origin's version, or else the size and the time of every file that is read.
pub(crate) fn stamp(Job { origin, sparsity, skip_zeros, .. }: &Job) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    if let Some(version) = origin.version {
        hasher.update(version.as_bytes());
    } else {
        let usual = ["config.json", safetensors::INDEX].into_iter().chain(text::USUAL_FILES);
        // These count only where they matter, so that other folders keep their fingerprints.
        let rare = text::rare_files_in_use(origin)?.into_iter().chain(adapter::file_in(origin));
        let shards = safetensors::shard_names(origin)?;
        for name in usual.chain(shards.iter().map(String::as_str)).chain(rare) {
            // Unlike the time of modification, the time of change cannot be set back.
            let file = origin.path.join(name).metadata();
            let stamp =
                file.map(|file| [file.size().cast_signed(), file.ctime(), file.ctime_nsec()]);
            hasher.update(bytemuck::cast_slice(&stamp.unwrap_or_default()));
        }
    }
    hasher.update(&sparsity.unwrap_or(0.0).to_le_bytes());
    hasher.update(skip_zeros.then_some(1).as_slice());
    Ok(hasher.finalize())
}

/// Whether a file made from a local source has a fault of version 0.1.0's converter. This runs at
/// every load, so it reads little.
fn has_known_fault(origin: &Origin, header: &Header) -> bool {
    if origin.path.is_file() {
        return template_lacks_bos(&header.text);
    }
    let is_local_and_tied = origin.version.is_none() && header.embedding.is_none();
    // A checkpoint that cannot be checked could not be converted again either.
    is_local_and_tied && has_head_of_its_own(origin).unwrap_or(false)
}

/// For a GGUF file, whose prompts start with BOS if its plain text does.
fn template_lacks_bos(text: &Text) -> bool {
    match (text.bos, &text.chat_template, text.named_tokens.get("bos_token")) {
        (Some(_), Some(template), Some(bos)) => {
            !template.contains("bos_token") && !template.contains(bos)
        }
        _ => false,
    }
}

fn has_head_of_its_own(origin: &Origin) -> Result<bool> {
    let mut description = Description::read(*origin)?;
    let checkpoint = description.open_weights()?;
    if !checkpoint.has(crate::head::HEAD) {
        return Ok(false);
    }
    let blueprint = description.blueprint(&checkpoint)?;
    TiedPair::find(&checkpoint, &blueprint)
        .map_or(Ok(false), |pair| pair.sample_differs(&checkpoint))
}
