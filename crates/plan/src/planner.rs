//! From a model, a device and the user's limits to the best plan.

use std::sync::Arc;

use crate::choices::Choices;
use crate::cost::{Forecast, forecast, formula};
use crate::device::Device;
use crate::error::{Result, require};
use crate::limits::Limits;
use crate::machine::{Machine, Turn};
use crate::model_costs::ModelCosts;
use crate::plan::Plan;
use crate::solver::{Optimizer, Problem, Score};

/// A plan is outdated once its decode speed is expected to differ by this share from what it says.
const MATERIAL_CHANGE: f64 = 0.05;

/// Predicted tokens a second.
#[derive(Clone, Copy, Debug)]
pub struct Speeds {
    /// While a prompt is computed.
    pub prefill: f64,
    /// While an answer is generated.
    pub decode: f64,
}

/// The cost model of one model on one device, within some limits.
pub struct Planner {
    model: Arc<ModelCosts>,
    device: Device,
    limits: Limits,
    /// The allowed cores, the fastest first.
    cores: Vec<usize>,
    choices: Choices,
    problem: Problem,
}

impl Planner {
    /// Refuses limits that leave none of the device's cores.
    pub fn new(model: Arc<ModelCosts>, device: Device, limits: Limits) -> Result<Self> {
        let cores = limits.allowed(device.cores());
        require(!cores.is_empty(), format!("`cores` names no core of {}", device.name))?;
        let choices = Choices::new(&model, &device, &cores, &limits);
        let problem = Problem {
            formula: formula(&Machine::new(&model, &device, &cores, Turn::TYPICAL), &choices),
            entangled: choices.entangled(),
            ample_memory: model.ample(),
        };
        Ok(Self { model, device, limits, cores, choices, problem })
    }

    /// The fastest plan within the limits or, given a speed and no memory, the smallest.
    /// `None` if the speed cannot be reached.
    pub fn plan(&self, optimizer: &mut dyn Optimizer) -> Result<Option<Plan>> {
        let seconds = self.limits.min_speed.map_or(f64::INFINITY, f64::recip);
        let wanted = match (self.limits.memory, self.limits.min_speed) {
            (Some(_), _) => None,
            (None, Some(speed)) => self.least_memory(speed, optimizer)?,
            (None, None) => Some(self.model.ample()),
        };
        let memory = wanted.unwrap_or(usize::MAX).min(self.model.ceiling);
        let picks = self.problem.fastest(memory, seconds, optimizer)?;
        Ok(picks.map(|picks| self.plan_of(&self.choices.only(&picks), memory)))
    }

    /// The fewest whole MiB, in bytes, that decode `speed` tokens a second, whatever the ceiling.
    pub fn least_memory(&self, speed: f64, optimizer: &mut dyn Optimizer) -> Result<Option<usize>> {
        self.problem.least_memory(speed.recip(), optimizer)
    }

    /// The decode speed of the plan that `memory` would get. 0 if the model does not fit.
    pub fn speed_at(&self, memory: usize) -> f64 {
        self.decode_speed(memory, Score::Objective)
    }

    /// The highest decode speed that `memory` allows, at any cost to prefill.
    pub fn top_speed(&self, memory: usize) -> f64 {
        self.decode_speed(memory, Score::Decode)
    }

    fn decode_speed(&self, memory: usize, score: Score) -> f64 {
        self.problem.goal(memory, f64::INFINITY, score).best().map_or(0.0, |picks| {
            forecast(&self.machine(), &self.choices.only(&picks), memory).decode.recip()
        })
    }

    /// The speeds of any plan, even an edited one, on any turn.
    pub fn predict(&self, plan: &Plan, turn: Turn) -> Result<Speeds> {
        let on = |cores| forecast_plan(plan, cores, &self.model, &self.device, turn);
        let (prefill, decode) = (on(&plan.prefill_cores)?.prefill, on(&plan.decode_cores)?.decode);
        Ok(Speeds { prefill: prefill.recip(), decode: decode.recip() })
    }

    /// Whether the experts' usage or the device's corrections have moved so far since `plan` was
    /// made, that it should be made again.
    pub fn has_outgrown(&self, plan: &Plan) -> bool {
        let is_near =
            |speeds: Speeds| (speeds.decode / plan.tokens_per_second - 1.0).abs() < MATERIAL_CHANGE;
        !self.predict(plan, Turn::TYPICAL).is_ok_and(is_near)
    }

    fn machine(&self) -> Machine<'_> {
        Machine::new(&self.model, &self.device, &self.cores, Turn::TYPICAL)
    }

    fn plan_of(&self, settled: &Choices, memory: usize) -> Plan {
        let (ModelCosts { facts, needs, context, .. }, machine) = (&*self.model, self.machine());
        let Forecast { decode, prefill, bottleneck, .. } = forecast(&machine, settled, memory);
        let (io_core, staging_bytes) =
            (settled.io_core.options[0], settled.staging_bytes.options[0]);
        let reads_bundles = staging_bytes > 0 && needs.predicts();
        // Threads may use any core that is as good as their last, so that two models can coexist.
        let cores_for = |threads: usize| {
            let mut cores = machine.compute_cores(io_core);
            let slowest = self.device.class_of(cores[threads.min(cores.len()) - 1]);
            let last = cores.iter().rposition(|core| slowest.cores.contains(core));
            cores.truncate(last.map_or(threads, |last| last + 1));
            cores.sort_unstable();
            cores
        };
        Plan {
            model: facts.outline.header.source.name.clone(),
            weights: facts.outline.header.source.weights.clone(),
            model_checksum: facts.checksum.map(u64::from),
            predictors: needs.predicts(),
            draft: facts.draft_label(),
            device: self.device.name.clone(),
            memory,
            context: *context,
            kv: self.limits.kv,
            prefill_threads: settled.prefill_threads.options[0],
            prefill_cores: cores_for(settled.prefill_threads.options[0]),
            decode_threads: settled.decode_threads.options[0],
            decode_cores: cores_for(settled.decode_threads.options[0]),
            io_core,
            prefill_chunk: settled.prefill_chunk.options[0],
            staging_bytes,
            cold_bytes: if reads_bundles { settled.cold_bytes.options[0] } else { 0 },
            cluster_request_bytes: settled.cluster_request_bytes.options[0],
            bundle_request_bytes: reads_bundles.then(|| settled.bundle_request_bytes.options[0]),
            bundle_reads: settled.bundle_reads.options[0],
            tokens_per_second: decode.recip(),
            prefill_tokens_per_second: prefill.recip(),
            bottleneck,
            includes_request_room: true,
            gpu: self.limits.gpu.clone(),
        }
    }
}

/// What any plan is expected to do in the phase that has `phase_cores`.
pub(crate) fn forecast_plan(
    plan: &Plan,
    phase_cores: &[usize],
    model: &ModelCosts,
    device: &Device,
    turn: Turn,
) -> Result<Forecast> {
    let mut cores = device.cores();
    cores.retain(|&core| phase_cores.contains(&core) || plan.io_core == Some(core));
    require(!cores.is_empty(), format!("the plan uses no core of {}", device.name))?;
    let mut settled = Choices::new(model, device, &cores, &Limits::default());
    settled.settle_as(plan, model);
    Ok(forecast(&Machine::new(model, device, &cores, turn), &settled, plan.memory))
}
