//! Automatic resizing, on a made-up system whose free memory the test decides.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use engine::{Automatic, Error, LoadOptions, Model};
use platform::MemoryProbe;

use crate::faulty::{Fault, load};
use crate::tiny::{CONTEXT, Tiny};
use crate::{expected, logits};

const AMPLE_KIB: usize = 100 << 10;
/// Far longer than the watcher ever needs.
const DEADLINE: Duration = Duration::from_secs(60);

struct System(tempfile::TempDir);

impl System {
    fn with_free(kib: usize) -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        std::fs::create_dir_all(this.0.path().join("proc/self")).unwrap();
        std::fs::write(this.0.path().join("proc/self/status"), "VmRSS: 0 kB\n").unwrap();
        this.set_free(kib);
        this
    }

    fn set_free(&self, kib: usize) {
        let [draft, meminfo] = ["draft", "proc/meminfo"].map(|name| self.0.path().join(name));
        std::fs::write(&draft, format!("MemTotal: 200000 kB\nMemAvailable: {kib} kB\n")).unwrap();
        std::fs::rename(draft, meminfo).unwrap();
    }

    fn options(&self) -> LoadOptions {
        LoadOptions {
            memory: Some(80 << 20),
            context: Some(CONTEXT),
            automatic: Some(Automatic { reserved: 0, most: usize::MAX }),
            memory_probe: MemoryProbe::under(self.0.path()),
            ..LoadOptions::default()
        }
    }
}

fn wait_until(is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < DEADLINE, "the watcher did nothing");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn assert_unchanged(model: &Model, tiny: &Tiny) {
    let found = [false, true].map(|stepwise| logits(model, stepwise, usize::MAX).unwrap());
    assert!(found == expected(tiny));
}

#[test]
fn a_pass_gives_memory_back_before_it_ends() {
    for tiny in Tiny::all() {
        let (system, fault) = (System::with_free(AMPLE_KIB), Arc::new(Mutex::new(Fault::None)));
        let model = load(tiny.open(), &system.options(), &fault).unwrap();
        assert_eq!(model.budget().staging_pages, 0);

        // The call keeps its turn throughout, and a model that is held whole reads nothing. So a
        // read can fail only if weights were evicted between two layers.
        *fault.lock().unwrap() = Fault::Lasting;
        let mut dawdle = || {
            system.set_free(0);
            std::thread::sleep(Duration::from_millis(20));
            Ok(())
        };
        let outcome = model.logits(&[1; CONTEXT], true, &mut |_| {}, &mut dawdle);
        assert!(matches!(outcome, Err(Error::Read { .. })));
        *fault.lock().unwrap() = Fault::None;

        wait_until(|| model.budget().ceiling == 0);
        assert_unchanged(&model, &tiny);
        assert_eq!(model.take_notices().len(), 1);
    }
}

#[test]
fn loading_stops_filling_when_the_memory_has_gone_and_the_model_grows_later() {
    let [_, _, sparse] = &Tiny::all();
    let system = System::with_free(1024);
    let model = Model::load(sparse.open(), &system.options(), &mut || Ok(())).unwrap();
    assert!(model.budget().staging_pages > 0);
    assert_unchanged(&model, sparse);

    system.set_free(AMPLE_KIB);
    wait_until(|| model.budget().ceiling > 60 << 20);
    assert_unchanged(&model, sparse);
}

#[test]
fn a_given_ceiling_ends_the_watch_and_keeps_a_whole_model_whole() {
    let [dense, ..] = &Tiny::all();
    let system = System::with_free(AMPLE_KIB);
    let model = Model::load(dense.open(), &system.options(), &mut || Ok(())).unwrap();
    // Each ceiling is a little less than the model took under the one before.
    let mut memory = 80 << 20;
    while model.budget().holds_embedding {
        memory = model.budget().claimed_bytes - 1;
        model.resize(Some(memory), 0, &mut || Ok(())).unwrap();
    }
    let whole = model.budget().claimed_bytes;
    for ceiling in [whole, whole + 100_000, whole + 1_000_000, memory] {
        model.resize(Some(ceiling), 0, &mut || Ok(())).unwrap();
        assert_eq!(model.budget().staging_pages, 0);
    }
    system.set_free(0);
    assert_unchanged(&model, dense);
    assert_eq!(model.budget().ceiling, memory);
}
