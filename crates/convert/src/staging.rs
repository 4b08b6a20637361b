//! Converts a GGUF file as it downloads, one step at a time: first the tensors that belong to no
//! layer, and then each layer.
//!
//! The host keeps a step's bytes in files, so they can be read in any order and any number of
//! times, and downloads the next step meanwhile. Those files take disk space that the output will
//! fill later. Near the end no such space is left, so the last steps are moved to memory.

use std::collections::BTreeSet;

use crate::blueprint::Blueprint;
use crate::checkpoint::Checkpoint;
use crate::origin::{ShardRange, StageRequest};
use crate::source::{Shards, Source};
use crate::{Result, inventory};

/// GGUF pads each tensor to this. With the padding, neighbouring steps leave no gap in the file.
const TENSOR_ALIGNMENT: u64 = 32;
/// Tensors that are at most this far apart come in one request.
const MAX_GAP_BYTES: u64 = 4096;
/// A step is moved to memory only if the free memory is this many times its size.
const MEMORY_MARGIN: u64 = 3;

/// The steps of one conversion. They are empty if all of its shards are read whole.
pub(crate) struct Staging<'a> {
    shards: &'a Shards<'a>,
    /// Each step's ranges, in the order of the file.
    steps: Vec<Vec<ShardRange>>,
    /// The caller's ceiling on memory.
    memory: Option<usize>,
}

/// The bytes of a step, and of what follows it.
#[derive(Clone, Copy)]
struct StepBytes {
    own: u64,
    next: u64,
    /// All the later steps together, including the next.
    later: u64,
}

/// Where a step is while it is converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Residence {
    /// On the disk, while the next step downloads.
    DiskBesideNext,
    /// On the disk. The next step is downloaded only afterwards.
    DiskAlone,
    /// In memory, while the next step downloads.
    Memory,
}

impl StepBytes {
    fn residence(self, free_memory: u64) -> Residence {
        if self.own + self.next <= self.later {
            Residence::DiskBesideNext
        } else if self.own <= free_memory / MEMORY_MARGIN {
            Residence::Memory
        } else {
            Residence::DiskAlone
        }
    }

    /// The most disk space that the step takes beyond the finished output's, if each byte of the
    /// source becomes `growth` bytes of the output.
    fn extra_disk(self, free_memory: u64, growth: f64) -> u64 {
        let unwritten = |bytes: u64| (bytes as f64 * growth) as u64;
        let while_converting = match self.residence(free_memory) {
            Residence::DiskBesideNext => self.own + self.next,
            Residence::DiskAlone => self.own,
            Residence::Memory => self.next,
        };
        let while_waiting = self.own.saturating_sub(unwritten(self.own + self.later));
        while_waiting.max(while_converting.saturating_sub(unwritten(self.later)))
    }
}

impl<'a> Staging<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        blueprint: &Blueprint,
        memory: Option<usize>,
    ) -> Result<Self> {
        let (source, mut steps) = (&*checkpoint.source, Vec::new());
        let mut is_active = false;
        for part in source.origin().gguf_parts {
            is_active |= source.shards().staged_size(part)?.is_some();
        }
        if is_active {
            steps.push(ranges(source, blueprint.outer_views().map(|view| view.tensor.clone()))?);
            for layer in &blueprint.layers {
                steps.push(ranges(source, inventory::names(layer))?);
            }
        }
        Ok(Self { shards: source.shards(), steps, memory })
    }

    /// Whether any shard is converted as it downloads.
    pub fn is_active(&self) -> bool {
        !self.steps.is_empty()
    }

    /// The most disk space that staging takes beyond that of a finished output of `file_bytes`.
    pub fn extra_disk(&self, file_bytes: u64) -> u64 {
        let source_bytes: u64 = self.steps.iter().map(|step| total_bytes(step)).sum();
        let (growth, free_memory) = (file_bytes as f64 / source_bytes as f64, self.free_memory());
        let extra = |step| self.bytes(step).extra_disk(free_memory, growth);
        (0..self.steps.len()).map(extra).max().unwrap_or(0)
    }

    /// Waits for the tensors that belong to no layer. Any others can no longer be read.
    pub fn outer(&self) -> Result<()> {
        self.stage(0)
    }

    /// Waits for the tensors of the layer at `index`. Any others can no longer be read.
    pub fn layer(&self, index: usize) -> Result<()> {
        self.stage(index + 1)
    }

    /// Ends the download. False if the bytes that came are known to be wrong.
    pub fn finish(&self) -> Result<bool> {
        self.shards.unstage();
        let host = self.shards.origin.host.filter(|_| self.is_active());
        Ok(host.map_or(Ok(true), |host| host.finish_staging())?)
    }

    fn stage(&self, step: usize) -> Result<()> {
        let Some(now) = self.steps.get(step) else { return Ok(()) };
        let (bytes, next) = (self.bytes(step), self.step(step + 1));
        let request = StageRequest { now, next, later_bytes: bytes.later };
        self.shards.unstage();
        match bytes.residence(self.free_memory()) {
            Residence::DiskBesideNext => self.shards.stage(request),
            Residence::DiskAlone => self.shards.stage(StageRequest { next: &[], ..request }),
            Residence::Memory => {
                self.shards.stage(StageRequest { next: &[], ..request })?;
                self.shards.move_staged_to_memory()?;
                self.shards.stage(StageRequest { now: &[], ..request })
            }
        }
    }

    fn step(&self, index: usize) -> &[ShardRange] {
        self.steps.get(index).map_or(&[], Vec::as_slice)
    }

    fn bytes(&self, step: usize) -> StepBytes {
        StepBytes {
            own: total_bytes(self.step(step)),
            next: total_bytes(self.step(step + 1)),
            later: self.steps[step + 1..].iter().map(|step| total_bytes(step)).sum(),
        }
    }

    /// 0 where neither the system nor the caller says.
    fn free_memory(&self) -> u64 {
        let ceiling = self.memory.map(|bytes| bytes as u64);
        platform::available_memory().into_iter().chain(ceiling).min().unwrap_or(0)
    }
}

