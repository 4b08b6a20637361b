//! Finding a GPU.

use std::sync::{Mutex, PoisonError};

use pollster::block_on;
use wgpu::{Backends, DeviceType, Features, InstanceDescriptor, InstanceFlags};

use super::Device;
use crate::{Error, Kind, Layout, Result, Room};

const BACKENDS: Backends = Backends::VULKAN.union(Backends::METAL);

/// The loaded drivers, and the process that loaded them.
struct Drivers {
    instance: wgpu::Instance,
    process: u32,
}

/// Drivers that have an adapter stay loaded, because NVIDIA's stops loading after some dozens of times.
fn all_adapters() -> Vec<wgpu::Adapter> {
    static KEPT: Mutex<Option<Drivers>> = Mutex::new(None);
    let (mut kept, process) =
        (KEPT.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
    // A forked child can neither use nor close its parent's.
    std::mem::forget(kept.take_if(|drivers| drivers.process != process));
    let drivers = kept.take().unwrap_or_else(|| {
        let instance = wgpu::Instance::new(InstanceDescriptor {
            backends: BACKENDS,
            flags: InstanceFlags::empty(),
            ..InstanceDescriptor::new_without_display_handle()
        });
        Drivers { instance, process }
    });
    let adapters = block_on(drivers.instance.enumerate_adapters(BACKENDS));
    *kept = (!adapters.is_empty()).then_some(drivers);
    adapters
}

/// A GPU that can run the shaders.
pub struct Adapter(wgpu::Adapter);

impl Adapter {
    /// The best, of those whose name contains `POWERINFER2_GPU` if that is set. Nothing loads a
    /// driver before this is called.
    pub fn find() -> Result<Self> {
        let all = all_adapters().into_iter().map(Self);
        let usable: Vec<_> = all.filter(Self::is_usable).collect();
        let found: Vec<_> = usable.iter().map(Self::name).collect();
        let wanted = std::env::var_os("POWERINFER2_GPU").unwrap_or_default();
        let wanted = wanted.to_string_lossy().into_owned();
        let matches = |this: &Self| this.name().to_lowercase().contains(&wanted.to_lowercase());
        match usable.into_iter().filter(matches).min_by_key(Self::kind) {
            Some(best) => Ok(best),
            None if found.is_empty() => Err(Error::NoAdapter),
            None => Err(Error::NoSuchAdapter { wanted, found }),
        }
    }

    fn is_usable(&self) -> bool {
        self.0.features().contains(Features::IMMEDIATES)
            && self.0.limits().max_storage_buffers_per_shader_stage >= 6
    }

    /// What its driver calls it.
    pub fn name(&self) -> String {
        self.0.get_info().name
    }

    /// One that does not say is taken to share the RAM.
    pub fn kind(&self) -> Kind {
        match self.0.get_info().device_type {
            DeviceType::DiscreteGpu => Kind::Discrete,
            DeviceType::Cpu => Kind::Software,
            _ => Kind::Integrated,
        }
    }

    fn buffer_limit(&self) -> usize {
        let limits = self.0.limits();
        let bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        bytes.try_into().unwrap_or(usize::MAX)
    }

    /// Allocates `layout`, the `room` of one program, and the transfers of all that are `in_flight`.
    pub fn open(&self, layout: &Layout, room: Room, in_flight: Room) -> Result<Device> {
        let working = [room.inbox, room.fired, room.partials, room.results];
        let limit = self.buffer_limit();
        if let Some(&bytes) = layout.buffers.iter().chain(&working).find(|&&bytes| bytes > limit) {
            return Err(Error::TooLarge { bytes, limit });
        }
        let (device, queue) = block_on(self.0.request_device(&wgpu::DeviceDescriptor {
            required_features: Features::IMMEDIATES,
            required_limits: self.0.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        }))
        .map_err(|error| Error::Refused(error.to_string()))?;
        Device::new(device, queue, &layout.buffers, working, in_flight)
    }
}
