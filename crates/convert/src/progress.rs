//! Tells the caller how far a conversion is, which is also the caller's chance to stop it.

use std::cell::{Cell, RefCell};

/// Told how many weights are done, and of how many. An error ends the conversion.
pub type Progress<'a> = dyn FnMut(u64, u64) -> engine::Result<()> + 'a;

/// Counts finished weights for everything that runs on the converting thread.
pub(crate) struct Meter<'a> {
    report: RefCell<Box<Progress<'a>>>,
    done: Cell<u64>,
    total: u64,
}

impl<'a> Meter<'a> {
    pub fn new(report: &'a mut Progress, total: u64) -> Self {
        Self { report: RefCell::new(Box::new(report)), done: Cell::new(0), total }
    }

    /// Reports an exact count: all but `weights` are done.
    pub fn set_remaining(&self, weights: u64) -> engine::Result<()> {
        self.done.set(self.total - weights);
        self.report.borrow_mut()(self.done.get(), self.total)
    }

    /// Reports `weights` more. They may include padding, so this never claims that all are done.
    pub fn advance(&self, weights: usize) -> engine::Result<()> {
        self.done.set(self.done.get() + weights as u64);
        self.report.borrow_mut()(self.done.get().min(self.total - 1), self.total)
    }

    /// Lets the caller stop work that finishes no weights.
    pub fn poll(&self) -> engine::Result<()> {
        self.advance(0)
    }
}
