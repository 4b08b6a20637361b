//! Converted models, streamed through a device that misbehaves on purpose.

mod fairness;
mod faulty;
mod interleaving;
mod pressure;
mod tiny;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use engine::format::ModelFile;
use engine::{BundleReads, Error, LoadOptions, Mode, Model};
use faulty::{Fault, load};
use platform::flash::FlashFile;
use tiny::{Tiny, scarce};

fn logits(model: &Model, stepwise: bool, mut polls_left: usize) -> engine::Result<Vec<u32>> {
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
    let whole = Model::load(tiny.open(), &LoadOptions::default(), &mut || Ok(())).unwrap();
    [false, true].map(|stepwise| logits(&whole, stepwise, usize::MAX).unwrap())
}

#[test]
fn passing_faults_change_nothing() {
    for tiny in Tiny::all() {
        let expected = expected(&tiny);
        let buffered = ModelFile::new(&tiny.path, FlashFile::open_buffered(&tiny.path).unwrap());
        for (file, threads, spare) in
            [(tiny.open(), 1, 0), (tiny.open(), 3, 200_000), (buffered, 2, 0)]
        {
            let mut options = scarce(&file, Mode::Auto, threads, spare);
            if spare > 0 {
                options.schedule.bundle_reads = BundleReads::TwoPhase;
                (options.schedule.io_core, options.schedule.cluster_request) =
                    (Some(0), Some(8192));
            }
            let model = load(file, &options, &Arc::new(Mutex::new(Fault::Passing))).unwrap();
            assert!(model.budget().staging_pages > 0);
            for stepwise in [false, true] {
                assert!(
                    logits(&model, stepwise, usize::MAX).unwrap()
                        == expected[usize::from(stepwise)]
                );
            }
        }
    }
}

#[test]
fn lasting_faults_are_raised_and_the_model_recovers() {
    for tiny in Tiny::all() {
        let (expected, options) = (expected(&tiny), scarce(&tiny.open(), Mode::Auto, 2, 100_000));
        for (kind, cause) in [(Fault::Lasting, "a bad sector"), (Fault::Lying, "checksum")] {
            let fault = Arc::new(Mutex::new(kind));
            assert!(
                load(tiny.open(), &options, &fault).is_err_and(|e| e.to_string().contains(cause))
            );
            for stepwise in [false, true] {
                *fault.lock().unwrap() = Fault::None;
                let model = load(tiny.open(), &options, &fault).unwrap();
                *fault.lock().unwrap() = kind;
                assert!(
                    logits(&model, stepwise, usize::MAX)
                        .is_err_and(|e| e.to_string().contains(cause))
                );
                *fault.lock().unwrap() = Fault::None;
                assert!(
                    logits(&model, stepwise, usize::MAX).unwrap()
                        == expected[usize::from(stepwise)]
                );
            }
        }
    }
}

#[test]
fn an_interruption_at_any_point_loses_no_page() {
    for tiny in Tiny::all() {
        let options = scarce(&tiny.open(), Mode::Auto, 2, 0);
        let model = load(tiny.open(), &options, &Arc::new(Mutex::new(Fault::Passing))).unwrap();
        for polls in 0..30 {
            assert!(matches!(logits(&model, polls % 3 == 0, polls), Err(Error::Interrupted)));
        }
        assert!(logits(&model, true, usize::MAX).unwrap() == expected(&tiny)[1]);
    }
}

#[test]
fn a_stalled_disk_can_be_interrupted_and_times_out() {
    for tiny in Tiny::all() {
        let (expected, scarce) = (expected(&tiny), scarce(&tiny.open(), Mode::Auto, 2, 0));
        // The first read of a step is an embedding's. Later ones are those of clusters and bundles.
        for (from_the_start, stepwise) in [(true, true), (false, true), (false, false)] {
            let fault = Arc::new(Mutex::new(Fault::None));
            let options =
                LoadOptions { stall_limit: Some(Duration::from_millis(600)), ..scarce.clone() };
            let model = load(tiny.open(), &options, &fault).unwrap();
            let stall = |most_polls: usize| {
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
            let logits = logits(&model, stepwise, usize::MAX).unwrap();
            assert!(logits == expected[usize::from(stepwise)]);
        }
    }
}

#[test]
fn a_panic_in_one_worker_stops_the_others_and_closes_the_model() {
    for tiny in Tiny::all() {
        for bundle_reads in [BundleReads::Whole, BundleReads::TwoPhase, BundleReads::Blocking] {
            let mut options = scarce(&tiny.open(), Mode::Auto, 3, 0);
            options.schedule.bundle_reads = bundle_reads;
            let fault = Arc::new(Mutex::new(Fault::None));
            let model = load(tiny.open(), &options, &fault).unwrap();
            // The first poll comes after the embedding's read, so the panic is inside a layer.
            let mut next_fault = Some(Fault::Panicking);
            let mut interrupt = || {
                next_fault.take().into_iter().for_each(|next| *fault.lock().unwrap() = next);
                Ok(())
            };
            let run = || model.logits(&[1; 12], true, &mut |_| {}, &mut interrupt);
            let panic = catch_unwind(AssertUnwindSafe(run)).unwrap_err();
            assert_eq!(panic.downcast_ref::<&str>(), Some(&"a bug in the device"));
            assert!(matches!(logits(&model, true, usize::MAX), Err(Error::Closed)));
        }
    }
}
