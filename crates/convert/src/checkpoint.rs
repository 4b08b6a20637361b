//! Reads parts of tensors from safetensors files.
//!
//! It uses `pread` and not a memory map, so that a file that shrinks is an error and not SIGBUS.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::blueprint::{Blueprint, Expert, View};
use crate::settings::{self, Settings};
use crate::{Error, Result};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
const MAX_HEADER_BYTES: u64 = 32 << 20;

/// The file that holds each tensor. Without an index they are all in one.
pub(crate) struct Index(Option<BTreeMap<String, String>>);

impl Index {
    pub fn read(folder: &Path) -> Result<Self> {
        let settings = Settings::optional(folder, INDEX)?;
        let index = Self((!settings.is_empty()).then(|| settings.get("weight_map")).transpose()?);
        let stays =
            |name: &String| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
        match index.files().iter().find(|name| !stays(name)) {
            Some(name) => Err(settings.error(format_args!("names {name:?}, outside its folder"))),
            None => Ok(index),
        }
    }

    pub fn files(&self) -> Vec<String> {
        let named = |map: &BTreeMap<_, String>| BTreeSet::from_iter(map.values().cloned());
        self.0.as_ref().map_or_else(|| vec![SINGLE.into()], |map| named(map).into_iter().collect())
    }

    fn file_of(&self, tensor: &str) -> Option<&str> {
        self.0.as_ref().map_or(Some(SINGLE), |map| map.get(tensor).map(String::as_str))
    }
}

struct Shard {
    path: PathBuf,
    file: File,
    data: Range<u64>,
    tensors: Metadata,
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        let damaged =
            |why: String| Error::checkpoint(&path, format_args!("{why}; download it again"));
        let unreadable = |error| Error::unreadable(&path, error);
        let file = settings::open(&path)?;
        let (length, mut prefix) = (file.metadata().map_err(unreadable)?.len(), [0; 8]);
        file.read_exact_at(&mut prefix, 0)
            .map_err(|_| damaged(format!("has only {length} bytes")))?;
        let header_bytes = u64::from_le_bytes(prefix);
        if header_bytes > MAX_HEADER_BYTES.min(length.saturating_sub(8)) {
            return Err(damaged(format!("claims a header of {header_bytes} bytes")));
        }
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8).map_err(unreadable)?;
        let tensors: Metadata = serde_json::from_slice(&header)
            .map_err(|error| damaged(format!("has a damaged header ({error})")))?;
        let data = 8 + header_bytes..length;
        let expected = data.start.saturating_add(tensors.data_len() as u64);
        if expected != length {
            return Err(damaged(format!("has {length} bytes, but should have {expected}")));
        }
        Ok(Self { path, file, data, tensors })
    }
}

