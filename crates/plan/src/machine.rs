//! What each part of a model's work takes on a device, once the cores are known.

use engine::work::{Mass, Workload};

use crate::device::{CoreClass, Device, Gpu};
use crate::model_costs::ModelCosts;
use crate::traffic::Traffic;

/// The parallel phases of a layer in decode: QKV, storing, attending, output, FFN and its sum.
const PHASES: usize = 6;

/// The work that is predicted, in tokens.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// The length of the prompt.
    pub prompt: usize,
    /// The mean position while decoding.
    pub position: usize,
}

impl Turn {
    /// The turn that plans are made for.
    pub const TYPICAL: Self = Self { prompt: 512, position: 192 };

    /// This turn, cut down to fit `context`.
    pub fn within(self, context: usize) -> Self {
        Self { prompt: self.prompt.clamp(1, context), position: self.position.min(context) }
    }
}

/// The seconds of one part of a decode step.
#[derive(Clone, Copy)]
pub(crate) struct Stage {
    /// The CPU's time if only arithmetic counted.
    pub compute: f64,
    /// The CPU's time if only memory bandwidth counted.
    pub memory: f64,
    /// What the CPU then waits for the GPU.
    pub gpu: f64,
}

impl Stage {
    pub fn seconds(self) -> f64 {
        self.compute.max(self.memory) + self.gpu
    }
}

/// The seconds that some compute threads take together.
pub(crate) struct Team {
    pub threads: f64,
    pub head: Stage,
    pub attention: Stage,
    pub ffn: Stage,
    /// Attention, for each token of a batch.
    pub prefill_attention: f64,
    /// The FFN, for each token of a batch.
    pub prefill_ffn: f64,
    /// For each byte from memory.
    pub streaming: f64,
    /// For each byte's checksum.
    pub checking: f64,
    /// For each second that one core takes to issue reads. 0 with an I/O core.
    pub issuing: f64,
    /// What the disk loses in each second that the threads compute.
    pub crowding: f64,
}

/// Reading one cluster. The times are for all of its requests together.
#[derive(Clone, Copy)]
pub(crate) struct ClusterRead {
    pub requests: f64,
    /// The disk's seconds, with a full queue.
    pub disk: f64,
    /// The issuing core's seconds.
    pub cpu: f64,
    /// The further seconds on an idle disk.
    pub idle: f64,
}

/// One model on some cores of one device.
pub(crate) struct Machine<'a> {
    pub model: &'a ModelCosts,
    pub device: &'a Device,
    /// At least one, the fastest first.
    pub cores: &'a [usize],
    pub turn: Turn,
    pub traffic: Traffic,
    /// The size of the average cluster.
    pub cluster_bytes: f64,
}

impl<'a> Machine<'a> {
    pub fn new(model: &'a ModelCosts, device: &'a Device, cores: &'a [usize], turn: Turn) -> Self {
        let cluster_bytes = match model.needs.clusters {
            0 => model.needs.page_bytes as f64,
            clusters => model.work.stored_bytes / clusters as f64,
        };
        let (turn, traffic) = (turn.within(model.context), Traffic::new(&model.work));
        Self { model, device, cores, turn, traffic, cluster_bytes }
    }

    /// The cores that are left for compute, the fastest first. A lone core has to do both jobs.
    pub fn compute_cores(&self, io_core: Option<usize>) -> Vec<usize> {
        let is_free = |&core: &usize| Some(core) != io_core || self.cores.len() == 1;
        self.cores.iter().copied().filter(is_free).collect()
    }

