//! A folder of safetensors: an index of the shard that has each tensor, and each shard's header.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::{Arc, Mutex};

use ::safetensors::Dtype;
use ::safetensors::tensor::Metadata;
use platform::lock;

use super::{Shard, Shards, Source, SourceEncoding, StoredTensor};
use crate::settings::Settings;
use crate::{Error, Origin, RangedFile, Result};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
const MAX_HEADER_BYTES: u64 = 32 << 20;

pub(crate) struct Safetensors<'a> {
    shards: Shards<'a>,
    /// The shard of each tensor.
    places: BTreeMap<String, String>,
    /// The headers of the shards that have been fetched so far.
    headers: Mutex<BTreeMap<String, Arc<ShardHeader>>>,
}

struct ShardHeader {
    tensors: Metadata,
    /// The offset in the shard that the tensors' offsets count from.
    data_start: u64,
}

impl<'a> Safetensors<'a> {
    /// A folder with an index needs none of its shards yet.
    pub fn open(origin: Origin<'a>) -> Result<Self> {
        let shards = Shards::new(origin);
        let mut this = Self { shards, places: BTreeMap::new(), headers: Mutex::default() };
        this.places = if let Some(index) = index(&origin)? {
            index
        } else if !origin.has_file(SINGLE) && PICKLES.iter().any(|name| origin.has_file(name)) {
            let why = "has only pickled weights, which can run code; convert them to safetensors, \
                       as transformers' `save_pretrained` does";
            return Err(Error::checkpoint(origin.path, why));
        } else {
            let names = this.header(SINGLE)?.tensors.offset_keys();
            names.into_iter().map(|name| (name, SINGLE.into())).collect()
        };
        Ok(this)
    }

    fn header(&self, shard: &str) -> Result<Arc<ShardHeader>> {
        if let Some(header) = lock(&self.headers).get(shard) {
            return Ok(Arc::clone(header));
        }
        let header = Arc::new(ShardHeader::read(&*self.shards.get(shard)?)?);
        lock(&self.headers).insert(shard.into(), Arc::clone(&header));
        Ok(header)
    }
}

impl Source for Safetensors<'_> {
    fn shards(&self) -> &Shards<'_> {
        &self.shards
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.places.keys().map(String::as_str))
    }

    fn shard_of(&self, tensor: &str) -> Option<&str> {
        self.places.get(tensor).map(String::as_str)
    }

    fn describe(&self, tensor: &str) -> Result<StoredTensor> {
        let shard = self.shard_of(tensor).ok_or_else(|| self.lacks(tensor))?;
        let header = self.header(shard)?;
        let info = header.tensors.info(tensor).ok_or_else(|| self.lacks(tensor))?;
        let encoding = match info.dtype {
            Dtype::F32 => SourceEncoding::F32,
            Dtype::F16 => SourceEncoding::F16,
            Dtype::BF16 => SourceEncoding::BF16,
            other => {
                let why = format!("{tensor} is {other}; use a checkpoint in BF16, F16 or F32");
                return Err(Error::Unsupported(why));
            }
        };
        let offset = header.data_start + info.data_offsets.0 as u64;
        Ok(StoredTensor { shard: shard.into(), offset, shape: info.shape.clone(), encoding })
    }
}

impl ShardHeader {
    fn read(shard: &Shard) -> Result<Self> {
        let damaged =
            |why: String| Error::checkpoint(&shard.path, format_args!("{why}; download it again"));
        let (length, mut prefix) = (shard.size(), [0; 8]);
        shard.read_at(0, &mut prefix).map_err(|_| damaged(format!("has only {length} bytes")))?;
        let header_bytes = u64::from_le_bytes(prefix);
        if header_bytes > MAX_HEADER_BYTES.min(length.saturating_sub(8)) {
            return Err(damaged(format!("claims a header of {header_bytes} bytes")));
        }
        let mut header = vec![0; header_bytes as usize];
        shard.read_at(8, &mut header)?;
        let tensors: Metadata = serde_json::from_slice(&header)
            .map_err(|error| damaged(format!("has a damaged header ({error})")))?;
        let data_start = 8 + header_bytes;
        let expected = data_start.saturating_add(tensors.data_len() as u64);
        if expected != length {
            return Err(damaged(format!("has {length} bytes, but should have {expected}")));
        }
        Ok(Self { tensors, data_start })
    }
}

/// The shard that holds each tensor. `None` if the folder has no index, and so a single shard.
fn index(origin: &Origin) -> Result<Option<BTreeMap<String, String>>> {
    let settings = Settings::optional(origin, INDEX)?;
    let index: Option<BTreeMap<_, String>> =
        (!settings.is_empty()).then(|| settings.get("weight_map")).transpose()?;
    let stays = |name| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
    match index.iter().flat_map(BTreeMap::values).find(|&name| !stays(name)) {
        Some(name) => Err(settings.error(format_args!("names {name:?}, outside its folder"))),
        None => Ok(index),
    }
}

/// The names of a folder's shards.
pub(crate) fn shard_names(origin: &Origin) -> Result<BTreeSet<String>> {
    Ok(index(origin)?.map_or_else(|| [SINGLE.into()].into(), |map| map.into_values().collect()))
}
