//! The compiled shaders, and the buffers that each stage reads and writes.

use wgpu::{BindGroup, BindGroupLayout, Buffer, ComputePass, ComputePipeline};

use crate::program::{Dispatch, Stage};

const SOURCE: &str = concat!(
    include_str!("../shaders/jobs.wgsl"),
    include_str!("../shaders/formats.wgsl"),
    include_str!("../shaders/dense.wgsl"),
    include_str!("../shaders/bundles.wgsl"),
    include_str!("../shaders/merge.wgsl"),
);

pub(super) struct Shaders {
    /// For each [`Stage`], in order.
    stages: [(ComputePipeline, BindGroup); Stage::Merge as usize + 1],
    weights: Vec<BindGroup>,
}

impl Shaders {
    pub fn new(
        device: &wgpu::Device,
        weights: &[Buffer],
        [inbox, fired, partials, results]: &[Buffer; 4],
        firings: &Buffer,
    ) -> Self {
        let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(SOURCE.into()),
        });
        let (stored, working) = (bindings(device, 1, 0), bindings(device, 3, 2));
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&stored), Some(&working)],
            immediate_size: size_of::<u32>() as u32,
        });
        let compile = |name| {
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(name),
                layout: Some(&layout),
                module: &module,
                entry_point: Some(name),
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
        };
        let between = |source, sink| bind(device, &working, &[inbox, inbox, source, sink, firings]);
        let project = compile("project");
        Self {
            stages: [
                (project.clone(), between(inbox, results)),
                (compile("fire"), between(inbox, fired)),
                (compile("fire_rows"), between(inbox, fired)),
                (project, between(fired, partials)),
                (compile("add_rows"), between(fired, partials)),
                (compile("merge"), between(partials, results)),
            ],
            weights: weights.iter().map(|buffer| bind(device, &stored, &[buffer])).collect(),
        }
    }

    pub fn record(&self, pass: &mut ComputePass, dispatch: Dispatch) {
        let ((pipeline, buffers), [x, y, z]) =
            (&self.stages[dispatch.stage as usize], dispatch.workgroups);
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &self.weights[dispatch.buffer], &[]);
        pass.set_bind_group(1, buffers, &[]);
        pass.set_immediates(0, &dispatch.first_job.to_le_bytes());
        pass.dispatch_workgroups(x, y, z);
    }
}

/// So many buffers that are only read, and then so many that are written.
fn bindings(device: &wgpu::Device, read: u32, written: u32) -> BindGroupLayout {
    let entry = |binding| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: binding < read },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries = &Vec::from_iter((0..read + written).map(entry));
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries })
}

fn bind(device: &wgpu::Device, layout: &BindGroupLayout, buffers: &[&Buffer]) -> BindGroup {
    let entries = (0..).zip(buffers).map(|(binding, buffer)| wgpu::BindGroupEntry {
        binding,
        resource: buffer.as_entire_binding(),
    });
    let entries = &Vec::from_iter(entries);
    device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
}
