//! A GGUF file, whole or in parts. Its headers are read up front, so none of it is fetched to learn
//! which tensors it has.

mod header;
mod metadata;

use std::collections::BTreeMap;

pub(crate) use self::metadata::{Metadata, Number};
use super::{Shards, Source, SourceEncoding, StoredTensor};
use crate::{Error, Origin, Result};

/// The most tensors that all the parts may have together.
const MAX_TENSORS: usize = 1 << 19;
const MAX_SMALL_TENSOR_BYTES: usize = 4096;

pub(crate) struct Gguf<'a> {
    shards: Shards<'a>,
    tensors: BTreeMap<String, StoredTensor>,
    /// The metadata of the first part. The other parts repeat none of it.
    pub metadata: Metadata,
    /// PowerInfer's files start with `PWRI`, which is the only sign that their activation is ReLU.
    pub has_powerinfer_magic: bool,
    /// The size of all the parts together.
    pub file_bytes: u64,
}

impl<'a> Gguf<'a> {
    /// `origin` must be a GGUF file.
    pub fn open(origin: Origin<'a>) -> Result<Self> {
        let (shards, mut file_bytes) = (Shards::new(origin), 0u64);
        let mut parse = |part: &str| {
            let file = shards.peek(part)?;
            file_bytes = file_bytes.saturating_add(file.size());
            header::parse(&*file, part, &origin)
        };
        let header::PartHeader { has_powerinfer_magic, metadata, mut tensors } =
            parse(&origin.gguf_parts[0])?;
        for part in &origin.gguf_parts[1..] {
            tensors.extend(parse(part)?.tensors);
            if tensors.len() > MAX_TENSORS {
                return Err(metadata.damaged(format_args!("has over {MAX_TENSORS} tensors")));
            }
        }
        let count = metadata.integer("split.count")?.filter(|&count| count != 0).unwrap_or(1);
        if count != origin.gguf_parts.len() as i64 {
            let advice =
                format!("give them their own names, such as model-00001-of-{count:05}.gguf");
            let why = format_args!("is one of {count} parts; {advice}");
            return Err(Error::checkpoint(origin.path, why));
        }
        Ok(Self { shards, tensors, metadata, has_powerinfer_magic, file_bytes })
    }

    /// The outermost dimension first. `None` if there is no such tensor.
    pub fn shape(&self, tensor: &str) -> Option<&[usize]> {
        self.tensors.get(tensor).map(|stored| &stored.shape[..])
    }

    /// `None` if there is no such tensor.
    pub fn encoding(&self, tensor: &str) -> Option<&SourceEncoding> {
        self.tensors.get(tensor).map(|stored| &stored.encoding)
    }

    pub fn has_quantized_tensors(&self) -> bool {
        self.tensors.values().any(|stored| !stored.encoding.is_float())
    }

    /// Reads a small tensor of finite F32 values that is really a setting, without fetching its
    /// shard. The tensor is no longer listed afterwards.
    pub fn take_setting(&mut self, tensor: &str) -> Result<Option<Vec<f32>>> {
        let Some(stored) = self.tensors.remove(tensor) else { return Ok(None) };
        let wrong = || metadata::damaged(&stored.shard, format_args!("has a wrong {tensor}"));
        let count: usize = stored.shape.iter().product();
        if !matches!(stored.encoding, SourceEncoding::F32) || count > MAX_SMALL_TENSOR_BYTES / 4 {
            return Err(wrong());
        }
        let mut values = vec![0f32; count];
        let file = self.shards.peek(&stored.shard)?;
        file.read_at(stored.offset, bytemuck::cast_slice_mut(&mut values))?;
        if values.iter().all(|value| value.is_finite()) { Ok(Some(values)) } else { Err(wrong()) }
    }

    /// The encoding that most of the weights have.
    pub fn main_encoding(&self) -> Option<&SourceEncoding> {
        let mut totals: Vec<(&SourceEncoding, usize)> = Vec::new();
        for StoredTensor { encoding, shape, .. } in self.tensors.values() {
            let weights = shape.iter().product();
            match totals.iter_mut().find(|(own, _)| own.name() == encoding.name()) {
                Some((_, total)) => *total = total.saturating_add(weights),
                None => totals.push((encoding, weights)),
            }
        }
        totals.into_iter().max_by_key(|&(_, total)| total).map(|(encoding, _)| encoding)
    }
}

impl Source for Gguf<'_> {
    fn shards(&self) -> &Shards<'_> {
        &self.shards
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.tensors.keys().map(String::as_str))
    }

    fn shard_of(&self, tensor: &str) -> Option<&str> {
        self.tensors.get(tensor).map(|stored| stored.shard.as_str())
    }

    fn describe(&self, tensor: &str) -> Result<StoredTensor> {
        self.tensors.get(tensor).cloned().ok_or_else(|| self.lacks(tensor))
    }

    fn quantized_encoding(&self, tensor: &str) -> Option<&SourceEncoding> {
        self.encoding(tensor).filter(|encoding| !encoding.is_float())
    }
}