pub(crate) struct Checkpoint {
    folder: PathBuf,
    index: Index,
    shards: BTreeMap<String, Shard>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let index = Index::read(folder)?;
        let has = |name| folder.join(name).exists();
        let pickled = has("pytorch_model.bin") || has("pytorch_model.bin.index.json");
        if pickled && index.0.is_none() && !has(SINGLE) {
            let why = "has only pickled weights, which can run code; convert them to safetensors";
            return Err(Error::checkpoint(folder, why));
        }
        let open = |name: String| Shard::open(folder.join(&name)).map(|shard| (name, shard));
        let shards = index.files().into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self { folder: folder.into(), index, shards })
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.shards.values().map(|shard| shard.path.clone())
    }

    /// Drops what has been read from the page cache. None of it is needed twice.
    pub fn evict(&self) {
        for shard in self.shards.values() {
            platform::page_cache::evict(&shard.file, 0..shard.data.end);
        }
    }

    fn find(&self, view: &View) -> Result<(&Shard, &TensorInfo)> {
        let name = &view.tensor;
        let shard = self.index.file_of(name).map(|file| &self.shards[file]);
        let found = shard.and_then(|shard| Some((shard, shard.tensors.info(name)?)));
        found
            .ok_or_else(|| Error::checkpoint(&self.folder, format_args!("lacks the tensor {name}")))
    }

    /// The narrow and the wide half of the predictor that `expert` ships, whatever their rank.
    pub fn predictor(&self, expert: &Expert) -> Option<[View; 2]> {
        let narrow = View::whole(format!("{}.fc1.weight", expert.predictor), &[0]);
        let rank = *self.find(&narrow).ok()?.1.shape.first()?;
        let widen = View::whole(
            format!("{}.fc2.weight", expert.predictor),
            &[expert.gate.rows.len(), rank],
        );
        Some([View::whole(narrow.tensor, &[rank, expert.gate.columns()]), widen])
    }

    /// Checks every tensor that `blueprint` needs. If one is lacking, or a predictor would be
    /// ignored, the error lists the tensors that were not understood.
    pub fn check(&self, blueprint: &Blueprint) -> Result<()> {
        let experts = blueprint.layers.iter().flat_map(|layer| &layer.ffn.experts);
        let predictors: Vec<_> =
            experts.filter_map(|expert| self.predictor(expert)).flatten().collect();
        let views = || blueprint.views().chain(&predictors);
        let known: BTreeSet<_> = views().map(|view| &view.tensor).collect();
        let names = self.shards.values().flat_map(|shard| shard.tensors.offset_keys());
        let mut strangers: Vec<_> = names.filter(|name| !known.contains(name)).collect();
        strangers.sort_by_key(|name| !name.contains("predictor"));
        let count = strangers.len();
        let listed =
            format!("{count} tensors are not understood: {}", strangers[..count.min(6)].join(", "));
        if let Some(error) = views().find_map(|view| self.find(view).err()) {
            return Err(if count == 0 {
                error
            } else {
                Error::Unsupported(format!("{error}, and {listed}"))
            });
        }
        if strangers.first().is_some_and(|name| name.contains("predictor")) {
            return Err(Error::Unsupported(listed));
        }
        views().try_for_each(|view| self.check_shape(view))
    }

    fn check_shape(&self, view: &View) -> Result<()> {
        let ((shard, TensorInfo { dtype, shape, .. }), name) = (self.find(view)?, &view.tensor);
        if !matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
            let why = format!("{name} is {dtype}; use a checkpoint in BF16, F16 or F32");
            return Err(Error::Unsupported(why));
        }
        if *shape != view.shape || shape.contains(&0) {
            let why = format!("has {name} as {shape:?}, but config.json implies {:?}", view.shape);
            return Err(Error::checkpoint(&shard.path, why));
        }
        Ok(())
    }

    /// The rows of a checked view that `ids` name, padded.
    pub fn gather_rows(&self, view: &View, ids: &[usize]) -> Result<Vec<f32>> {
        let columns = kernels::padded(view.columns());
        let mut values = Vec::with_capacity(ids.len() * columns);
        for run in ids.chunk_by(|a, b| a + 1 == *b) {
            values.extend(self.read(view, run[0]..run[0] + run.len(), 0..columns)?);
        }
        Ok(values)
    }

    /// The columns that `ids` name, of every row and of the rows that pad them.
    pub fn gather_columns(&self, view: &View, ids: &[usize]) -> Result<Vec<f32>> {
        const AT_ONCE: usize = 1 << 17;
        let (shard, tensor) = self.find(view)?;
        let (size, mut values) =
            (tensor.dtype.bitsize() / 8, vec![0.0; kernels::padded(view.rows.len()) * ids.len()]);
        let real = || ids.iter().copied().enumerate().filter(|(_, id)| *id < view.columns());
        let Some(first) = real().map(|(_, id)| id).min() else { return Ok(values) };
        let width = real().map(|(_, id)| id + 1 - first).max().unwrap_or(1);
        // Neurons in order of firing span the whole matrix, so only the chosen ones are widened.
        let (mut words, mut chosen) = (Vec::new(), vec![0u32; ids.len()]);
        let chosen = &mut bytemuck::cast_slice_mut::<_, u8>(&mut chosen)[..ids.len() * size];
        let mut outputs = values.chunks_mut(ids.len());
        for rows in crate::ranges(view.rows.len(), AT_ONCE.div_ceil(width)) {
            let raw = self.read_raw(view, rows, first..first + width, &mut words)?;
            for (row, output) in raw.chunks(width * size).zip(&mut outputs) {
                match size {
                    2 => pick::<u16>(row, real(), first, chosen),
                    _ => pick::<u32>(row, real(), first, chosen),
                }
                widen(tensor.dtype, chosen, output);
            }
        }
        checked(values, shard, view)
    }

    /// Part of a checked view, row by row. Whatever lies beyond its edges is zero.
    pub fn read(&self, view: &View, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f32>> {
        let (shard, tensor) = self.find(view)?;
        let (mut values, mut words) = (vec![0.0; rows.len() * columns.len()], Vec::new());
        let rows = rows.start..rows.end.min(view.rows.len());
        let real = columns.start..columns.end.min(view.columns());
        if rows.is_empty() || real.is_empty() {
            return Ok(values);
        }
        let raw = self.read_raw(view, rows.clone(), real.clone(), &mut words)?;
        for (raw, row) in raw.chunks(raw.len() / rows.len()).zip(values.chunks_mut(columns.len())) {
            widen(tensor.dtype, raw, &mut row[..real.len()]);
        }
        checked(values, shard, view)
    }

    /// The stored bytes of a part that lies within the view. `words` holds them, aligned.
    fn read_raw<'a>(
        &self,
        view: &View,
        rows: Range<usize>,
        columns: Range<usize>,
        words: &'a mut Vec<u32>,
    ) -> Result<&'a [u8]> {
        let (shard, tensor) = self.find(view)?;
        let size = tensor.dtype.bitsize() / 8;
        let bytes = rows.len() * columns.len() * size;
        words.resize(bytes.div_ceil(4), 0);
        let raw = &mut bytemuck::cast_slice_mut::<_, u8>(words)[..bytes];
        // Whole rows are adjacent in the file, and come in one read.
        let run = if columns.len() == view.columns() { bytes } else { columns.len() * size };
        for (bytes, row) in raw.chunks_mut(run).zip(view.rows.start + rows.start..) {
            let within = tensor.data_offsets.0 + (row * view.columns() + columns.start) * size;
            let read = shard.file.read_exact_at(bytes, shard.data.start + within as u64);
            read.map_err(|error| Error::unreadable(&shard.path, error))?;
        }
        Ok(raw)
    }
}

