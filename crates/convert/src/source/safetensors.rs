//! A folder of safetensors: an index of the shard that has each tensor, and each shard's header.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::{Arc, Mutex};

use ::safetensors::Dtype;
use ::safetensors::tensor::Metadata;
use platform::lock;

use super::{ScalesPlace, Shard, Shards, Source, SourceEncoding, StoredTensor, mxfp4};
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

/// A tensor as its shard's header has it.
struct Located<'a> {
    shard: &'a str,
    offset: u64,
    dtype: Dtype,
    shape: Vec<usize>,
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

    fn locate(&self, tensor: &str) -> Result<Located<'_>> {
        let shard = self.shard_of(tensor).ok_or_else(|| self.lacks(tensor))?;
        let header = self.header(shard)?;
        let info = header.tensors.info(tensor).ok_or_else(|| self.lacks(tensor))?;
        let offset = header.data_start + info.data_offsets.0 as u64;
        Ok(Located { shard, offset, dtype: info.dtype, shape: info.shape.clone() })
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
        let Located { shard, offset, dtype, mut shape } = self.locate(tensor)?;
        let encoding = match (dtype, mxfp4::encoding_of(tensor), &shape[..]) {
            (Dtype::F32, None, _) => SourceEncoding::F32,
            (Dtype::F16, None, _) => SourceEncoding::F16,
            (Dtype::BF16, None, _) => SourceEncoding::BF16,
            (Dtype::U8, Some(encoding), &[ref outer @ .., blocks, bytes])
                if bytes == mxfp4::CODES.bytes =>
            {
                shape = [outer, &[blocks.saturating_mul(mxfp4::CODES.weights)]].concat();
                encoding.clone()
            }
            _ => {
                let why = format!("{tensor} is {dtype}; use a checkpoint in BF16, F16 or F32");
                return Err(Error::Unsupported(why));
            }
        };
        Ok(StoredTensor { shard: shard.into(), offset, shape, encoding })
    }

    fn scales(&self, tensor: &str) -> Result<Option<ScalesPlace>> {
        let Some(name) = mxfp4::scales_of(tensor) else { return Ok(None) };
        let (codes, scales) = (self.locate(tensor)?, self.locate(&name)?);
        let shard = self.shards.get(scales.shard)?;
        if scales.dtype != Dtype::U8
            || codes.shape.split_last().map(|(_, outer)| outer) != Some(&scales.shape)
        {
            return Err(Error::checkpoint(
                &shard.path,
                format_args!("has a {name} that does not suit {tensor}"),
            ));
        }
        Ok(Some(ScalesPlace { shard, offset: scales.offset }))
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