    /// The class of the core that issues reads.
    pub fn issuer(&self, io_core: Option<usize>) -> &'a CoreClass {
        self.device.class_of(io_core.unwrap_or(self.cores[0]))
    }

    pub fn team(&self, io_core: Option<usize>, threads: usize) -> Team {
        let (Self { device, turn, .. }, work) = (self, &self.model.work);
        let mut cores = self.compute_cores(io_core);
        cores.truncate(threads);
        let rates = device.rates(&cores);
        let gemv = |mass: &Mass| mass.gemv_effort(&device.kernels) / rates.gemv;
        let gemm = |mass: &Mass| mass.gemm_effort(&device.kernels) / rates.gemm;
        let stage = |masses: &[Mass], compute: f64, memory: f64| Stage {
            compute: compute + masses.iter().map(gemv).sum::<f64>(),
            memory: memory + masses.iter().map(|mass| mass.bytes).sum::<f64>() / rates.stream,
            gpu: 0.0,
        };
        // The sweep of the KV cache has its own bottleneck, whichever the matrices' is.
        let state = work.state.at(turn.position);
        let sweep = (state.products / rates.attention).max(state.bytes / rates.stream)
            + (PHASES * work.layers) as f64 * rates.phase_seconds;
        let rows = work.row_bytes() / rates.rows;
        let is_crowded = threads + usize::from(io_core.is_some()) >= device.most_threads();
        let mut team = Team {
            threads: rates.threads as f64,
            head: stage(&[work.head], 0.0, 0.0),
            attention: stage(&[work.projections, work.narrow], sweep, sweep),
            ffn: stage(
                &[work.dense, work.widen],
                gemv(&work.picked_gates) + gemv(&work.fired),
                rows + 2.0 * work.output_bytes / rates.stream,
            ),
            prefill_attention: gemm(&work.projections)
                + work.state.at(turn.prompt / 2).products / rates.attention,
            prefill_ffn: gemm(&work.dense) + gemm(&work.all_gates) + work.fired.bytes / rates.rows,
            streaming: 1.0 / rates.stream,
            checking: 1.0 / rates.checksum,
            issuing: if io_core.is_none() { self.issuer(None).gemv / rates.gemv } else { 0.0 },
            crowding: if is_crowded { device.contention } else { 0.0 },
        };
        if let Some(gpu) = device.gpu.as_ref().filter(|_| self.model.needs.gpu_bytes() > 0) {
            self.add_waits_for(gpu, &mut team);
        }
        team
    }

    /// The threads wait for the GPU's matrices, and for its share of an FFN if it lags.
    fn add_waits_for(&self, gpu: &Gpu, team: &mut Team) {
        let (on_cpu, on_gpu) = (&self.model.work, &self.model.gpu_work);
        let serial =
            |syncs: usize, bytes: f64| syncs as f64 * gpu.sync_seconds + bytes / gpu.stream;
        let lag = |cpu_seconds: f64, gpu_seconds: f64, sync: f64| -> f64 {
            let layers = by_layer(cpu_seconds, on_cpu).zip(by_layer(gpu_seconds, on_gpu));
            layers.filter(|&(_, gpu)| gpu > 0.0).map(|(cpu, gpu)| (gpu + sync - cpu).max(0.0)).sum()
        };
        let decode_ffn = on_gpu.dense.bytes / gpu.stream + on_gpu.row_bytes() / gpu.rows;
        let prefill_ffn = on_gpu.dense.weights / gpu.gemm
            + (on_gpu.all_gates.bytes + on_gpu.fired.bytes) / gpu.rows;
        team.head.gpu = serial(usize::from(on_gpu.head.bytes > 0.0), on_gpu.head.bytes);
        team.attention.gpu = serial(
            2 * on_gpu.attention_layers + on_gpu.predictor_layers,
            on_gpu.projections.bytes + on_gpu.narrow.bytes + on_gpu.widen.bytes,
        );
        team.ffn.gpu = lag(team.ffn.seconds(), decode_ffn, gpu.sync_seconds);
        team.prefill_attention += on_gpu.projections.weights / gpu.gemm;
        team.prefill_ffn += lag(team.prefill_ffn, prefill_ffn, 0.0);
    }

    /// `request` is the size that a cluster is split into, if it is.
    pub fn cluster_read(&self, io_core: Option<usize>, request: Option<usize>) -> ClusterRead {
        let requests = request.map_or(1.0, |bytes| (self.cluster_bytes / bytes as f64).ceil());
        let each = self.issuer(io_core).read(self.cluster_bytes / requests);
        ClusterRead {
            requests,
            disk: requests * each.seconds(),
            cpu: requests * each.cpu_seconds,
            idle: requests * (each.latency_seconds - each.seconds()).max(0.0),
        }
    }
}

/// Spreads `seconds` over the layers' FFNs.
fn by_layer(seconds: f64, work: &Workload) -> impl Iterator<Item = f64> {
    let total: f64 = work.layer_bytes.iter().sum();
    work.layer_bytes
        .iter()
        .map(move |bytes| if total > 0.0 { seconds * bytes / total } else { 0.0 })
}
