//! Writes a layer's FFN, with its neurons in the order and the form that calibration suggests.

use engine::Recall;
use engine::format::{self, Cluster, ClusterFormats, Cold, Extent, Format, Profile, Tensor};
use half::f16;
use kernels::padded;

use super::Writer;
use super::clusters::{Piece, cluster_neurons};
use crate::blueprint::{Ffn, Router};
use crate::columns::Scaling;
use crate::predictor::{Candidate, Picks, Predictor, Subject};
use crate::profile::{Firings, Layout, MissCurve, Observation};
use crate::{PIECE_WEIGHTS, Result, ranges};

/// The clusters of one expert as they are written, and the checksums of its bundles.
#[derive(Clone, Default)]
struct Written {
    dense: Vec<Cluster>,
    bundled: Vec<Cluster>,
    checksums: Vec<[u32; 2]>,
}

impl Written {
    fn neurons(&self) -> usize {
        self.dense.iter().chain(&self.bundled).map(|cluster| cluster.neurons).sum()
    }
}

impl Writer<'_, '_> {
    pub(super) fn ffn(
        &mut self,
        ffn: &Ffn,
        mut scaling: Scaling,
        mut observation: Option<Observation>,
        miss_curve: &mut MissCurve,
    ) -> Result<format::Ffn> {
        let (shape, first) = (self.blueprint.architecture, &ffn.experts[0]);
        let sparse = shape.activation.threshold().is_some() || self.sparsity.is_some();
        let choose = |view, by_column| self.encoding(view, self.weights.bulk(), by_column);
        let (gate, down) = (choose(&first.gate, false)?, choose(&first.down, sparse)?);
        let up = first.up.as_ref().map(|view| choose(view, false)).transpose()?;
        let formats = ClusterFormats {
            gate: Format(gate.0),
            up: up.map(|up| Format(up.0)),
            down: Format(down.0),
        };
        if gate.1 || up.is_some_and(|up| up.1) {
            scaling = scaling.unscaled();
        }
        if let Some(Observation { experts, .. }) = &mut observation {
            self.sparsity.inspect(|&share| Firings::silence(experts, share));
            // Down's scales are carried by the up rows.
            for firings in experts.iter_mut().filter(|_| down.1 || up.is_none_or(|up| up.1)) {
                firings.down = firings.down.unscaled();
            }
        }

        let (neurons, active) =
            (padded(first.gate.rows.len()), shape.active_experts.min(ffn.experts.len()));
        let layouts: Vec<_> = match observation.as_ref().filter(|_| sparse) {
            Some(observation) => observation.experts.iter().map(Firings::layout).collect(),
            None => ffn.experts.iter().map(|_| Layout::dense(neurons)).collect(),
        };
        let size = cluster_neurons(formats, shape.width(), neurons * active, sparse);
        let firings = observation.as_ref().map_or(&[][..], |seen| &seen.experts);
        let written = self.clusters(ffn, (&layouts, firings), size, formats, &scaling)?;
        let mut experts = Vec::new();
        for ((expert, layout), written) in ffn.experts.iter().zip(&layouts).zip(&written) {
            let biases = expert.biases.as_ref().map(|view| self.checkpoint.vectors([view]));
            let biases =
                biases.transpose()?.map(|all| Vec::from_iter(layout.order.iter().map(|&n| all[n])));
            let biases = self.optional(&biases.unwrap_or_default())?;
            experts.push(format::Expert {
                usage: 1.0,
                clusters: written.dense.clone(),
                cold: None,
                biases,
            });
        }
        let mut stored = format::Ffn {
            router: ffn.router.as_ref().map(|router| self.router(router)).transpose()?,
            column_scales: Some(self.floats(&scaling.scales)?),
            formats,
            experts,
            output_biases: self.optional(&self.checkpoint.vectors(&ffn.output_biases)?)?,
            profile: None,
        };
        let Some(observation) = observation else { return Ok(stored) };

        let mut profile = sparsity(&observation, &layouts, ffn.experts[0].gate.rows.len());
        let (tokens, mut tally) =
            (observation.input.values.len() / shape.width(), Recall::default());
        for (index, (written, layout)) in written.into_iter().zip(&layouts).enumerate() {
            let firings = &observation.experts[index];
            let subject = Subject {
                checkpoint: self.checkpoint,
                pool: self.pool,
                function: shape.activation,
                formats,
                expert: &ffn.experts[index],
                column_scales: &scaling.scales,
                observation: &observation,
                firings,
                layout,
                profile,
                shipped_cut: self.blueprint.predictor_threshold,
            };
            let (done, total) = (self.done.min(self.total - 1), self.total);
            let predictor = subject.predictor(&mut || (self.progress)(done, total))?;
            let (picks, visits) = (predictor.as_ref().map(|p| &p.picks), firings.visits.len());
            tally_misses(miss_curve, firings, layout, picks, tokens);
            tally = tally + picks.map_or_else(|| unpredicted(firings), |picks| picks.recall);
            let share = visits as f32 / (tokens * active) as f32;
            profile.persistence += share * picks.map_or(0.0, |picks| picks.persistence(visits));
            let cold = (!written.bundled.is_empty())
                .then(|| self.cold(&written, firings, layout, predictor));
            let expert = &mut stored.experts[index];
            (expert.usage, expert.cold) = (visits as f32 / tokens as f32, cold.transpose()?);
        }
        profile.persistence = profile.persistence.min(1.0);
        (profile.recall, profile.density) = (tally.recall(), tally.density());
        Ok(format::Ffn { profile: sparse.then_some(profile), ..stored })
    }

