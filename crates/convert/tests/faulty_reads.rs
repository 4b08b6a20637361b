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
    /// No read finishes.
    Stalled,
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
        if *self.fault.lock().unwrap() == Fault::Stalled {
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

#[test]
fn a_stalled_disk_can_be_interrupted_and_times_out() {
    for tiny in Tiny::all() {
        let (expected, scarce) = (expected(&tiny), scarce(&tiny.open(), 2, 0));
        // The first read of a step is an embedding's. Later ones are those of clusters and bundles.
        for (from_the_start, stepwise) in [(true, true), (false, true), (false, false)] {
            let fault = Arc::new(Mutex::new(Fault::None));
            let options =
                LoadOptions { stall_limit: Some(Duration::from_millis(600)), ..scarce.clone() };
            let mut model = load(tiny.open(), &options, &fault).unwrap();
            let mut stall = |most_polls: usize| {
                let mut polls = 0;
                let mut interrupt = || {
                    *fault.lock().unwrap() = Fault::Stalled;
                    polls += 1;
                    if polls > most_polls { Err(Error::Interrupted) } else { Ok(()) }
                };
                if from_the_start {
                    interrupt().unwrap();
                }
                model.logits(&[1; 12], stepwise, &mut |_| {}, &mut interrupt).unwrap_err()
            };
            assert!(matches!(stall(8), Error::Interrupted));
            assert!(stall(usize::MAX).to_string().contains("does not answer"));
            *fault.lock().unwrap() = Fault::None;
            let logits = logits(&mut model, stepwise, usize::MAX).unwrap();
            assert!(logits == expected[usize::from(stepwise)]);
        }
    }
}
