//! The sizes of a sequence's state.
//!
//! A *tile* is what one task works on, such as one head's keys and values in one layer for 64
//! positions. A *frame* holds the tiles of every layer of one kind, and is what sequences take, share
//! and save. Frames are made of equal *cells*, each about the size of the largest tile.

use kernels::{KvPrecision, KvTile, LANES, TILE_POSITIONS, padded};

use crate::format::{Architecture, Convolution, Header, KvSource, Layer, Mamba, Mixer};

/// The positions in one frame.
pub(crate) const FRAME_POSITIONS: usize = TILE_POSITIONS;
/// The channels in one tile of a convolution's history.
pub(crate) const CONVOLUTION_STRIP: usize = 256;
/// The most rows in a pass of a model with a ring, which has to hold them beside a whole window.
const RING_PASS_ROWS: usize = 512;
/// A recurrence needs the snapshot that a pass reads, the one that it writes, and one checkpoint.
const WORKING_SNAPSHOTS: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum FrameKind {
    /// The tokens at 64 positions, and their KV cache in the layers that keep every position.
    #[default]
    Lasting,
    /// The KV cache of 64 positions in the layers with a window. It goes once the window has passed.
    Ring,
    /// The recurrences after some number of tokens. It never changes once it has been committed.
    Snapshot,
}

/// Where some tiles of one size are in each frame of a kind. They start at the start of a cell.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tiles {
    pub kind: FrameKind,
    pub first_cell: usize,
    pub count: usize,
    /// The size of each tile.
    pub bytes: usize,
}

/// One layer's part of the state.
#[derive(Clone, Copy, Default)]
pub(crate) struct LayerTiles {
    /// One for each KV head, or for each head of a scan.
    pub heads: Tiles,
    /// The last inputs of a convolution, with one tile for each strip of channels.
    pub history: Tiles,
}

#[derive(Clone)]
pub(crate) struct StateShape {
    pub precision: KvPrecision,
    pub cell_bytes: usize,
    /// The cells in a frame of each [`FrameKind`].
    pub(super) frame_cells: [usize; 3],
    /// The longest window among the layers that use the ring. `None` if none does.
    pub window: Option<usize>,
    pub layers: Vec<LayerTiles>,
}

impl LayerTiles {
    /// The counts and sizes of a layer's own tiles, which have no place yet.
    fn of(layer: &Layer, architecture: &Architecture, precision: KvPrecision) -> Self {
        let cache = |count, bytes| Self {
            heads: Tiles { count, bytes, ..Tiles::default() },
            ..Self::default()
        };
        let recurrent = |count, floats: usize| Tiles {
            kind: FrameKind::Snapshot,
            first_cell: 0,
            count,
            bytes: floats * size_of::<f32>(),
        };
        let history = |Convolution { taps, .. }, channels| {
            recurrent(padded(channels).div_ceil(CONVOLUTION_STRIP), (taps - 1) * CONVOLUTION_STRIP)
        };
        match &layer.mixer {
            Mixer::Attention(attention) => {
                let heads = attention.heads(architecture);
                cache(heads.keys, KvTile { head_dim: heads.dim, precision }.bytes())
            }
            Mixer::Latent(latent) => cache(1, latent.tile(architecture, precision).bytes()),
            &Mixer::Convolution(convolution) => {
                Self { history: history(convolution, architecture.hidden), ..Self::default() }
            }
            Mixer::DeltaNet(scan) | Mixer::Mamba(Mamba { scan, .. }) => Self {
                heads: recurrent(scan.heads, scan.key_dim * scan.value_dim.next_multiple_of(LANES)),
                history: history(scan.convolution, scan.channels()),
            },
        }
    }
}

/// The size of the largest tile, or up to a sixteenth more if that fits one more of a smaller kind.
/// An 8-bit tile is a little over half of another tile, because of its scales.
fn cell_bytes(layers: &[LayerTiles]) -> usize {
    let sizes = layers.iter().flat_map(|own| [own.heads.bytes, own.history.bytes]);
    let largest = sizes.clone().max().unwrap_or(0).max(1);
    let stretched = layers.iter().map(|own| largest.next_multiple_of(own.heads.bytes.max(1)));
    stretched.filter(|&bytes| bytes <= largest + largest / 16).fold(largest, usize::max)
}

