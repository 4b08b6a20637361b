//! Building the cluster pipeline, and filling the hot segment at loading.

use std::sync::Mutex;

use crc32fast::Hasher;
use platform::Buffer;
use platform::flash::{Completion, QUEUE_DEPTH, Reader};

use super::cluster_info::ClusterInfo;
use super::clusters::{ClusterPipeline, ClusterReader};
use super::page_table::{MIN_STAGING, PageTable};
use super::shares::PageShares;
use super::shelves::Shelves;
use super::sizes::HeldSizes;
use super::trunk::{CutMatrix, Trunk};
use super::trunk_cursor::TrunkCursor;
use crate::cache::{ClusterUse, HotSegment};
use crate::error::{Error, Interrupt, Result};
use crate::format::{Extent, Header, ModelFile};
use crate::offload::Offload;
use crate::usage::ExpertUsage;

/// Says whether the system still has room for so many more bytes. After a no, it stays at no.
pub(crate) type HasRoom<'a> = dyn FnMut(usize) -> bool + 'a;

/// What a cluster pipeline is made from.
pub(crate) struct PipelineParts<'a> {
    pub file: &'a ModelFile,
    pub header: &'a Header,
    pub trunk: &'a Trunk,
    pub usage: &'a ExpertUsage,
    pub offload: &'a Offload,
    pub shares: PageShares,
    /// What [`PageShares::shared_bytes`] could usefully grow to.
    pub most_shared_bytes: usize,
    pub reader: Reader,
}

impl ClusterPipeline {
    /// Fills the hot segment with the trunk, and then with the most promising clusters. If `has_room`
    /// ends that early, a model that was to be held whole needs staging before its first pass.
    pub fn load(
        parts: PipelineParts,
        has_room: &mut HasRoom,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let PipelineParts { file, header, trunk, usage, offload, shares, mut reader, .. } = parts;
        let (mut entries, mut uses) = (Vec::new(), Vec::new());
        for layer in 0..header.layers.len() {
            let of_layer = offload.entries(header, layer, shares.predicts);
            let expected_use = |entry: &ClusterInfo| ClusterUse {
                score: usage.of_layer(layer)[entry.expert],
                density: entry.density(),
            };
            uses.push(Vec::from_iter(of_layer.iter().map(expected_use)));
            entries.extend(of_layer);
        }
        uses.push(vec![ClusterUse::TRUNK; trunk.pieces.len()]);
        let clusters = entries.iter().map(|entry| entry.cluster.data);
        let extents = Vec::from_iter(clusters.chain(trunk.pieces.iter().map(|piece| piece.data)));
        let sizes = HeldSizes::new(extents.iter().copied(), file.alignment());
        let segment = HotSegment::new(uses, |id| sizes.of(extents[id]));

        let on_gpu = |id: usize| entries.get(id).is_some_and(|entry| entry.on_gpu);
        let mut candidates = segment.ranking();
        candidates.retain(|&id| !on_gpu(id));
        let held_bytes = candidates.iter().map(|&id| segment.held_bytes(id));
        let shelves_for = |most| Shelves::new(shares, most, held_bytes.clone(), file.alignment());
        // Where address space is rationed, the model runs all the same, but cannot grow.
        let mut shelves = (shelves_for(parts.most_shared_bytes).or_else(|_| shelves_for(0)))
            .map_err(|source| Error::Resource { what: "memory for the model", source })?;

        let mut room = shares.hot_bytes(0);
        let mut is_chosen = vec![false; extents.len()];
        for id in candidates {
            is_chosen[id] = segment.held_bytes(id) <= room;
            room -= if is_chosen[id] { segment.held_bytes(id) } else { 0 };
        }
        // All buffers are taken before any is written, so that they can be in huge pages.
        let take =
            |id: usize| is_chosen[id].then(|| shelves.take(segment.held_bytes(id))).flatten();
        let mut buffers = Vec::from_iter((0..extents.len()).map(take));

        let clusters_before = trunk.pieces.iter().map(|piece| piece.clusters_before).collect();
        let cursor = TrunkCursor::new(entries.len(), clusters_before);
        let on_gpu = (0..extents.len()).map(on_gpu);
        let mut table = PageTable::new(segment, on_gpu, cursor, shelves, shares.staging_pages);

        let (for_clusters, for_pieces) = buffers.split_at_mut(entries.len());
        let mut buffer_for = |own: &mut Option<Buffer>| own.take_if(|own| has_room(own.len()));
        let pieces = read_trunk(
            file,
            &mut reader,
            TrunkReading { trunk, page_bytes: shares.page_bytes },
            |index| buffer_for(&mut for_pieces[index]),
            |index, buffer| table.install(entries.len() + index, buffer),
            interrupt,
        )?;
        let chosen = Vec::from_iter((0..entries.len()).filter(|&id| is_chosen[id]));
        let reads =
            chosen.iter().map_while(|&id| Some((extents[id], buffer_for(&mut for_clusters[id])?)));
        let install = |index: usize, buffer| table.install(chosen[index], buffer);
        file.read_all(&mut reader, reads.fuse(), interrupt, install)?;
        buffers.into_iter().rev().flatten().for_each(|unused| table.forgo(unused));

        Ok(Self {
            file: file.clone(),
            entries,
            wave: Mutex::new(Vec::with_capacity(pieces.len())),
            pieces,
            width: header.architecture.width(),
            streams: shares.staging_pages > 0,
            leaves_bundles: false,
            reads: Mutex::new(ClusterReader { reader, upcoming: 0..0 }),
            page_table: Mutex::new(table),
        })
    }
}

