//! The table in which a block lists its tensors: what each is, how large it must be, and where it
//! lives while the model runs.

use super::bounds::{Checked, SECTION_ALIGNMENT};
use super::tensor::{Extent, Format, Projection, Tensor};

/// Matrices that every token needs, and that a plan may put on the GPU together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The matrix that gives the logits.
    Head,
    /// The input and output matrices of the mixer of the layer with this index.
    Attention(usize),
    /// The matrices of all the predictors of the layer with this index.
    Predictors(usize),
}

/// Where a section lives while the model runs.
#[derive(Clone, Copy)]
pub(super) enum Home {
    /// The fixed segment, which never leaves memory.
    Fixed,
    /// The trunk, for a matrix that no plan puts on the GPU.
    Trunk,
    /// With the other matrices of `part`, which may be on the GPU. If not, predictors are in the fixed
    /// segment or unused, and the other parts are in the trunk.
    Planned { part: Part, format: Format },
    /// On flash. Whatever needs the section reads it, and may cache it.
    Flash,
}

/// One row of a [`SectionTable`].
pub(super) struct Section {
    /// What to call the section in an error.
    name: &'static str,
    pub extent: Extent,
    /// The size that follows from the model's shapes.
    expected_bytes: usize,
    pub home: Home,
}

/// Matrices of the *trunk*: those outside the FFNs, all of whose weights every token needs. The
/// matrices of a stack are used together, and their rows are numbered through.
#[derive(Clone)]
pub(crate) struct Stack {
    pub matrices: Vec<Tensor>,
    pub columns: usize,
    /// `None` if no plan puts the stack on the GPU.
    pub part: Option<Part>,
    /// The number of layers whose FFNs run before the stack is used.
    pub ffns_before: usize,
}

/// The sections of one block. Matrices are listed in the order of their use.
#[derive(Default)]
pub(super) struct SectionTable {
    pub rows: Vec<Section>,
    pub stacks: Vec<Stack>,
    /// The [`Stack::ffns_before`] of the stacks that are added next.
    pub ffns_before: usize,
}

impl SectionTable {
    pub fn add(&mut self, name: &'static str, extent: Extent, expected_bytes: usize, home: Home) {
        self.rows.push(Section { name, extent, expected_bytes, home });
    }

    /// Adds a vector of `count` f32 values to the fixed segment, if the model has that vector.
    pub fn floats(&mut self, name: &'static str, extent: impl Into<Option<Extent>>, count: usize) {
        if let Some(extent) = extent.into() {
            self.add(name, extent, count * size_of::<f32>(), Home::Fixed);
        }
    }

    /// Adds a `[rows, columns]` matrix to `part`. With no part, it stays on the CPU.
    pub fn matrix(
        &mut self,
        name: &'static str,
        tensor: Tensor,
        rows: usize,
        columns: usize,
        part: impl Into<Option<Part>>,
    ) {
        let Tensor { format, data } = tensor;
        let home = part.into().map_or(Home::Trunk, |part| Home::Planned { part, format });
        self.add(name, data, format.0.bytes(rows, columns), home);
    }

    /// Adds matrices of these `heights` to the trunk, and to `part`.
    pub fn stack(
        &mut self,
        name: &'static str,
        matrices: &[Tensor],
        heights: impl IntoIterator<Item = usize>,
        columns: usize,
        part: Option<Part>,
    ) {
        for (&matrix, rows) in matrices.iter().zip(heights) {
            self.matrix(name, matrix, rows, columns, part);
        }
        let ffns_before = self.ffns_before;
        self.stacks.push(Stack { matrices: matrices.into(), columns, part, ffns_before });
    }

    /// Adds a projection's matrices to the trunk and to `part`, and its vectors to the fixed segment.
    pub fn projection(
        &mut self,
        name: &'static str,
        Projection { column_scales, matrices, biases }: &Projection<impl AsRef<[Tensor]>>,
        heights: &[usize],
        columns: usize,
        part: impl Into<Option<Part>>,
    ) {
        self.floats("a vector of column scales", *column_scales, columns);
        self.stack(name, matrices.as_ref(), heights.iter().copied(), columns, part.into());
        self.floats("a vector of biases", *biases, heights.iter().sum());
    }
}

/// Checks that each section has the size of its shape, is aligned, and lies before the offset
/// `end`. Together they cannot claim more than `end` bytes, so that no header can make a small file
/// allocate much.
pub(super) fn check_sections(sections: impl Iterator<Item = Section>, end: u64) -> Checked {
    let mut claimed = 0;
    for Section { name, extent: Extent { offset, bytes, .. }, expected_bytes, .. } in sections {
        if bytes != expected_bytes {
            return Err(format!("{name} has {bytes} bytes, but its shape needs {expected_bytes}"));
        }
        claimed += bytes as u64;
        let is_inside = offset.saturating_add(bytes as u64).max(claimed) <= end;
        if !is_inside || !offset.is_multiple_of(SECTION_ALIGNMENT) {
            return Err(format!("{name} lies outside the file or out of line"));
        }
    }
    Ok(())
}