    fn router(
        &mut self,
        &Router { ref weights, early, mixing }: &Router,
    ) -> Result<format::Router> {
        let values =
            self.checkpoint.read(weights, 0..weights.rows.len(), 0..padded(weights.columns()))?;
        let halves: Vec<_> = values.into_iter().map(f16::from_f32).collect();
        Ok(format::Router {
            weights: self.output.section(bytemuck::cast_slice(&halves))?,
            early,
            mixing,
        })
    }

    fn clusters(
        &mut self,
        ffn: &Ffn,
        (layouts, firings): (&[Layout], &[Firings]),
        size: usize,
        formats: ClusterFormats,
        scaling: &Scaling,
    ) -> Result<Vec<Written>> {
        let (checkpoint, shape) = (self.checkpoint, self.blueprint.architecture);
        let (step, mut pieces) =
            ((PIECE_WEIGHTS / shape.width()).next_multiple_of(size), Vec::new());
        for (index, (expert, layout)) in ffn.experts.iter().zip(layouts).enumerate() {
            for (part, bundled) in [(&layout.order[..layout.hot], false), (layout.cold(), true)] {
                let down = firings.get(index).map(|firings| &firings.down);
                let piece = |own| Piece { index, expert, neurons: &part[own], bundled, down };
                pieces.extend(ranges(part.len(), step).map(piece));
            }
        }
        let bundle = formats.bundle(shape.width());
        let (gate_bytes, bundle_bytes) = (bundle.gate.len(), bundle.bytes());
        let mut written = vec![Written::default(); ffn.experts.len()];
        let make = |piece: &Piece| {
            Ok((
                piece.clusters(checkpoint, size, formats, scaling)?,
                (2 + usize::from(formats.up.is_some())) * piece.neurons.len() * shape.hidden,
            ))
        };
        self.pieces(&pieces, make, |output, piece, clusters| {
            let written = &mut written[piece.index];
            // A lossy threshold silences only bundles.
            let lossy = firings.get(piece.index).is_some_and(|own| own.thresholds.is_some());
            for (bytes, own) in clusters.iter().zip(piece.neurons.chunks(size)) {
                let firing = match lossy && !piece.bundled {
                    true => 1.0,
                    false => layouts[piece.index].firing(written.neurons(), own.len()),
                };
                let cluster = Cluster {
                    neurons: own.len(),
                    density: 1.0,
                    firing,
                    data: output.section(bytes)?,
                };
                if piece.bundled {
                    written.bundled.push(cluster);
                    let parts = bytes
                        .chunks(bundle_bytes)
                        .map(|bundle| <[_; 2]>::from(bundle.split_at(gate_bytes)));
                    written.checksums.extend(parts.map(|parts| parts.map(crc32fast::hash)));
                } else {
                    written.dense.push(cluster);
                }
            }
            Ok(())
        })?;
        Ok(written)
    }

