//! The cost model: the time of a token, as the engine overlaps its compute and its reads.

use engine::BundleReads;
use engine::work::Foresight;

use crate::choices::Choices;
use crate::formula::{Builder, Choice, Cost, Formula, Operand};
use crate::machine::{ClusterRead, Machine, Stage, Team};
use crate::plan::Bottleneck;
use crate::traffic::BundleCurves;

/// Far less than any real difference, and far more than the rounding of one.
const TIE_SECONDS: f64 = 1e-7;
/// The share of a layer's experts that are not guessed from the residual a layer earlier.
const UNGUESSED: f64 = 0.2;

/// The costs of every combination of `choices`, with the memory left open.
pub(crate) fn formula(machine: &Machine, choices: &Choices) -> Formula {
    let builder = Builder::default();
    let model = CostModel::new(machine, choices, &builder, builder.memory());
    // From here on an option of `io_core` is named by its position, so that `decodes` is shared.
    let io_cores = &choices.io_core.options;
    let io_core = positions(choices.io_core.index, io_cores.len());
    let decodes = Vec::from_iter(io_cores.iter().map(|&core| model.decode(core)));
    // A turn is taken to have as many prompt tokens as answer tokens.
    let mut objective = builder.pick(&io_core, |at| decodes[at] + model.prefill(io_cores[at]));
    let option_counts = choices.option_counts();
    for (index, &count) in option_counts.iter().enumerate() {
        objective =
            objective + builder.pick(&positions(index, count), |at| at as f64) * TIE_SECONDS;
    }
    Formula {
        decode: builder.pick(&io_core, |at| decodes[at]).operand,
        objective: objective.operand,
        excesses: model.excesses,
        option_counts,
        nodes: builder.take_nodes(),
    }
}

/// The memory that holds every cluster. If the GPU has them all, a page stands in as the unit.
fn ffn_bytes(machine: &Machine) -> f64 {
    machine.model.needs.cluster_bytes.max(machine.model.needs.page_bytes) as f64
}

fn positions(index: usize, count: usize) -> Choice<usize> {
    Choice { index, options: (0..count).collect() }
}

/// What one plan is expected to do.
pub(crate) struct Forecast {
    /// Seconds for each generated token.
    pub decode: f64,
    /// Seconds for each token of a prompt.
    pub prefill: f64,
    /// The part of `decode` in which the threads do not wait for flash.
    pub busy: f64,
    pub bottleneck: Bottleneck,
}

/// Each of the `settled` choices has one option.
pub(crate) fn forecast(machine: &Machine, settled: &Choices, memory: usize) -> Forecast {
    let builder = Builder::default();
    let model = CostModel::new(machine, settled, &builder, builder.cost(memory as f64));
    let io_core = settled.io_core.options[0];
    let team = machine.team(io_core, settled.decode_threads.options[0]);
    let total = |part: fn(Stage) -> f64| part(team.head) + part(team.attention) + part(team.ffn);
    let Step { flash, busy, .. } = model.overlap(io_core, &team, &model.decode_reading(io_core));
    // What decode would take if each resource were all that counted.
    let alone = [
        (Bottleneck::Compute, total(|stage| stage.compute)),
        (Bottleneck::Memory, total(|stage| stage.memory)),
        (Bottleneck::Flash, flash.number()),
        (Bottleneck::Gpu, total(|stage| stage.gpu)),
    ];
    let (bottleneck, _) =
        alone.into_iter().fold(alone[0], |worst, next| if next.1 > worst.1 { next } else { worst });
    let (decode, prefill) = (model.decode(io_core).number(), model.prefill(io_core).number());
    Forecast { decode, prefill, busy: busy.number(), bottleneck }
}

/// The reads of one step.
struct Reading<'a> {
    /// The bytes that are wanted.
    bytes: Cost<'a>,
    /// The disk's seconds, with a full queue.
    disk: Cost<'a>,
    /// The seconds of the core that issues the reads.
    cpu: Cost<'a>,
    /// The further seconds of a layer whose reads start on an idle disk.
    latency: Cost<'a>,
    /// The further seconds if every cluster's read started on an idle disk. 0 for bundles.
    idle: Cost<'a>,
    /// The number of requests for clusters. 0 for bundles.
    requests: Cost<'a>,
}

