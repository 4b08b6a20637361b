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
use crate::blueprint::{Blueprint, Expert, Layer, View};
use crate::head::HEAD;
use crate::{Error, Origin, Result, adapter, quantize, settings};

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

    fn lacks(&self, name: &str) -> Error {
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

    /// The shards that none of `layers` needs.
    pub fn shards_without(&self, layers: &[Layer]) -> BTreeSet<&str> {
        let mut unused: BTreeSet<_> = self.places.values().map(String::as_str).collect();
        for shard in layers.iter().flat_map(names).filter_map(|name| self.places.get(&name)) {
            unused.remove(shard.as_str());
        }
        unused
    }

    pub fn release(&self, shard: &str) -> Result<()> {
        lock(&self.open).remove(shard);
        Ok(self.origin.host.map_or(Ok(()), |host| host.release(shard))?)
    }

    /// The narrow and the wide half of the predictor that `expert` ships, whatever their rank.
    pub fn predictor(&self, expert: &Expert) -> Result<Option<[View; 2]>> {
        let [narrow, widen] = predictor_names(expert);
        if !self.has(&narrow) {
            return Ok(None);
        }
        let rank = self.find(&narrow)?.1.shape.first().map_or(0, |&rank| rank.min(1 << 16));
        let widen = View::whole(widen, &[expert.gate.rows.len(), rank]);
        Ok(Some([View::whole(narrow, &[rank, expert.gate.columns()]), widen]))
    }

    /// The encoding that holds a view's blocks as they are, if there is one. It is of no use unless
    /// they run along the rows, or along the columns if `by_column`.
    pub fn own_encoding(&self, view: &View, by_column: bool) -> Result<Option<Encoding>> {
        let Stored { kind, transposed, .. } = self.find(&view.tensor)?.1;
        Ok(match kind.as_str() {
            _ if transposed != by_column => None,
            "Q4_0" => Some(Encoding::Q4(quantize::even_table())),
            "Q8_0" => Some(Encoding::Q8),
            _ => None,
        })
    }

    /// Checks that it has every tensor that `blueprint` needs, and tells the user of any that would
    /// be ignored. That is an error where such a tensor is sure to matter.
    pub fn check_names(&self, blueprint: &Blueprint) -> Result<()> {
        let outer = blueprint.outer_views().map(|view| view.tensor.clone());
        let known: BTreeSet<_> = outer.chain(blueprint.layers.iter().flat_map(names)).collect();
        let all = self.places.keys().map(String::as_str);
        adapter::refuse_tensors(all.clone())?;
        let mut unknown =
            Vec::from_iter(all.filter(|&name| !known.contains(name) && !is_harmless(name)));
        // transformers ignores a folder's unknown tensors too. A GGUF file has only what it uses.
        let matters = |name: &&str| name.contains("predictor") || self.origin.listing.is_some();
        unknown.sort_by_key(|name| !matters(name));
        let first = unknown[..unknown.len().min(6)].join(", ").escape_debug().to_string();
        let listed = format!("{} tensors are not understood: {first}", unknown.len());
        match blueprint.views().map(|view| &view.tensor).find(|name| !self.has(name)) {
            Some(name) if name == HEAD && unknown.is_empty() => Err(Error::checkpoint(
                self.origin.path,
                format_args!(
                    "lacks the tensor {HEAD}; if its embedding table is its head too, set \
                     `tie_word_embeddings` in config.json"
                ),
            )),
            Some(name) if unknown.is_empty() => Err(self.lacks(name)),
            Some(name) => Err(Error::Unsupported(format!("{}, and {listed}", self.lacks(name)))),
            None if unknown.is_empty() => Ok(()),
            None if matters(&unknown[0]) => Err(Error::Unsupported(listed)),
            None => self.origin.notify(&format!(
                "in {}, {listed}; they are left out, so answers may differ from the original's",
                self.origin.path.display()
            )),
        }
    }

    /// Fetches a layer's tensors, and checks their shapes.
    pub fn check_layer(&self, layer: &Layer) -> Result<()> {
        for expert in &layer.ffn.experts {
            self.predictor(expert)?.iter().flatten().try_for_each(|view| self.check(view))?;
        }
        layer.views().try_for_each(|view| self.check(view))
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

/// Whether a tensor that no blueprint names can be left out without changing the model.
fn is_harmless(name: &str) -> bool {
    // Older versions of transformers saved these buffers, which follow from the config.
    const BUFFERS: [&str; 5] =
        [".inv_freq", ".cos_cached", ".sin_cached", ".position_ids", ".masked_bias"];
    // A tied model's head is compared with its table later. SmallThinker's profiler only guesses
    // which logits could be skipped.
    name == HEAD
        || name.contains("lm_head_profiler")
        || BUFFERS.iter().any(|buffer| name.ends_with(buffer))
}

fn predictor_names(expert: &Expert) -> [String; 2] {
    ["fc1", "fc2"].map(|half| format!("{}.{half}.weight", expert.predictor))
}

/// The tensors that a layer needs, and those of the predictors that it may have.
fn names(layer: &Layer) -> impl Iterator<Item = String> {
    let predictors = layer.ffn.experts.iter().flat_map(predictor_names);
    layer.views().map(|view| view.tensor.clone()).chain(predictors)
}
