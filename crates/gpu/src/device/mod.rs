//! Running programs through wgpu.

mod adapter;
mod shaders;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use wgpu::{Buffer, BufferUsages, MapMode};

pub use self::adapter::Adapter;
use self::shaders::Shaders;
use crate::{Error, Place, Program, Result};

/// Drivers reset a GPU that hangs long before this. It ends the wait where one does not.
const PATIENCE: Duration = Duration::from_secs(300);
/// Written weights wait in the host's memory until they are submitted.
const UNSENT_BYTES: usize = 2 << 20;
/// The count of firings comes back before the results, in a whole quad.
const HEAD: u64 = 16;

/// A GPU with its buffers. After an error, every call gives that error again.
pub struct Device {
    device: wgpu::Device,
    queue: wgpu::Queue,
    failure: Arc<OnceLock<Error>>,
    shaders: Shaders,
    most_workgroups: usize,
    weights: Vec<Buffer>,
    inbox: Buffer,
    results: Buffer,
    firings: Buffer,
    /// The host reads results here, once so many bytes of them have landed.
    outbox: Buffer,
    expected: u64,
    unsent: usize,
}

impl Device {
    fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        weights: &[usize],
        working: [usize; 4],
        results: usize,
    ) -> Result<Self> {
        let failure = watch(&device);
        let allocate = |bytes: usize, usage| {
            let (size, usage) = (HEAD.max(bytes as u64), usage | BufferUsages::COPY_DST);
            let descriptor =
                &wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
            device.create_buffer(descriptor)
        };
        let storage = |bytes| allocate(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        let weights: Vec<_> = weights.iter().copied().map(storage).collect();
        let (working, firings) = (working.map(storage), storage(0));
        let (shaders, [inbox, .., own]) =
            (Shaders::new(&device, &weights, &working, &firings), working);
        let this = Self {
            outbox: allocate(HEAD as usize + results, BufferUsages::MAP_READ),
            most_workgroups: device.limits().max_compute_workgroups_per_dimension as usize,
            results: own,
            expected: 0,
            unsent: 0,
            device,
            queue,
            failure,
            shaders,
            weights,
            inbox,
            firings,
        };
        this.check().map(|()| this)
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

    /// Gives up on the results of what has been submitted.
    pub fn forget(&mut self) {
        self.expected = 0;
    }

    /// Starts `program`, and returns without waiting for it.
    pub fn submit(&mut self, program: &mut Program) -> Result<()> {
        self.check()?;
        self.queue.write_buffer(&self.inbox, 0, program.finish());
        let mut encoder = self.device.create_command_encoder(&Default::default());
        if self.expected == 0 {
            encoder.clear_buffer(&self.firings, 0, None);
        }
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for dispatch in program.dispatches(self.most_workgroups) {
            self.shaders.record(&mut pass, dispatch);
        }
        drop(pass);
        let bytes = program.result_bytes() as u64;
        encoder.copy_buffer_to_buffer(&self.firings, 0, &self.outbox, 0, HEAD);
        encoder.copy_buffer_to_buffer(&self.results, 0, &self.outbox, HEAD + self.expected, bytes);
        self.expected += bytes;
        self.queue.submit([encoder.finish()]);
        self.check()
    }

    /// Waits for the submitted programs, and passes their outputs to `read`, one after another.
    /// It returns the number of neurons that fired in them.
    pub fn collect(&mut self, read: impl FnOnce(&[f32])) -> Result<u32> {
        self.check()?;
        let landed = ..HEAD + std::mem::take(&mut self.expected);
        self.outbox.map_async(MapMode::Read, landed, drop);
        self.wait()?;
        let bytes = self.outbox.get_mapped_range(landed).map_err(|error| self.fail(error))?;
        let (firings, results) = bytes.split_at(HEAD as usize);
        read(bytemuck::cast_slice(results));
        let firings = bytemuck::cast_slice(firings)[0];
        drop(bytes);
        self.outbox.unmap();
        Ok(firings)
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
