//! Running programs through wgpu.

mod adapter;
mod shaders;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use wgpu::{Buffer, BufferUsages, CommandEncoder, MapMode};

pub use self::adapter::Adapter;
use self::shaders::Shaders;
use crate::{Error, Place, Program, Result, Room};

/// Drivers reset a GPU that hangs long before this. It ends the wait where one does not.
const PATIENCE: Duration = Duration::from_secs(300);
/// Written weights wait in the host's memory until they are submitted.
const UNSENT_BYTES: usize = 2 << 20;
/// The count of firings comes back before the results, in a whole quad.
const HEAD: u64 = 16;

/// The programs since the last results were collected.
#[derive(Default)]
struct Batch {
    /// The recorded copies and dispatches of the added programs. `None` once they are submitted.
    commands: Option<CommandEncoder>,
    is_submitted: bool,
    upload_bytes: u64,
    result_bytes: u64,
}

/// A GPU with its buffers. After an error, every call gives that error again.
pub struct Device {
    device: wgpu::Device,
    queue: wgpu::Queue,
    failure: Arc<OnceLock<Error>>,
    shaders: Shaders,
    most_workgroups: usize,
    weights: Vec<Buffer>,
    /// The host writes the programs here, one after another, and each is copied to the `inbox` in
    /// its turn. It is mapped except from a submission until its results are collected.
    upload: Buffer,
    inbox: Buffer,
    results: Buffer,
    /// The running count of the neurons that have fired. It is never cleared.
    firings: Buffer,
    collected_firings: u32,
    /// The host reads the count of firings here, and then the results of one program after another.
    outbox: Buffer,
    batch: Batch,
    unsent: usize,
}

impl Device {
    fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        weights: &[usize],
        working: [usize; 4],
        in_flight: Room,
    ) -> Result<Self> {
        let failure = watch(&device);
        let allocate = |bytes: usize, usage: BufferUsages| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: HEAD.max(bytes as u64),
                usage,
                mapped_at_creation: false,
            })
        };
        let both_ways = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let storage = |bytes| allocate(bytes, BufferUsages::STORAGE | both_ways);
        let weights: Vec<_> = weights.iter().copied().map(storage).collect();
        let (working, firings) = (working.map(storage), storage(0));
        let (shaders, [inbox, .., own]) =
            (Shaders::new(&device, &weights, &working, &firings), working);
        let this = Self {
            upload: allocate(in_flight.inbox, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC),
            outbox: allocate(
                HEAD as usize + in_flight.results,
                BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            ),
            most_workgroups: device.limits().max_compute_workgroups_per_dimension as usize,
            results: own,
            collected_firings: 0,
            batch: Batch::default(),
            unsent: 0,
            device,
            queue,
            failure,
            shaders,
            weights,
            inbox,
            firings,
        };
        this.check()?;
        this.upload.map_async(MapMode::Write, .., drop);
        this.wait().map(|()| this)
    }

    /// Stores some weights.
    pub fn write(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        self.queue.write_buffer(&self.weights[place.buffer], place.offset as u64, bytes);
        self.unsent += bytes.len();
        if self.unsent >= UNSENT_BYTES {
            self.unsent = 0;
            self.queue.submit([]);
            return self.wait();
        }
        self.check()
    }

    /// Gives up on the programs that have not been collected.
    pub fn forget(&mut self) -> Result<()> {
        if self.batch.is_submitted {
            self.collect(|_| {})?;
        }
        self.batch = Batch::default();
        Ok(())
    }

    /// Adds `program` to the next submission.
    pub fn add(&mut self, program: &mut Program) -> Result<()> {
        self.check()?;
        let (contents, start) = (program.finish(), self.batch.upload_bytes);
        let inbox_bytes = contents.len() as u64;
        let place = self.upload.get_mapped_range_mut(start..start + inbox_bytes);
        place.map_err(|error| self.fail(error))?.copy_from_slice(contents);

        let begin = || self.device.create_command_encoder(&Default::default());
        let commands = self.batch.commands.get_or_insert_with(begin);
        commands.copy_buffer_to_buffer(&self.upload, start, &self.inbox, 0, inbox_bytes);
        let mut pass = commands.begin_compute_pass(&Default::default());
        for dispatch in program.dispatches(self.most_workgroups) {
            self.shaders.record(&mut pass, dispatch);
        }
        drop(pass);
        if program.has_neurons() {
            commands.copy_buffer_to_buffer(&self.firings, 0, &self.outbox, 0, HEAD);
        }
        let (bytes, landing) = (program.result_bytes() as u64, HEAD + self.batch.result_bytes);
        commands.copy_buffer_to_buffer(&self.results, 0, &self.outbox, landing, bytes);
        self.batch.upload_bytes += inbox_bytes;
        self.batch.result_bytes += bytes;
        Ok(())
    }

    /// Starts the programs that were added, and returns without waiting for them. The next call must
    /// be [`Self::collect`] or [`Self::forget`].
    pub fn submit(&mut self) -> Result<()> {
        self.check()?;
        self.upload.unmap();
        self.queue.submit(self.batch.commands.take().map(CommandEncoder::finish));
        self.batch.is_submitted = true;
        self.check()
    }

    /// Waits for the submitted programs, and passes their outputs to `read`, one after another.
    /// It returns the number of neurons that fired in them.
    pub fn collect(&mut self, read: impl FnOnce(&[f32])) -> Result<u32> {
        self.check()?;
        let landed = ..HEAD + std::mem::take(&mut self.batch).result_bytes;
        self.outbox.map_async(MapMode::Read, landed, drop);
        self.upload.map_async(MapMode::Write, .., drop);
        self.wait()?;
        let bytes = self.outbox.get_mapped_range(landed).map_err(|error| self.fail(error))?;
        let (firings, results) = bytes.split_at(HEAD as usize);
        let firings: u32 = bytemuck::cast_slice(firings)[0];
        read(bytemuck::cast_slice(results));
        drop(bytes);
        self.outbox.unmap();
        Ok(firings.wrapping_sub(std::mem::replace(&mut self.collected_firings, firings)))
    }

    fn wait(&self) -> Result<()> {
        // wgpu's own `poll` panics if the device is lost.
        let core = self.device.as_core().expect("the backends are native");
        let until = wgpu::wgt::PollType::Wait { submission_index: None, timeout: Some(PATIENCE) };
        core.poll(until).map_err(|error| self.fail(error))?;
        self.check()
    }

    fn fail(&self, cause: impl ToString) -> Error {
        self.failure.get_or_init(|| Error::Lost(cause.to_string())).clone()
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// Where the device's first error will be. Left to itself, wgpu would panic.
fn watch(device: &wgpu::Device) -> Arc<OnceLock<Error>> {
    let failure = Arc::new(OnceLock::new());
    let (on_error, on_loss) = (Arc::clone(&failure), Arc::clone(&failure));
    device.on_uncaptured_error(Arc::new(move |error| {
        on_error.get_or_init(|| match error {
            wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory,
            other => Error::Lost(other.to_string()),
        });
    }));
    device.set_device_lost_callback(move |_, cause| {
        on_loss.get_or_init(|| Error::Lost(cause));
    });
    failure
}
