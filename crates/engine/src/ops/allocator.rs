//! Allocates scratch, or only adds up what that would take, so that one description serves both.

use kernels::Grid;

pub(crate) struct ScratchAllocator {
    is_real: bool,
    bytes: usize,
}

impl ScratchAllocator {
    pub fn real() -> Self {
        Self { is_real: true, bytes: 0 }
    }

    /// The bytes that `build` would allocate.
    pub fn measure<T>(build: impl FnOnce(&mut Self) -> T) -> usize {
        let mut allocator = Self { is_real: false, bytes: 0 };
        build(&mut allocator);
        allocator.bytes
    }

    pub fn grid<T: Copy + Default + Send>(&mut self, rows: usize, width: usize) -> Grid<T> {
        self.bytes += Grid::<T>::bytes(rows, width);
        Grid::new(if self.is_real { rows } else { 0 }, width)
    }

    /// A grid that takes no memory if it has no columns, for scratch that few models need.
    pub fn optional_grid<T: Copy + Default + Send>(
        &mut self,
        rows: usize,
        width: usize,
    ) -> Grid<T> {
        self.grid(if width == 0 { 0 } else { rows }, width)
    }

    pub fn vec<T: Copy + Default>(&mut self, length: usize) -> Vec<T> {
        self.bytes += length * size_of::<T>();
        vec![T::default(); if self.is_real { length } else { 0 }]
    }

    /// A list of `count` items that have allocations themselves.
    pub fn list<T>(&mut self, count: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        self.bytes += count * size_of::<T>();
        (0..count).map(|_| make(self)).collect()
    }
}
