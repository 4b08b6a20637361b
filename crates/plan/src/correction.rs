//! Corrects a device's profile by the speeds that one model has reached on it.
//!
//! The probe takes seconds and uses made-up weights, so it misses a real model's formats, a phone
//! that throttles, and a disk that slows down under a long load. A run shows two things: how long the
//! threads were busy, and how long they waited. Those give a factor for compute and one for flash.

use std::time::Duration;

use engine::Pace;
use serde::{Deserialize, Serialize};

use crate::device::Device;
use crate::error::{Result, require};
use crate::limits::Limits;
use crate::machine::Turn;
use crate::model_costs::{ModelCosts, ModelFacts};
use crate::plan::Plan;
use crate::planner::forecast_plan;
use crate::record::Record;

/// The median of so many runs counts, so that in time one beside a busy program does not.
const MOST_RUNS: usize = 5;
/// A shorter run is mostly warming up.
const LEAST_STEPS: usize = 24;
const LEAST_TIME: Duration = Duration::from_millis(500);
/// A run says nothing about the disk unless it waits, or is expected to, for this share of its time.
const LEAST_WAITING: f64 = 0.1;
/// No factor goes beyond this, or below its inverse.
const LARGEST_FACTOR: f64 = 4.0;

/// The last few runs of one model on one device, the oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunHistory {
    runs: Vec<Run>,
}

/// The mean decode step of one load of a model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    plan: Plan,
    position: usize,
    seconds: f64,
    /// The part of `seconds` for which compute waited for flash.
    waiting_seconds: f64,
}

/// How many times as long things take as the profile says.
#[derive(Clone, Copy, Debug)]
struct Slowdown {
    compute: f64,
    /// `None` if that is not known.
    flash: Option<f64>,
}

impl RunHistory {
    /// Adds a run of `plan`, and returns true, unless the run was too short to tell anything.
    pub fn add(&mut self, plan: Plan, pace: Pace) -> bool {
        if pace.steps < LEAST_STEPS || pace.time < LEAST_TIME {
            return false;
        }
        let mean = |total: Duration| total.as_secs_f64() / pace.steps as f64;
        self.runs.drain(..self.runs.len().saturating_sub(MOST_RUNS - 1));
        self.runs.push(Run {
            plan,
            position: pace.positions / pace.steps,
            seconds: mean(pace.time),
            waiting_seconds: mean(pace.waited.min(pace.time)),
        });
        true
    }

    /// The number of runs.
    pub fn count(&self) -> usize {
        self.runs.len()
    }

    /// The device on which the cost model would have predicted the runs. Each is judged against the
    /// profile as it was measured, so corrections do not compound. One that does not fit the model
    /// or the device is left out.
    pub fn correct(&self, facts: &ModelFacts, device: &Device) -> Device {
        let costs_alike = |a: &Run, b: &Run| {
            let key = |plan: &Plan| (plan.context, plan.kv, plan.predictors);
            key(&a.plan) == key(&b.plan)
        };
        let mut slowdowns = Vec::new();
        for runs in self.runs.chunk_by(costs_alike) {
            if let Ok(model) = costs_under(&runs[0].plan, facts, device) {
                slowdowns.extend(runs.iter().flat_map(|run| run.slowdown(&model, device)));
            }
        }
        let compute = median(slowdowns.iter().map(|slowdown| slowdown.compute)).unwrap_or(1.0);
        let flash = median(slowdowns.iter().filter_map(|slowdown| slowdown.flash));
        Slowdown { compute, flash }.apply(device)
    }
}

impl Record for RunHistory {
    fn validate(&self) -> Result<()> {
        require(self.runs.len() <= MOST_RUNS, "it has too many runs")?;
        self.runs.iter().try_for_each(|run| run.plan.validate())
    }
}

fn costs_under(plan: &Plan, facts: &ModelFacts, device: &Device) -> Result<ModelCosts> {
    let limits = Limits {
        memory: Some(usize::MAX / 2),
        context: Some(plan.context),
        kv: plan.kv,
        exact: !plan.predictors,
        ..Limits::default()
    };
    ModelCosts::new(facts.clone(), &limits, device.most_threads())
}

impl Run {
    fn slowdown(&self, model: &ModelCosts, device: &Device) -> Result<Slowdown> {
        let turn = Turn { position: self.position, ..Turn::TYPICAL };
        let forecast = |slowdown: Slowdown| {
            forecast_plan(&self.plan, &self.plan.decode_cores, model, &slowdown.apply(device), turn)
        };
        let only_compute = |compute| Slowdown { compute, flash: None };
        let busy = |compute| Ok(forecast(only_compute(compute))?.busy);
        let compute = factor_for(self.seconds - self.waiting_seconds, busy)?;
        let expected = forecast(only_compute(compute))?;
        let waiting = self.waiting_seconds.max(expected.decode - expected.busy);
        if self.plan.staging_bytes == 0 || waiting < LEAST_WAITING * self.seconds {
            return Ok(only_compute(compute));
        }
        let both = |flash| Slowdown { compute, flash: Some(flash) };
        factor_for(self.seconds, |flash| Ok(forecast(both(flash))?.decode)).map(both)
    }
}

/// The factor at which `seconds`, which never falls as the factor grows, comes to `measured`.
fn factor_for(measured: f64, seconds: impl Fn(f64) -> Result<f64>) -> Result<f64> {
    let (mut low, mut high) = (LARGEST_FACTOR.recip(), LARGEST_FACTOR);
    while high > 1.005 * low {
        let middle = (low * high).sqrt();
        (low, high) = if seconds(middle)? < measured { (middle, high) } else { (low, middle) };
    }
    Ok((low * high).sqrt())
}

/// Of an even number of factors, it is the geometric mean of the middle two.
fn median(factors: impl Iterator<Item = f64>) -> Option<f64> {
    let mut sorted = Vec::from_iter(factors);
    sorted.sort_by(f64::total_cmp);
    let upper = sorted.get(sorted.len() / 2)?;
    Some((upper * sorted[(sorted.len() - 1) / 2]).sqrt())
}

impl Slowdown {
    /// GEMM's rate stays as it was measured, because a decode step has no GEMM.
    fn apply(self, device: &Device) -> Device {
        let (compute, flash, mut device) =
            (self.compute, self.flash.unwrap_or(1.0), device.clone());
        for class in &mut device.classes {
            let rates = [
                &mut class.gemv,
                &mut class.attention,
                &mut class.stream,
                &mut class.rows,
                &mut class.checksum,
            ];
            rates.into_iter().for_each(|rate| *rate /= compute);
            for reads in &mut class.reads {
                reads.cpu_seconds *= compute;
                reads.bandwidth /= flash;
                reads.latency_seconds *= flash;
            }
        }
        for set in &mut device.sets {
            set.stream /= compute;
            set.phase_seconds *= compute;
        }
        device
    }
}