    fn cold(
        &mut self,
        written: &Written,
        firings: &Firings,
        layout: &Layout,
        predictor: Option<Predictor>,
    ) -> Result<Cold> {
        let in_order =
            |all: &Vec<f32>| layout.cold().iter().map(|&neuron| all[neuron]).collect::<Vec<_>>();
        let thresholds =
            firings.thresholds.as_ref().map(|all| self.floats(&in_order(all))).transpose()?;
        let mut clusters = written.bundled.clone();
        if let Some(predictor) = &predictor {
            // A few made-up tokens keep an expert that was seldom chosen from looking free to read.
            const PRIOR: (f32, f32) = (4.0, 0.2);
            let tokens = firings.visits.len();
            let mut rates = predictor.picks.rates(tokens);
            for Cluster { neurons, density, .. } in &mut clusters {
                let seen = rates.by_ref().take(*neurons).sum::<f32>() / *neurons as f32;
                *density = seen + (PRIOR.1 - seen) * PRIOR.0 / (PRIOR.0 + tokens as f32);
            }
        }
        let predictor = predictor.map(|Predictor { weights, thresholds, .. }| -> Result<_> {
            let tensor = |data: Extent| Tensor { format: Format(Candidate::encoding()), data };
            let (narrow, widen) = (
                tensor(self.output.section(&weights.narrow)?),
                tensor(self.output.section(&weights.widen)?),
            );
            Ok(format::Predictor {
                shipped: weights.shipped,
                rank: weights.rank,
                narrow,
                widen,
                thresholds: self.floats(&thresholds)?,
            })
        });
        let predictor = predictor.transpose()?;
        let checksums = self.output.section(bytemuck::cast_slice(&written.checksums))?;
        Ok(Cold { clusters, checksums, thresholds, predictor })
    }
}

/// A predicted neuron is needed when it is picked, and any other whenever its expert is.
fn tally_misses(
    curve: &mut MissCurve,
    firings: &Firings,
    layout: &Layout,
    picks: Option<&Picks>,
    tokens: usize,
) {
    let held_out = firings.visits.iter().filter(|visit| visit.held_out).count();
    let predicted = picks.map_or(&[][..], |picks| &picks.counts);
    let rate = (firings.visits.len() - held_out) as f32 / tokens as f32;
    curve.add(layout.order.len() - predicted.len(), rate, held_out);
    for &[ranked, counted] in predicted {
        curve.add(1, ranked as f32 / tokens as f32, counted as usize);
    }
}

/// Without a predictor, every gate is computed and no firing is missed.
fn unpredicted(firings: &Firings) -> Recall {
    let counts = firings.counts(|visit| visit.unseen);
    let neurons =
        (firings.visits.iter().filter(|visit| visit.unseen).count() * counts.len()) as u64;
    let fired = counts.into_iter().map(u64::from).sum();
    Recall { picked: neurons, neurons, caught: fired, fired }
}

/// A layer's firing rate and skew, where each expert has `neurons` besides its padding.
fn sparsity(observation: &Observation, layouts: &[Layout], neurons: usize) -> Profile {
    let visits = observation.experts.iter().map(|firings| firings.visits.len() as f32);
    let counts = layouts
        .iter()
        .zip(visits.clone())
        .flat_map(|(layout, visits)| layout.rates.iter().map(move |rate| rate * visits));
    let mut counts: Vec<_> = counts.collect();
    counts.sort_by(|a, b| b.total_cmp(a));
    let total: f32 = counts.iter().sum();
    let before = counts.iter().scan(0.0, |sum, count| Some(std::mem::replace(sum, *sum + count)));
    let busiest = before.take_while(|&sum| sum < 0.8 * total);
    let skew = busiest.count() as f32 / (layouts.len() * neurons) as f32;
    Profile {
        firing_rate: (total / (visits.sum::<f32>() * neurons as f32)).min(1.0),
        skew: skew.min(1.0),
        recall: 1.0,
        density: 1.0,
        persistence: 0.0,
    }
}
