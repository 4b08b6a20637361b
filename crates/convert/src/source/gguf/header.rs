//! Parses the start of one GGUF file: its metadata, and where its tensors are.
//!
//! The parser reads forwards only and in small pieces, so that a file on the hub costs little more
//! than its header. It checks every size against the file's own before it allocates.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use super::metadata::{Metadata, NumberType, Value, damaged};
use crate::files::{IS_LFS_POINTER, LFS_POINTER};
use crate::source::{SourceEncoding, StoredTensor};
use crate::strings::Strings;
use crate::{Error, Origin, RangedFile, Result};

const MAX_HEADER_BYTES: u64 = 96 << 20;
const MAX_LIST_ITEMS: u64 = 1 << 22;
/// The most keys, and the most tensors, that one file may have.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_RANK: u64 = 4;
const MAX_DIMENSION: u64 = 1 << 24;
const DEFAULT_ALIGNMENT: u64 = 32;
const READ_BYTES: u64 = 16 << 10;
/// A real token or merge takes about half of this many bytes while its list is read.
const BYTES_PER_STRING: usize = 32;
const STRING_TYPE: u32 = 8;
const LIST_TYPE: u32 = 9;
/// SmallThinker's predictor of which logits to skip is one very long row of packed bytes, which
/// the limits on shapes and types would refuse. Every logit is computed here, so it is left out.
const SKIPPED_TENSOR: &str = "lm_head_profiler.weight";

pub(super) struct PartHeader {
    pub has_powerinfer_magic: bool,
    pub metadata: Metadata,
    /// Each lies within the file.
    pub tensors: BTreeMap<String, StoredTensor>,
}

/// A tensor as the header lists it, before it is checked.
struct ListedTensor {
    name: String,
    /// The outermost dimension first.
    shape: Vec<usize>,
    gguf_type: u32,
    /// Counts from the end of the header, once that is aligned.
    offset: u64,
}

/// Reads the header of `file`, which is the shard named `part`.
pub(super) fn parse(file: &dyn RangedFile, part: &str, origin: &Origin) -> Result<PartHeader> {
    let mut reader = Reader { file, part, origin, position: 0, buffer: Vec::new(), consumed: 0 };
    let has_powerinfer_magic = reader.magic()?;
    reader.version()?;
    let tensor_count = reader.count("tensors", MAX_ENTRIES)?;
    let mut metadata = Metadata { label: part.into(), values: BTreeMap::new() };
    for _ in 0..reader.count("keys", MAX_ENTRIES)? {
        metadata.values.insert(reader.string()?, reader.value()?);
    }
    let mut listed = Vec::new();
    for _ in 0..tensor_count {
        listed.extend(Some(reader.tensor()?).filter(|tensor| tensor.name != SKIPPED_TENSOR));
    }

    let alignment = metadata.integer("general.alignment")?.filter(|&alignment| alignment != 0);
    let alignment = alignment.map_or(DEFAULT_ALIGNMENT, i64::unsigned_abs);
    let data_start = reader.position.next_multiple_of(alignment);
    let (mut tensors, mut encodings) = (BTreeMap::new(), BTreeMap::new());
    for tensor in listed {
        let encoding = match encodings.get(&tensor.gguf_type) {
            Some(encoding) => SourceEncoding::clone(encoding),
            None => reader.encoding(&tensor)?,
        };
        encodings.insert(tensor.gguf_type, encoding.clone());
        tensors.insert(tensor.name.clone(), reader.check(tensor, encoding, data_start)?);
    }
    Ok(PartHeader { has_powerinfer_magic, metadata, tensors })
}

struct Reader<'a> {
    file: &'a dyn RangedFile,
    part: &'a str,
    origin: &'a Origin<'a>,
    /// The offset in the file of the next byte to parse, which is `buffer[consumed]`.
    position: u64,
    buffer: Vec<u8>,
    consumed: usize,
}

