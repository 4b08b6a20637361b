//! Arrays that are built from an index. Unlike a closure or a loop, they are sure to be inlined and
//! unrolled, so the index is a constant and the code has its kernel's instruction set.

macro_rules! unrolled {
    ($index:ident, $value:expr, $($each:literal)+) => {
        [$({
            let $index: usize = $each;
            $value
        }),+]
    };
}

macro_rules! two {
    (|$index:ident| $value:expr) => { unrolled!($index, $value, 0 1) };
}

#[cfg(target_arch = "aarch64")]
macro_rules! four {
    (|$index:ident| $value:expr) => { unrolled!($index, $value, 0 1 2 3) };
}

macro_rules! eight {
    (|$index:ident| $value:expr) => { unrolled!($index, $value, 0 1 2 3 4 5 6 7) };
}
