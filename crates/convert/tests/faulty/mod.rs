//! A device that misbehaves on purpose.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use engine::format::ModelFile;
use engine::{LoadOptions, Model};
use platform::flash::{Device, Outcome, Transfer};

use crate::tiny::Noise;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Reads finish late and out of order, and nothing worse.
    None,
    /// Some reads are also cut short, interrupted or fail, but no more than twice in a row.
    Passing,
    /// Every read fails.
    Lasting,
    /// Reads report success and bring the wrong bytes.
    Lying,
    /// No read finishes.
    Stalled,
    /// The next thread that looks for a finished read panics, and the fault becomes `None`.
    Panicking,
}

struct Faulty {
    device: Box<dyn Device>,
    fault: Arc<Mutex<Fault>>,
    noise: Noise,
    held: Vec<Outcome>,
    /// The destinations that have failed, once for each time.
    failed: Vec<usize>,
}

impl Device for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn submit(&mut self, transfer: Transfer) {
        self.device.submit(transfer);
    }

    fn reap(&mut self, patience: Duration) -> Option<Outcome> {
        let mut fault = self.fault.lock().unwrap();
        if *fault == Fault::Panicking {
            *fault = Fault::None;
            drop(fault);
            panic!("a bug in the device");
        }
        let is_stalled = *fault == Fault::Stalled;
        drop(fault);
        if is_stalled {
            std::thread::sleep(patience);
            return None;
        }
        // Only a stall that is made here may count as one, however slow the real disk is.
        let waits = self.held.is_empty() && !patience.is_zero();
        self.held.extend(self.device.reap(Duration::from_secs(if waits { 60 } else { 0 })));
        if self.held.is_empty() || self.noise.below(3) > 0 {
            return None;
        }
        let (mut transfer, result) = self.held.swap_remove(self.noise.below(self.held.len()));
        let (bytes, place) = (result.unwrap(), transfer.destination().as_ptr().addr());
        let may_fail = self.failed.iter().filter(|&&failed| failed == place).count() < 2;
        let result = match (*self.fault.lock().unwrap(), self.noise.below(6)) {
            (Fault::Passing, 0) if may_fail => Ok(self.noise.below(bytes)),
            (Fault::Passing, 1) => Err(ErrorKind::Interrupted.into()),
            (Fault::Passing, 2) if may_fail => Err(io::Error::other("a bad moment")),
            (Fault::Lasting, _) => Err(io::Error::other("a bad sector")),
            (Fault::Lying, _) => {
                transfer.destination().fill(1);
                Ok(bytes)
            }
            _ => Ok(bytes),
        };
        // What did not arrive must not be usable.
        let arrived = *result.as_ref().unwrap_or(&0);
        transfer.destination()[arrived..].fill(0xee);
        self.failed.retain(|&failed| failed != place || arrived < bytes);
        self.failed.extend((arrived < bytes).then_some(place));
        Some((transfer, result))
    }
}

/// Loads a model whose reads suffer whatever `fault` is set to.
pub fn load(
    file: ModelFile,
    options: &LoadOptions,
    fault: &Arc<Mutex<Fault>>,
) -> engine::Result<Model> {
    let faulty = |device| Faulty {
        device,
        fault: Arc::clone(fault),
        noise: Noise(7),
        held: vec![],
        failed: vec![],
    };
    Model::load_through(file, options, &|device| Box::new(faulty(device)), &mut || Ok(()))
}