/// Copies stored values from `row`, which starts at column `first`, to their places in `chosen`.
fn pick<T: bytemuck::Pod>(
    row: &[u8],
    places: impl Iterator<Item = (usize, usize)>,
    first: usize,
    chosen: &mut [u8],
) {
    let (row, chosen): (&[T], &mut [T]) =
        (bytemuck::cast_slice(row), bytemuck::cast_slice_mut(chosen));
    places.for_each(|(place, column)| chosen[place] = row[column - first]);
}

fn widen(dtype: Dtype, raw: &[u8], values: &mut [f32]) {
    match dtype {
        Dtype::F16 => bytemuck::cast_slice::<_, f16>(raw).convert_to_f32_slice(values),
        Dtype::BF16 => bytemuck::cast_slice::<_, bf16>(raw).convert_to_f32_slice(values),
        _ => values.copy_from_slice(bytemuck::cast_slice(raw)),
    }
}

/// Refuses weights that would overflow a block's f16 scale.
fn checked(values: Vec<f32>, shard: &Shard, view: &View) -> Result<Vec<f32>> {
    if values.iter().fold(true, |sound, value| sound & (value.abs() <= f16::MAX.to_f32_const())) {
        return Ok(values);
    }
    let why = format!("has NaN or a value beyond 65504 in {}", view.tensor);
    Err(Error::checkpoint(&shard.path, why))
}