#[derive(Clone, Copy)]
struct TrunkReading<'a> {
    trunk: &'a Trunk,
    page_bytes: usize,
}

/// Reads every piece, and returns their extents with checksums. Those of a matrix's pieces must
/// combine into the file's. A piece that gets a buffer from `buffer_for` is passed to `install`.
fn read_trunk(
    file: &ModelFile,
    reader: &mut Reader,
    TrunkReading { trunk, page_bytes }: TrunkReading,
    mut buffer_for: impl FnMut(usize) -> Option<Buffer>,
    mut install: impl FnMut(usize, Buffer),
    interrupt: &mut Interrupt,
) -> Result<Vec<Extent>> {
    let mut extents = Vec::from_iter(trunk.pieces.iter().map(|piece| piece.data));
    // These pages take memory only if they are used, and then staging has not been touched yet.
    let mut arena = file.arena(MIN_STAGING * page_bytes)?;
    let mut passing = Vec::from_iter((0..MIN_STAGING).map(|_| arena.take(page_bytes)));
    let mut is_kept = Vec::with_capacity(extents.len());
    loop {
        while is_kept.len() < extents.len() && reader.in_flight() < QUEUE_DEPTH / 4 {
            let (index, own) = (is_kept.len(), buffer_for(is_kept.len()));
            let has_own = own.is_some();
            let Some(buffer) = own.or_else(|| passing.pop()) else { break };
            reader.start(index, extents[index].span(), buffer);
            is_kept.push(has_own);
        }
        if reader.in_flight() == 0 {
            break;
        }
        let Completion { tag: index, buffer, result } = file.wait(reader, interrupt)?;
        result.map_err(|error| file.unreadable(error))?;
        extents[index].crc = crc32fast::hash(buffer.filled());
        if is_kept[index] {
            install(index, buffer)
        } else {
            passing.push(buffer)
        }
        interrupt()?;
    }
    for CutMatrix { data, pieces } in &trunk.matrices {
        let mut whole = Hasher::new();
        for piece in &extents[pieces.clone()] {
            whole.combine(&Hasher::new_with_initial_len(piece.crc, piece.bytes as u64));
        }
        file.compare(*data, whole.finalize())?;
    }
    Ok(extents)
}
