//! A checkpoint's tensors: which there are, and in which of the files that are open.
//!
//! It uses `pread` and not a memory map, so that a file that shrinks is an error and not SIGBUS.

mod reading;
pub(crate) mod safetensors;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use kernels::Encoding;
use platform::lock;
use serde::Deserialize;

use self::reading::Tensor;
use crate::view::View;
use crate::{Error, Origin, Result, quantize, settings};

/// How a file keeps a tensor.
#[derive(Clone, Deserialize)]
pub(crate) struct Stored {
    shard: String,
    offset: u64,
    /// As the model sees it, even if it is `transposed`.
    shape: Vec<usize>,
    /// Such as `BF16` or `Q4_K`.
    kind: String,
    /// The weights in a block of that kind, and its bytes. A stored row is whole blocks.
    block: (usize, usize),
    /// The height of a head, if its rows alternate between its two halves.
    paired: Option<usize>,
    transposed: bool,
}

impl Stored {
    fn is_float(&self) -> bool {
        matches!(self.kind.as_str(), "F32" | "F16" | "BF16")
    }
}

struct Shard {
    path: PathBuf,
    file: File,
    /// Empty if a listing has them.
    tensors: BTreeMap<String, Stored>,
}

pub(crate) struct Checkpoint<'a> {
    origin: Origin<'a>,
    /// The shard of each tensor.
    places: BTreeMap<String, String>,
    open: Mutex<BTreeMap<String, Arc<Shard>>>,
}

impl<'a> Checkpoint<'a> {
    pub fn open(origin: Origin<'a>) -> Result<Self> {
        let mut this = Self { origin, places: BTreeMap::new(), open: Mutex::default() };
        let has = |name| origin.path.join(name).exists();
        let placed = |(name, stored): (&String, &Stored)| (name.clone(), stored.shard.clone());
        this.places = if let Some(listing) = origin.listing {
            listing.tensors.iter().map(placed).collect()
        } else if let Some(index) = safetensors::index(&origin)? {
            index
        } else if !has(safetensors::SINGLE)
            && (has("pytorch_model.bin") || has("pytorch_model.bin.index.json"))
        {
            let why = "has only pickled weights, which can run code; convert them to safetensors, \
                       as transformers' `save_pretrained` does";
            return Err(Error::checkpoint(origin.path, why));
        } else {
            this.shard(safetensors::SINGLE)?.tensors.iter().map(placed).collect()
        };
        Ok(this)
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.places.contains_key(tensor)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    /// A tensor's shape, the outermost dimension first. This fetches its shard.
    pub fn shape(&self, tensor: &str) -> Result<Vec<usize>> {
        Ok(self.find(tensor)?.1.shape)
    }

    /// Fetches and opens it if need be.
    fn shard(&self, name: &str) -> Result<Arc<Shard>> {
        if let Some(shard) = lock(&self.open).get(name) {
            return Ok(Arc::clone(shard));
        }
        let path = self.origin.fetch(name)?;
        let file = settings::open(&path)?;
        let own = self.origin.listing.is_none().then(|| safetensors::tensors(&path, &file, name));
        let shard = Arc::new(Shard { tensors: own.transpose()?.unwrap_or_default(), path, file });
        lock(&self.open).insert(name.into(), Arc::clone(&shard));
        Ok(shard)
    }

    pub fn lacks(&self, name: &str) -> Error {
        Error::checkpoint(self.origin.path, format_args!("lacks the tensor {name}"))
    }

    fn find(&self, name: &str) -> Result<(Arc<Shard>, Stored)> {
        let shard = self.shard(self.places.get(name).ok_or_else(|| self.lacks(name))?)?;
        let tensors = self.origin.listing.map_or(&shard.tensors, |listing| &listing.tensors);
        let stored = tensors.get(name).ok_or_else(|| self.lacks(name))?.clone();
        Ok((shard, stored))
    }

    fn tensor<'b>(&'b self, view: &'b View) -> Result<Tensor<'b>> {
        let (shard, stored) = self.find(&view.tensor)?;
        Ok(Tensor { view, shard, stored, host: self.origin.host })
    }

    /// Drops what has been read from the page cache. None of it is needed twice.
    pub fn evict(&self) {
        for Shard { file, .. } in lock(&self.open).values().map(Arc::as_ref) {
            platform::page_cache::evict(file, 0..file.metadata().map_or(0, |file| file.len()));
        }
    }

    /// The shards that have none of the tensors with these `names`.
    pub fn shards_without(&self, names: impl Iterator<Item = String>) -> BTreeSet<&str> {
        let mut unused: BTreeSet<_> = self.places.values().map(String::as_str).collect();
        for shard in names.filter_map(|name| self.places.get(&name)) {
            unused.remove(shard.as_str());
        }
        unused
    }

    pub fn release(&self, shard: &str) -> Result<()> {
        lock(&self.open).remove(shard);
        Ok(self.origin.host.map_or(Ok(()), |host| host.release(shard))?)
    }

    /// The encoding that holds a view's blocks as they are, if there is one. It is of no use unless
    /// they run along the rows, or along the columns if `by_column`.
    pub fn exact_encoding(&self, view: &View, by_column: bool) -> Result<Option<Encoding>> {
        let Stored { kind, transposed, .. } = self.find(&view.tensor)?.1;
        Ok(match kind.as_str() {
            _ if transposed != by_column => None,
            "Q4_0" => Some(Encoding::Q4(quantize::even_table())),
            "Q8_0" => Some(Encoding::Q8),
            _ => None,
        })
    }

    pub fn check(&self, view: &View) -> Result<()> {
        let ((shard, stored), name) = (self.find(&view.tensor)?, &view.tensor);
        let Stored { kind, shape, .. } = &stored;
        if !stored.is_float() && self.origin.listing.is_none() {
            let why = format!("{name} is {kind}; use a checkpoint in BF16, F16 or F32");
            return Err(Error::Unsupported(why));
        }
        if *shape != view.shape || shape.contains(&0) {
            let config = if self.origin.listing.is_some() { "its metadata" } else { "config.json" };
            let why = format!("has {name} as {shape:?}, but {config} implies {:?}", view.shape);
            return Err(Error::checkpoint(&shard.path, why));
        }
        Ok(())
    }
}