/// The seconds of a decode step.
struct Step<'a> {
    total: Cost<'a>,
    /// The step's time if only flash counted.
    flash: Cost<'a>,
    /// The step's time if no read were waited for.
    busy: Cost<'a>,
}

struct CostModel<'a> {
    machine: &'a Machine<'a>,
    choices: &'a Choices,
    graph: &'a Builder,
    /// The bytes that the hot segment does not hold, as a share of the FFN. Above 1, pieces of the
    /// trunk are missing too.
    missing: Cost<'a>,
    /// For each band of the miss curve: how far `missing` reaches beyond its start.
    beyond: Vec<Operand>,
    /// The part of `missing` that is of the trunk.
    missing_trunk: Cost<'a>,
    /// The choices are possible if none of these is above 0.
    excesses: Vec<Operand>,
}

impl<'a> CostModel<'a> {
    fn new(
        machine: &'a Machine<'a>,
        choices: &'a Choices,
        graph: &'a Builder,
        memory: Cost<'a>,
    ) -> Self {
        let (needs, context) = (&machine.model.needs, machine.model.context);
        let pages = |count: usize| (count * needs.page_bytes) as f64;
        let if_streaming = |cost: Cost<'a>, otherwise: f64| {
            let either = |staging| if staging > 0 { cost } else { graph.cost(otherwise) };
            graph.pick(&choices.staging_bytes, either)
        };
        let unpaged = graph.pick(&choices.prefill_chunk, |own| needs.unpaged(context, own) as f64);
        let overhead =
            graph.pick(&choices.bundle_request_bytes, |own| needs.cold_overhead(own) as f64);
        let (over, stored) = (unpaged - memory, needs.cacheable_bytes() as f64);
        // A full context takes the hot segment's pages, and all but a few of the others'.
        let lack_of_context = over
            + pages(needs.kv_pages(context))
            + if_streaming(overhead + pages(needs.working_pages()), stored);
        let segments = graph.pick(&choices.staging_bytes, |bytes| bytes as f64)
            + graph.pick(&choices.cold_bytes, |bytes| bytes as f64);
        // Minus the size of the hot segment.
        let lack_of_hot = over + overhead + segments + needs.kv_bytes(machine.turn.position) as f64;
        let missing = (lack_of_hot + stored) * (1.0 / ffn_bytes(machine));
        let missing_trunk = (lack_of_hot + needs.trunk_bytes as f64) * (1.0 / ffn_bytes(machine));
        let missing_trunk = graph.peak(0.0, if_streaming(missing_trunk, 0.0));
        let missing = graph.peak(0.0, if_streaming(missing, 0.0));
        let bands = machine.model.work.miss_rates.len() - 1;
        let beyond = |band| graph.peak(0.0, missing - band as f64 / bands as f64).operand;

