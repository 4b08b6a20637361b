//! Converted models, streamed through a device that misbehaves on purpose.

mod tiny;

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use engine::format::ModelFile;
use engine::{BundleReads, Error, LoadOptions, Model};
use platform::flash::{Device, FlashFile, Outcome, Transfer};
use tiny::{Noise, Tiny, scarce};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    /// Reads finish late and out of order, and nothing worse.
    None,
    /// Some reads are also cut short, interrupted or fail, but no more than twice in a row.
    Passing,
    /// Every read fails.
    Lasting,
    /// Reads report success and bring the wrong bytes.
    Lying,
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
        self.held.extend(self.device.reap(if self.held.is_empty() {
            patience
        } else {
            Duration::ZERO
        }));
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

fn load(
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
    Model::load_through(file, options, |device| Box::new(faulty(device)), &mut || Ok(()))
}

fn logits(model: &mut Model, stepwise: bool, mut polls_left: usize) -> engine::Result<Vec<u32>> {
    let (tokens, mut bits) = (Vec::from_iter((0..70).map(|i| i * i % 26)), Vec::new());
    let mut interrupt = || {
        polls_left = polls_left.checked_sub(1).ok_or(Error::Interrupted)?;
        Ok(())
    };
    model.logits(
        &tokens,
        stepwise,
        &mut |row| bits.extend(row.iter().map(|x| x.to_bits())),
        &mut interrupt,
    )?;
    Ok(bits)
}

/// For a batch, and token by token. They differ if the model has predictors.
fn expected(tiny: &Tiny) -> [Vec<u32>; 2] {
    let mut whole = Model::load(tiny.open(), &LoadOptions::default(), &mut || Ok(())).unwrap();
    [false, true].map(|stepwise| logits(&mut whole, stepwise, usize::MAX).unwrap())
}

#[test]
fn passing_faults_change_nothing() {
    for tiny in Tiny::all() {
        let expected = expected(&tiny);
        let buffered = ModelFile::new(&tiny.path, FlashFile::open_buffered(&tiny.path).unwrap());
        for (file, threads, spare) in
            [(tiny.open(), 1, 0), (tiny.open(), 3, 200_000), (buffered, 2, 0)]
        {
            let mut options = scarce(&file, threads, spare);
            if spare > 0 {
                options.schedule.bundle_reads = BundleReads::TwoPhase;
                (options.schedule.io_core, options.schedule.cluster_request) =
                    (Some(0), Some(8192));
            }
            let mut model = load(file, &options, &Arc::new(Mutex::new(Fault::Passing))).unwrap();
            assert!(model.budget().staging_pages > 0);
            for stepwise in [false, true] {
                assert!(
                    logits(&mut model, stepwise, usize::MAX).unwrap()
                        == expected[usize::from(stepwise)]
                );
            }
        }
    }
}

#[test]
fn lasting_faults_are_raised_and_the_model_recovers() {
    for tiny in Tiny::all() {
        let (expected, options) = (expected(&tiny), scarce(&tiny.open(), 2, 100_000));
        for (kind, cause) in [(Fault::Lasting, "a bad sector"), (Fault::Lying, "checksum")] {
            let fault = Arc::new(Mutex::new(kind));
            assert!(
                load(tiny.open(), &options, &fault).is_err_and(|e| e.to_string().contains(cause))
            );
            for stepwise in [false, true] {
                *fault.lock().unwrap() = Fault::None;
                let mut model = load(tiny.open(), &options, &fault).unwrap();
                *fault.lock().unwrap() = kind;
                assert!(
                    logits(&mut model, stepwise, usize::MAX)
                        .is_err_and(|e| e.to_string().contains(cause))
                );
                *fault.lock().unwrap() = Fault::None;
                assert!(
                    logits(&mut model, stepwise, usize::MAX).unwrap()
                        == expected[usize::from(stepwise)]
                );
            }
        }
    }
}

#[test]
fn an_interruption_at_any_point_loses_no_page() {
    for tiny in Tiny::all() {
        let options = scarce(&tiny.open(), 2, 0);
        let mut model = load(tiny.open(), &options, &Arc::new(Mutex::new(Fault::Passing))).unwrap();
        for polls in 0..30 {
            assert!(matches!(logits(&mut model, polls % 3 == 0, polls), Err(Error::Interrupted)));
        }
        assert!(logits(&mut model, true, usize::MAX).unwrap() == expected(&tiny)[1]);
    }
}
