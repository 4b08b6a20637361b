//! The trunk, cut into *pieces* that the cache holds and the pipeline reads, as they do clusters.
//!
//! A piece is as many whole panels of one matrix as fit in a page. The file has a checksum only for
//! each matrix, so the pieces get theirs at loading.

use std::collections::BTreeMap;
use std::ops::Range;

use kernels::{Encoding, LANES};

use crate::format::{Extent, Header, Stack, Tensor};
use crate::offload::Offload;

#[derive(Clone)]
pub(crate) struct TrunkPiece {
    pub data: Extent,
    pub encoding: Encoding,
    /// The piece's rows, numbered through its stack.
    pub rows: Range<usize>,
    /// The number of the model's clusters that a pass comes to before this piece.
    pub clusters_before: usize,
}

/// One of the trunk's matrices as the file has it, and the indices of the pieces that it is cut into.
#[derive(Clone)]
pub(super) struct CutMatrix {
    pub data: Extent,
    pub pieces: Range<usize>,
}

/// What tells the matrices of one stack from all others: for each, where it is and how it is cut.
type StackKey = Vec<[u64; 3]>;

#[derive(Clone, Default)]
pub(crate) struct Trunk {
    /// In the order of their use.
    pub pieces: Vec<TrunkPiece>,
    pub(super) matrices: Vec<CutMatrix>,
    stacks: BTreeMap<StackKey, Range<usize>>,
}

fn panel_bytes(matrix: &Tensor, columns: usize) -> usize {
    matrix.format.0.bytes(LANES, columns)
}

fn key_of(matrices: &[Tensor], columns: usize) -> StackKey {
    let of =
        |own: &Tensor| [own.data.offset, own.data.bytes as u64, panel_bytes(own, columns) as u64];
    matrices.iter().map(of).collect()
}

impl Trunk {
    /// The least size of a page that any one panel can be read into, in blocks of `alignment`.
    pub fn least_page_bytes(header: &Header, alignment: usize) -> usize {
        let widest = |stack: &Stack| {
            stack.matrices.iter().map(|matrix| panel_bytes(matrix, stack.columns)).max()
        };
        header.stacks().iter().filter_map(widest).max().unwrap_or(0) + 2 * alignment
    }

    /// Cuts what `offload` leaves to the CPU.
    pub fn cut(header: &Header, offload: &Offload, page_bytes: usize, alignment: usize) -> Self {
        let mut clusters_before = vec![0];
        for layer in &header.layers {
            let own: usize = layer.ffn.experts.iter().map(|e| e.all_clusters().count()).sum();
            clusters_before.push(clusters_before[clusters_before.len() - 1] + own);
        }
        let mut this = Self::default();
        let stacks = header.stacks();
        for stack in stacks.iter().filter(|own| !own.part.is_some_and(|part| offload.has(part))) {
            let (first_of_stack, mut top) = (this.pieces.len(), 0);
            for matrix @ Tensor { format, data } in &stack.matrices {
                let (first, panel) = (this.pieces.len(), panel_bytes(matrix, stack.columns));
                let step = piece_bytes(*data, panel, page_bytes, alignment);
                for start in (0..data.bytes).step_by(step) {
                    let bytes = step.min(data.bytes - start);
                    let rows = top..top + bytes / panel * LANES;
                    top = rows.end;
                    this.pieces.push(TrunkPiece {
                        data: Extent { offset: data.offset + start as u64, bytes, crc: 0 },
                        encoding: format.0,
                        rows,
                        clusters_before: clusters_before[stack.ffns_before],
                    });
                }
                this.matrices.push(CutMatrix { data: *data, pieces: first..this.pieces.len() });
            }
            let key = key_of(&stack.matrices, stack.columns);
            this.stacks.insert(key, first_of_stack..this.pieces.len());
        }
        this
    }

    /// The indices of the pieces of a stack. `None` if it is not in the trunk.
    pub fn find(&self, matrices: &[Tensor], columns: usize) -> Option<Range<usize>> {
        self.stacks.get(&key_of(matrices, columns)).cloned()
    }
}

/// The size of all but the last piece of a matrix. A piece that starts and ends where the disk's
/// blocks and the system's pages do wastes no memory on margins, so it may have fewer panels for that.
fn piece_bytes(matrix: Extent, panel_bytes: usize, page_bytes: usize, alignment: usize) -> usize {
    if matrix.buffer_bytes(alignment) <= page_bytes {
        return matrix.bytes.max(1);
    }
    let unit = alignment.max(platform::system_page_bytes());
    let is_aligned = matrix.offset.is_multiple_of(alignment as u64);
    let mut sizes = (1..=page_bytes / panel_bytes).rev().map(|panels| panels * panel_bytes);
    let without_margins = sizes.find(|bytes| is_aligned && bytes.is_multiple_of(unit));
    without_margins.unwrap_or_else(|| (page_bytes - alignment) / panel_bytes * panel_bytes)
}
