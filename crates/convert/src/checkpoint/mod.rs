//! Reads the weights that a blueprint's views point at, as raw blocks or as floats.

mod blocks;
mod floats;
mod repacking;

use std::collections::BTreeSet;

use self::blocks::Blocks;
pub(crate) use self::repacking::Lines;
use crate::source::Source;
use crate::view::View;
use crate::{Error, Result};

pub(crate) struct Checkpoint<'a> {
    pub source: Box<dyn Source + 'a>,
}

impl Checkpoint<'_> {
    pub fn has(&self, tensor: &str) -> bool {
        self.source.has(tensor)
    }

    /// A tensor's shape, the outermost dimension first. This may fetch its shard.
    pub fn shape(&self, tensor: &str) -> Result<Vec<usize>> {
        Ok(self.source.describe(tensor)?.shape)
    }

    /// Fetches a view's shard, and checks that its tensor has the shape that the view expects.
    pub fn check(&self, view: &View) -> Result<()> {
        self.blocks(view).map(drop)
    }

    /// A view's weights as the checkpoint stores them. This fetches and checks as `check` does.
    pub fn blocks<'v>(&self, view: &'v View) -> Result<Blocks<'v>> {
        let mut stored = self.source.describe(&view.tensor)?;
        let shard = self.source.shards().get(&stored.shard)?;
        let (name, shape) =
            (&view.tensor, std::mem::replace(&mut stored.shape, view.stored_shape()));
        let expected = view.stated_shape.as_ref().unwrap_or(&stored.shape);
        // Writers differ in which dimensions of 1 they state.
        let significant =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let line_length = if let [_, .., length] = stored.shape[..] { length } else { 1 };
        let has_whole_blocks = line_length.is_multiple_of(stored.encoding.block().weights);
        if significant(&shape) != significant(expected) || shape.contains(&0) || !has_whole_blocks {
            let config =
                if self.source.origin().is_gguf() { "its metadata" } else { "config.json" };
            let why = format!("has {name} as {shape:?}, but {config} implies {expected:?}");
            return Err(Error::checkpoint(&shard.path, why));
        }
        Ok(Blocks { view, stored, shard, scales: self.source.scales(name)? })
    }

    /// Drops what has been read from the page cache.
    pub fn evict(&self) {
        self.source.shards().evict();
    }

    /// The shards that have none of the tensors with these `names`.
    pub fn shards_without(&self, names: impl Iterator<Item = String>) -> BTreeSet<&str> {
        let shard_of = |name: &str| self.source.shard_of(name);
        let mut unused: BTreeSet<_> = self.source.names().filter_map(shard_of).collect();
        for shard in names.filter_map(|name| shard_of(&name)) {
            unused.remove(shard);
        }
        unused
    }

    /// Closes a shard that will not be read again, and lets the host delete it.
    pub fn release(&self, shard: &str) -> Result<()> {
        self.source.shards().release(shard)
    }
}