impl Reader<'_> {
    fn damaged(&self, why: impl Display) -> Error {
        damaged(self.part, why)
    }

    fn take(&mut self, count: u64) -> Result<&[u8]> {
        let end = self.position.saturating_add(count);
        if end > MAX_HEADER_BYTES {
            let most = MAX_HEADER_BYTES >> 20;
            return Err(self.damaged(format_args!("claims a header of over {most} MiB")));
        }
        if end > self.file.size() {
            return Err(self.damaged("ends in the middle of its header"));
        }
        let held = self.buffer.len() - self.consumed;
        let read_from = self.position + held as u64;
        if end > read_from {
            let read_to = end.max(read_from + READ_BYTES).min(self.file.size());
            self.buffer.drain(..std::mem::take(&mut self.consumed));
            self.buffer.resize((read_to - self.position) as usize, 0);
            self.file.read_at(read_from, &mut self.buffer[held..])?;
        }
        let start = self.consumed;
        (self.position, self.consumed) = (end, start + count as usize);
        Ok(&self.buffer[start..self.consumed])
    }

    fn array<const BYTES: usize>(&mut self) -> Result<[u8; BYTES]> {
        Ok(self
            .take(BYTES as u64)?
            .try_into()
            .expect("`take` gives as many bytes as are asked for"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn limited(&self, count: u64, what: &str, most: u64) -> Result<u64> {
        if count > most {
            return Err(
                self.damaged(format_args!("claims {count} {what}, but the limit is {most}"))
            );
        }
        Ok(count)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        let count = self.u64()?;
        self.limited(count, what, most)
    }

    fn string_bytes(&mut self) -> Result<&[u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    fn string(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.string_bytes()?).into_owned())
    }

    /// Whether the magic is PowerInfer's rather than GGUF's own.
    fn magic(&mut self) -> Result<bool> {
        let magic: [u8; 4] = self.array()?;
        if matches!(&magic, b"GGUF" | b"PWRI") {
            return Ok(&magic == b"PWRI");
        }
        let (start, rest) = LFS_POINTER.split_at(magic.len());
        if magic == start && self.take(rest.len() as u64).is_ok_and(|next| next == rest) {
            return Err(Error::checkpoint(Path::new(self.part), IS_LFS_POINTER));
        }
        Err(self.damaged("is not a GGUF file"))
    }

    fn version(&mut self) -> Result<()> {
        let which = match self.u32()? {
            2 | 3 => return Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => "big-endian".into(),
            version => format!("of version {version}"),
        };
        let advice = "use a little-endian one of version 2 or 3";
        Err(Error::Unsupported(format!("{} is {which}; {advice}", self.part)))
    }

    fn number_type(&self, number: u32) -> Result<NumberType> {
        let unknown = || self.damaged(format_args!("has metadata of the unknown type {number}"));
        NumberType::numbered(number).ok_or_else(unknown)
    }

    fn value(&mut self) -> Result<Value> {
        match self.u32()? {
            STRING_TYPE => self.string().map(Value::Text),
            LIST_TYPE => self.list(),
            number => {
                let kind = self.number_type(number)?;
                Ok(Value::Number(kind.decode(self.take(kind.bytes() as u64)?)))
            }
        }
    }

    fn list(&mut self) -> Result<Value> {
        let (item_type, count) = (self.u32()?, self.count("items in a list", MAX_LIST_ITEMS)?);
        if item_type != STRING_TYPE {
            let kind = self.number_type(item_type)?;
            return Ok(Value::Numbers(kind, self.take(count * kind.bytes() as u64)?.to_vec()));
        }
        self.origin.reserve_memory(count as usize * BYTES_PER_STRING)?;
        let mut strings = Strings::default();
        for _ in 0..count {
            strings.push(self.string_bytes()?);
        }
        Ok(Value::Strings(strings))
    }

    fn tensor(&mut self) -> Result<ListedTensor> {
        let (name, rank) = (self.string()?, self.u32()?);
        let most = match name.as_str() {
            SKIPPED_TENSOR => self.file.size().saturating_mul(8),
            _ => MAX_DIMENSION,
        };
        let mut shape = Vec::new();
        for _ in 0..self.limited(rank.into(), "dimensions", MAX_RANK)? {
            shape.insert(0, self.count("weights in a dimension", most)? as usize);
        }
        Ok(ListedTensor { name, shape, gguf_type: self.u32()?, offset: self.u64()? })
    }

    fn encoding(
        &self,
        ListedTensor { name, gguf_type, .. }: &ListedTensor,
    ) -> Result<SourceEncoding> {
        let tensor = format!("{name} in {}", self.part);
        let unsupported = || Error::Unsupported(format!("{tensor} is in type {gguf_type}"));
        let host = || self.origin.host.ok_or_else(unsupported);
        match SourceEncoding::from_gguf(*gguf_type, |name| Ok(host()?.codebook(name)?))? {
            Some(encoding) => Ok(encoding),
            None => Ok(SourceEncoding::Hosted(host()?.encoding(*gguf_type, &tensor)?)),
        }
    }

    /// Checks that a tensor's rows are whole blocks, and that they lie within the file.
    fn check(
        &self,
        ListedTensor { name, shape, offset, .. }: ListedTensor,
        encoding: SourceEncoding,
        data_start: u64,
    ) -> Result<StoredTensor> {
        let block = encoding.block();
        if shape.contains(&0) || shape.last().is_none_or(|row| !row.is_multiple_of(block.weights)) {
            return Err(self.damaged(format_args!("has {name} in the impossible shape {shape:?}")));
        }
        if shape.len() == 1 && block.weights > 1 {
            return Err(self.damaged(format_args!("has the vector {name} in {encoding}")));
        }
        // Four dimensions of 24 bits fit.
        let weights: u128 = shape.iter().map(|&size| size as u128).product();
        let bytes = weights / block.weights as u128 * block.bytes as u128;
        let (size, end) = (self.file.size(), u128::from(data_start) + u128::from(offset) + bytes);
        if end > size.into() {
            let why = format_args!("has {size} bytes, but its tensors need at least {end}");
            return Err(self.damaged(why));
        }
        Ok(StoredTensor { shard: self.part.into(), offset: data_start + offset, shape, encoding })
    }
}
