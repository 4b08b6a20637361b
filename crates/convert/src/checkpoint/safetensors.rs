//! The index of a folder of safetensors, and the header of each file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};

use ::safetensors::tensor::Metadata;

use super::Stored;
use crate::settings::Settings;
use crate::{Error, Origin, Result};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(super) const SINGLE: &str = "model.safetensors";
const MAX_HEADER_BYTES: u64 = 32 << 20;

/// The file that holds each tensor. Without an index they are all in one.
pub(super) fn index(origin: &Origin) -> Result<Option<BTreeMap<String, String>>> {
    let settings = Settings::optional(origin, INDEX)?;
    let index: Option<BTreeMap<_, String>> =
        (!settings.is_empty()).then(|| settings.get("weight_map")).transpose()?;
    let stays = |name| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
    match index.iter().flat_map(BTreeMap::values).find(|&name| !stays(name)) {
        Some(name) => Err(settings.error(format_args!("names {name:?}, outside its folder"))),
        None => Ok(index),
    }
}

/// The files of weights in a folder.
pub(crate) fn shards(origin: &Origin) -> Result<BTreeSet<String>> {
    Ok(index(origin)?.map_or_else(|| [SINGLE.into()].into(), |map| map.into_values().collect()))
}

pub(super) fn tensors(path: &Path, file: &File, shard: &str) -> Result<BTreeMap<String, Stored>> {
    let damaged = |why: String| Error::checkpoint(path, format_args!("{why}; download it again"));
    let unreadable = |error| Error::unreadable(path, error);
    let (length, mut prefix) = (file.metadata().map_err(unreadable)?.len(), [0; 8]);
    file.read_exact_at(&mut prefix, 0).map_err(|_| damaged(format!("has only {length} bytes")))?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES.min(length.saturating_sub(8)) {
        return Err(damaged(format!("claims a header of {header_bytes} bytes")));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8).map_err(unreadable)?;
    let tensors: Metadata = serde_json::from_slice(&header)
        .map_err(|error| damaged(format!("has a damaged header ({error})")))?;
    let start = 8 + header_bytes;
    let expected = start.saturating_add(tensors.data_len() as u64);
    if expected != length {
        return Err(damaged(format!("has {length} bytes, but should have {expected}")));
    }
    let stored = tensors.tensors().into_iter().map(|(name, info)| {
        let stored = Stored {
            shard: shard.into(),
            offset: start + info.data_offsets.0 as u64,
            shape: info.shape.clone(),
            kind: info.dtype.to_string(),
            block: (1, info.dtype.bitsize() / 8),
            paired: None,
            transposed: false,
        };
        (name, stored)
    });
    Ok(stored.collect())
}