fn total_bytes(ranges: &[ShardRange]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// Where those of the `tensors` lie that the source has in staged shards.
fn ranges(source: &dyn Source, tensors: impl Iterator<Item = String>) -> Result<Vec<ShardRange>> {
    let mut ranges = Vec::new();
    for name in BTreeSet::from_iter(tensors).iter().filter(|name| source.has(name)) {
        let tensor = source.describe(name)?;
        let Some(shard_bytes) = source.shards().staged_size(&tensor.shard)? else { continue };
        let bytes = tensor.encoding.block().bytes_of(tensor.shape.iter().product()) as u64;
        let end = (tensor.offset + bytes).next_multiple_of(TENSOR_ALIGNMENT).min(shard_bytes);
        ranges.push(ShardRange { shard: tensor.shard, start: tensor.offset, end });
    }
    Ok(merged(ranges))
}

/// Sorts `ranges`, and joins those that overlap or nearly touch.
fn merged(mut ranges: Vec<ShardRange>) -> Vec<ShardRange> {
    ranges.sort();
    ranges.dedup_by(|later, earlier| {
        let joins = later.shard == earlier.shard && later.start <= earlier.end + MAX_GAP_BYTES;
        if joins {
            earlier.end = earlier.end.max(later.end);
        }
        joins
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYER: u64 = 500 << 20;

    /// The steps of a model with 40 layers of one size.
    fn layers() -> impl Iterator<Item = StepBytes> {
        let step =
            |left: u64| StepBytes { own: LAYER, next: LAYER * left.min(1), later: LAYER * left };
        (0..40).rev().map(step)
    }

    #[test]
    fn only_the_last_two_layers_leave_the_disk() {
        let residences = Vec::from_iter(layers().map(|step| step.residence(4 << 30)));
        assert_eq!(residences[..38], [Residence::DiskBesideNext; 38]);
        assert_eq!(residences[38..], [Residence::Memory; 2]);
    }

    #[test]
    fn an_import_needs_extra_disk_only_for_a_layer_that_memory_cannot_hold() {
        let extra = |memory, growth| layers().map(|step| step.extra_disk(memory, growth)).max();
        assert_eq!(extra(4 << 30, 1.0), Some(0));
        assert_eq!(extra(400 << 20, 1.0), Some(LAYER));
        // From 16 bits to 4, the third layer from the end lies beside the second, with two to write.
        assert_eq!(extra(4 << 30, 0.25), Some(2 * LAYER - LAYER / 2));
    }

    #[test]
    fn ranges_join_within_a_shard() {
        let range = |shard: &str, start, end| ShardRange { shard: shard.into(), start, end };
        let scattered = vec![
            range("b", 0, 64),
            range("a", 50_000, 60_000),
            range("a", 1024, 2048),
            range("a", 0, 1000),
            range("a", 1100, 1200),
        ];
        let joined = [range("a", 0, 2048), range("a", 50_000, 60_000), range("b", 0, 64)];
        assert_eq!(merged(scattered), joined);
    }
}