impl StateShape {
    /// The shape for sequences of up to `context` tokens.
    pub fn of(header: &Header, context: usize, precision: KvPrecision) -> Self {
        Self::new(&header.architecture, &header.layers, context, precision)
    }

    /// Windows get a ring only if that saves memory, because a ring limits rewinding.
    pub fn new(
        architecture: &Architecture,
        layers: &[Layer],
        context: usize,
        precision: KvPrecision,
    ) -> Self {
        let [plain, ringed] =
            [false, true].map(|ring| Self::place(architecture, layers, precision, ring));
        if ringed.cells(context) < plain.cells(context) { ringed } else { plain }
    }

    fn place(
        architecture: &Architecture,
        layers: &[Layer],
        precision: KvPrecision,
        has_ring: bool,
    ) -> Self {
        let mut tiles =
            Vec::from_iter(layers.iter().map(|own| LayerTiles::of(own, architecture, precision)));
        let (cell_bytes, mut frame_cells) = (cell_bytes(&tiles), [0; 3]);
        for (index, layer) in layers.iter().enumerate() {
            if let Mixer::Attention(attention) = &layer.mixer
                && let KvSource::Layer(source) = attention.source
            {
                tiles[index] = tiles[source];
                continue;
            }
            let LayerTiles { heads, history } = &mut tiles[index];
            if has_ring && layer.window.is_some() {
                heads.kind = FrameKind::Ring;
            }
            for own in [heads, history].into_iter().filter(|own| own.count > 0) {
                own.first_cell = frame_cells[own.kind as usize];
                frame_cells[own.kind as usize] += own.count.div_ceil(cell_bytes / own.bytes);
            }
        }
        // Even with no tiles a lasting frame takes a cell, so that counting cells bounds the frames.
        frame_cells[FrameKind::Lasting as usize] = frame_cells[FrameKind::Lasting as usize].max(1);
        let window = layers.iter().filter_map(|layer| layer.window).max().filter(|_| has_ring);
        Self { precision, cell_bytes, frame_cells, window, layers: tiles }
    }

    pub fn frame_cells(&self, kind: FrameKind) -> usize {
        self.frame_cells[kind as usize]
    }

    pub fn is_recurrent(&self) -> bool {
        self.frame_cells(FrameKind::Snapshot) > 0
    }

    /// Whether a state can go back to any position. If not, it needs checkpoints.
    pub fn rewinds_freely(&self) -> bool {
        !self.is_recurrent() && self.window.is_none()
    }

    /// The most rows that one sequence may have in a pass.
    pub fn most_rows(&self) -> usize {
        self.window.map_or(usize::MAX, |_| RING_PASS_ROWS)
    }

    /// The cells that a sequence needs in order to grow to `positions`.
    pub fn cells(&self, positions: usize) -> usize {
        let frames = positions.div_ceil(FRAME_POSITIONS);
        let ring_positions = self.window.unwrap_or(0).min(positions) + RING_PASS_ROWS;
        let ring_frames = frames.min(ring_positions.div_ceil(FRAME_POSITIONS) + 1);
        frames * self.frame_cells(FrameKind::Lasting)
            + ring_frames * self.frame_cells(FrameKind::Ring)
            + WORKING_SNAPSHOTS * self.frame_cells(FrameKind::Snapshot)
    }

    /// The most cells that a fork adds, if it stays behind while its source goes on.
    pub fn fork_cells(&self) -> usize {
        let ring_frames = self.window.unwrap_or(0).div_ceil(FRAME_POSITIONS) + 1;
        self.frame_cells(FrameKind::Lasting)
            + ring_frames * self.frame_cells(FrameKind::Ring)
            + self.frame_cells(FrameKind::Snapshot)
    }

    /// The size of the cells for `positions`.
    pub fn bytes(&self, positions: usize) -> usize {
        self.cells(positions) * self.cell_bytes
    }

    /// The pages that hold `cells`.
    pub fn pages(&self, cells: usize, page_bytes: usize) -> usize {
        cells.div_ceil(self.cells_in(1, page_bytes))
    }

    /// The cells that fit in `pages`.
    pub fn cells_in(&self, pages: usize, page_bytes: usize) -> usize {
        pages * (page_bytes / self.cell_bytes)
    }
}