        // An I/O core is one that no compute thread needs.
        let most_threads = machine.cores.len().min(machine.device.most_threads()) - 1;
        let lack_of_cores = |threads: &Choice<usize>| {
            let lack = graph.pick(threads, |count| count.saturating_sub(most_threads) as f64);
            graph.pick(&choices.io_core, |core| if core.is_some() { lack } else { graph.cost(0.0) })
        };
        let excesses = [
            graph.cost(machine.model.minimum() as f64) - memory,
            lack_of_context,
            if_streaming(lack_of_hot, 0.0),
            lack_of_cores(&choices.decode_threads),
            lack_of_cores(&choices.prefill_threads),
        ];
        let (beyond, excesses) = ((0..bands).map(beyond).collect(), excesses.map(Into::into));
        Self { machine, choices, graph, missing, missing_trunk, beyond, excesses: excesses.into() }
    }

    /// `cost` if the model has staging, and 0 if it is held whole.
    fn if_streaming(&self, cost: Cost<'a>) -> Cost<'a> {
        let either = |staging| if staging > 0 { cost } else { self.graph.cost(0.0) };
        self.graph.pick(&self.choices.staging_bytes, either)
    }

    /// `cost` divided by the pages of staging, or 0 if there are none.
    fn per_staging_page(&self, cost: Cost<'a>) -> Cost<'a> {
        let page = self.machine.model.needs.page_bytes as f64;
        let share = |staging| if staging > 0 { page / staging as f64 } else { 0.0 };
        self.graph.pick(&self.choices.staging_bytes, |staging| cost * share(staging))
    }

    /// A curve's value at the share of the FFN that is missing, from its hinges. Beyond the curve's
    /// end it rises by `per_trunk_byte`, or keeps its last slope if that is steeper.
    fn along(&self, hinges: &[f64], per_trunk_byte: f64) -> Cost<'a> {
        let steepening = per_trunk_byte * ffn_bytes(self.machine) - hinges.iter().sum::<f64>();
        let within = hinges.iter().copied().zip(self.beyond.iter().copied());
        self.graph.sum(within.chain([(steepening.max(0.0), self.missing_trunk.operand)]))
    }

    fn cluster_reading(&self, io_core: Option<usize>, bytes: Cost<'a>) -> Reading<'a> {
        let clusters = bytes * (1.0 / self.machine.cluster_bytes);
        let total = |count: Cost<'a>, field: fn(ClusterRead) -> f64| {
            let cost = |request| count * field(self.machine.cluster_read(io_core, request));
            self.graph.pick(&self.choices.cluster_request_bytes, cost)
        };
        Reading {
            bytes,
            disk: total(clusters, |read| read.disk),
            cpu: total(clusters, |read| read.cpu),
            latency: total(self.graph.cost(1.0), |read| read.idle),
            idle: total(clusters, |read| read.idle),
            requests: total(clusters, |read| read.requests),
        }
    }

    fn decode_reading(&self, io_core: Option<usize>) -> Reading<'a> {
        let (&Self { machine, choices, graph, .. }, traffic) = (self, &self.machine.traffic);
        if !machine.model.needs.predicts() {
            return self.cluster_reading(io_core, self.along(&traffic.cluster_bytes, 1.0));
        }
        let issuer = machine.issuer(io_core);
        let total = |field: fn(&BundleCurves) -> &[f64], per_trunk_byte: f64| {
            graph.pick(&choices.cold_bytes, |cold_bytes| {
                let misses = traffic.cold_misses(cold_bytes);
                graph.pick(&choices.bundle_request_bytes, |request| {
                    graph.pick(&choices.bundle_reads, |policy| {
                        let curves = traffic.bundle_curves(issuer, &misses, request, policy);
                        self.along(field(&curves), per_trunk_byte)
                    })
                })
            })
        };
        let latency = issuer.read(machine.model.work.bundle_bytes as f64).latency_seconds;
        let piece = machine.cluster_read(io_core, None);
        let phases = |policy| if policy == BundleReads::TwoPhase { 2.0 } else { 1.0 };
        Reading {
            bytes: total(|curves| &curves.kept_bytes, 1.0),
            disk: total(|curves| &curves.disk_seconds, piece.disk / machine.cluster_bytes),
            cpu: total(|curves| &curves.cpu_seconds, piece.cpu / machine.cluster_bytes),
            latency: graph.pick(&choices.bundle_reads, |policy| latency * phases(policy)),
            idle: graph.cost(0.0),
            requests: graph.cost(0.0),
        }
    }

    /// The time in which a shallow queue leaves both the disk and the threads with nothing.
    ///
    /// A page of staging has one request in flight, and none until a thread gets round to it.
    fn stalls(&self, team: &Team, reading: &Reading<'a>) -> Cost<'a> {
        let one_cluster =
            self.machine.cluster_bytes * team.threads * (team.streaming + team.checking);
        self.per_staging_page(reading.idle + reading.requests * one_cluster)
    }

    /// Minus the time for which the disk keeps busy while no compute thread tends it.
    fn lead(&self, io_core: Option<usize>) -> Cost<'a> {
        let page = self.machine.model.needs.page_bytes as f64;
        self.graph.pick(&self.choices.cluster_request_bytes, |request| {
            let read = self.machine.cluster_read(io_core, request);
            let seconds = |staging| -read.disk / read.requests * staging as f64 / page;
            self.graph.pick(&self.choices.staging_bytes, seconds)
        })
    }

    fn decode(&self, io_core: Option<usize>) -> Cost<'a> {
        let reading = self.decode_reading(io_core);
        self.graph.pick(&self.choices.decode_threads, |threads| {
            let team = self.machine.team(io_core, threads);
            self.overlap(io_core, &team, &reading).total + self.stalls(&team, &reading)
        })
    }

    /// How much of a decode step's reading hides behind its compute.
    fn overlap(&self, io_core: Option<usize>, team: &Team, reading: &Reading<'a>) -> Step<'a> {
        let (graph, model) = (self.graph, self.machine.model);
        let (work, layers) = (&model.work, model.work.layers as f64);
        let (head, attention) = (team.head.seconds(), team.attention.seconds());
        // Bundles are copied into their slots as they are checked.
        let copying = if model.needs.predicts() { team.streaming } else { 0.0 };
        let landing = reading.bytes * (team.checking + copying);
        let ffn = reading.cpu * team.issuing + team.ffn.seconds() + landing;
        let busy = ffn + (head + attention);
        match work.foresight {
            // The disk runs ahead, and stops only if a pause between FFNs outlasts staging.
            Foresight::Always => {
                let lead = self.lead(io_core);
                let pauses =
                    graph.peak(0.0, lead + head) + graph.peak(0.0, lead * layers + attention);
                let flash = reading.disk + self.if_streaming(pauses + busy * team.crowding);
                Step { total: graph.peak(busy, flash), flash, busy }
            }
            // Guesses bridge attention, but not the head. Compute waits for what they missed.
            Foresight::Guessed => {
                let pauses = busy * team.crowding + head;
                let flash = reading.disk + self.if_streaming(pauses);
                let surprises = (reading.disk + reading.idle) * UNGUESSED;
                Step { total: graph.peak(busy + surprises, flash), flash, busy }
            }
            // Reads start once a layer has chosen. They share the disk, and so land at about the
            // same time: what they bring is computed after them, and only the rest meanwhile.
            Foresight::Attention | Foresight::None => {
                let delays = self.if_streaming(reading.latency * layers + ffn * team.crowding);
                let waiting = reading.disk + delays;
                let seconds_per_byte = team.ffn.seconds() / work.needed_bytes.max(1.0);
                let flash = waiting + landing + reading.bytes * seconds_per_byte;
                let blocks = self.choices.bundle_reads.options == [BundleReads::Blocking];
                let total = if model.needs.predicts() && blocks {
                    waiting + (head + attention) + ffn
                } else if work.foresight == Foresight::Attention {
                    graph.peak(ffn + attention, flash) + head
                } else {
                    graph.peak(ffn, flash) + (head + attention)
                };
                Step { total, flash, busy }
            }
        }
    }

    fn prefill(&self, io_core: Option<usize>) -> Cost<'a> {
        let &Self { machine, choices, graph, .. } = self;
        let (work, prompt) = (&machine.model.work, machine.turn.prompt);
        let reading = self.cluster_reading(io_core, self.missing * work.stored_bytes);
        let trunk_disk =
            self.cluster_reading(io_core, self.missing_trunk * ffn_bytes(machine)).disk;
        let lead = self.lead(io_core) * work.layers as f64;
        graph.pick(&choices.prefill_threads, |threads| {
            let team = machine.team(io_core, threads);
            let (attention, ffn) = (team.prefill_attention, team.prefill_ffn);
            // The leader alone claims a wave's clusters, and so issues their reads. All check them.
            let handling =
                reading.cpu * (team.issuing * team.threads) + reading.bytes * team.checking;
            // The leader does so between waves, and a wave keeps up to half of staging meanwhile.
            let lost = self.per_staging_page(graph.cost(2.0 * ffn))
                + self.if_streaming(graph.cost((attention + ffn) * team.crowding));
            let serial = handling + self.stalls(&team, &reading);
            // A chunk sweeps the weights once, but for experts that no token of it chose.
            graph.pick(&choices.prefill_chunk, |chunk| {
                let tokens = prompt as f64 / prompt.div_ceil(chunk) as f64;
                let used = 1.0 - (1.0 - work.expert_share.min(1.0)).powf(tokens);
                let swept = work.projections.bytes + work.head.bytes + used * work.stored_bytes;
                let busy = (attention + ffn) * tokens + team.streaming * swept;
                let pauses = graph.peak(0.0, lead + attention * tokens);
                let flash =
                    reading.disk * used + trunk_disk * (1.0 - used) + lost * tokens + pauses;
                (graph.peak(busy, flash) + serial * used) * (1.0 / tokens)
            })
        })
    }
}
