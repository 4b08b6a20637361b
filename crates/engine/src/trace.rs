//! Records when each thread computes and when each read is in flight, as a Chrome trace.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use platform::flash::{Device, Outcome, Transfer};
use platform::lock;
use serde_json::json;

/// Later events are dropped.
const MOST_EVENTS: usize = 200_000;
/// The tracks below this are compute threads. Each read in flight has one above it.
const FIRST_READ_TRACK: usize = 1000;

struct Event {
    name: &'static str,
    track: usize,
    start: Instant,
    length: Duration,
    bytes: usize,
}

#[derive(Clone)]
pub(crate) struct Trace(Arc<Mutex<Vec<Event>>>);

impl Trace {
    pub const BYTES: usize = MOST_EVENTS * size_of::<Event>();

    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Vec::with_capacity(MOST_EVENTS))))
    }

    /// An event on a worker's track, from now until the span is dropped.
    pub fn span(&self, name: &'static str, worker: usize) -> Span<'_> {
        Span { trace: self, name, worker, start: Instant::now() }
    }

    /// A device that records the transfers of `device`. `reader` keeps two devices' tracks apart.
    pub fn watch(&self, device: Box<dyn Device>, reader: usize) -> Box<dyn Device> {
        let first_track = FIRST_READ_TRACK * (1 + reader);
        Box::new(Watched { device, trace: self.clone(), first_track, in_flight: Vec::new() })
    }

    fn record(&self, name: &'static str, track: usize, start: Instant, bytes: usize) {
        let mut events = lock(&self.0);
        if events.len() < MOST_EVENTS {
            events.push(Event { name, track, start, length: start.elapsed(), bytes });
        }
    }

    /// The events since the last call, as JSON.
    pub fn take(&self) -> String {
        let mut events = lock(&self.0);
        let origin = events.iter().map(|event| event.start).min();
        let micros = |time: Duration| time.as_nanos() as f64 / 1000.0;
        let name = |(pid, name)| json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}});
        let names = ["compute", "cluster reads", "bundle reads"].into_iter().enumerate().map(name);
        let spans = events.drain(..).map(|Event { name, track, start, length, bytes }| {
            let (at, args) = (micros(start - origin.unwrap_or(start)), (bytes > 0).then(|| json!({"bytes": bytes})));
            let (pid, tid) = (track / FIRST_READ_TRACK, track % FIRST_READ_TRACK);
            json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": at, "dur": micros(length), "args": args.unwrap_or(json!({}))})
        });
        let lines: Vec<_> = names.chain(spans).map(|event| event.to_string()).collect();
        format!("{{\"traceEvents\": [\n{}\n]}}\n", lines.join(",\n"))
    }
}

pub(crate) struct Span<'a> {
    trace: &'a Trace,
    name: &'static str,
    worker: usize,
    start: Instant,
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        self.trace.record(self.name, self.worker, self.start, 0);
    }
}

/// A read's event runs from its submission until a worker reaps it.
struct Watched {
    device: Box<dyn Device>,
    trace: Trace,
    first_track: usize,
    /// By track: the address that a transfer fills, and its start.
    in_flight: Vec<Option<(usize, Instant)>>,
}

impl Device for Watched {
    fn name(&self) -> &'static str {
        self.device.name()
    }

    fn submit(&mut self, mut transfer: Transfer) {
        let entry = Some((transfer.destination().as_ptr().addr(), Instant::now()));
        match self.in_flight.iter_mut().find(|track| track.is_none()) {
            Some(track) => *track = entry,
            None => self.in_flight.push(entry),
        }
        self.device.submit(transfer);
    }

    fn reap(&mut self, patience: Duration) -> Option<Outcome> {
        let (mut transfer, result) = self.device.reap(patience)?;
        let filled = transfer.destination();
        for (track, entry) in (self.first_track..).zip(&mut self.in_flight) {
            if let Some((_, start)) =
                entry.take_if(|(address, _)| *address == filled.as_ptr().addr())
            {
                self.trace.record("read", track, start, filled.len());
            }
        }
        Some((transfer, result))
    }
}
