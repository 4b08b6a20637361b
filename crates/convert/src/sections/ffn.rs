//! Writes a layer's FFN, with its neurons in the order and the form that calibration suggests.

use engine::Recall;
use engine::format::{
    self, Activation, Cluster, ClusterFormats, Cold, Extent, Format, Profile, Tensor,
};
use half::f16;
use kernels::padded;

use super::Writer;
use super::clusters::{Piece, cluster_neurons};
use crate::blueprint::{Ffn, Router};
use crate::columns::Scaling;
use crate::predictor::{Candidate, Picks, Predictor, Subject};
use crate::profile::{Firings, Layout, Observation};
use crate::{PIECE_WEIGHTS, Result, ranges};

/// The clusters of one expert as they are written, and the checksums of its bundles.
#[derive(Clone, Default)]
struct Written {
    dense: Vec<Cluster>,
    bundled: Vec<Cluster>,
    checksums: Vec<[u32; 2]>,
}

impl Writer<'_, '_> {
    pub(super) fn ffn(
        &mut self,
        ffn: &Ffn,
        scaling: &Scaling,
        mut observation: Option<Observation>,
    ) -> Result<format::Ffn> {
        let router = ffn.router.as_ref().map(|router| self.router(router)).transpose()?;
        let column_scales = Some(self.floats(&scaling.scales)?);
        let (shape, formats) =
            (self.blueprint.architecture, ClusterFormats([Format(self.weights.bulk()); 3]));
        let sparse = shape.activation != Activation::Swiglu || self.sparsity.is_some();
        if let (Some(observation), Some(share)) = (&mut observation, self.sparsity) {
            Firings::silence(&mut observation.experts, share);
        }
        let neurons = padded(ffn.experts[0].gate.rows.len());
        let layouts: Vec<_> = match observation.as_ref().filter(|_| sparse) {
            Some(observation) => observation.experts.iter().map(Firings::layout).collect(),
            None => ffn.experts.iter().map(|_| Layout::dense(neurons)).collect(),
        };
        let size = cluster_neurons(formats, shape.width(), neurons * shape.active_experts, sparse);
        let firings = observation.as_ref().map_or(&[][..], |seen| &seen.experts);
        let written = self.clusters(ffn, (&layouts, firings), size, formats, scaling)?;
        let Some(observation) = observation else {
            let expert = |written: Written| format::Expert {
                usage: 1.0,
                clusters: written.dense,
                cold: None,
            };
            let experts = written.into_iter().map(expert).collect();
            return Ok(format::Ffn { router, column_scales, formats, experts, profile: None });
        };

        let mut profile = sparsity(&observation, &layouts, ffn.experts[0].gate.rows.len());
        let (tokens, mut tally, mut experts) =
            (observation.input.values.len() / shape.width(), Recall::default(), Vec::new());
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
            };
            let (done, total) = (self.done.min(self.total), self.total);
            let predictor = subject.predictor(&mut || (self.progress)(done, total))?;
            let (picks, visits) = (predictor.as_ref().map(|p| &p.picks), firings.visits.len());
            self.tally_misses(firings, layout, picks, tokens);
            tally = tally + picks.map_or_else(|| unpredicted(firings), |picks| picks.recall);
            let share = visits as f32 / (tokens * shape.active_experts) as f32;
            profile.persistence += share * picks.map_or(0.0, |picks| picks.persistence(visits));
            let cold = (!written.bundled.is_empty())
                .then(|| self.cold(&written, firings, layout, predictor));
            let usage = firings.visits.len() as f32 / tokens as f32;
            experts.push(format::Expert {
                usage,
                cold: cold.transpose()?,
                clusters: written.dense,
            });
        }
        profile.persistence = profile.persistence.min(1.0);
        (profile.recall, profile.density) = (tally.recall(), tally.density());
        Ok(format::Ffn {
            router,
            column_scales,
            formats,
            experts,
            profile: sparse.then_some(profile),
        })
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
        let [_, gate_bytes, _, bundle_bytes] = formats.bundle(shape.width());
        let mut written = vec![Written::default(); ffn.experts.len()];
        let make = |piece: &Piece| {
            Ok((
                piece.clusters(checkpoint, size, formats, scaling)?,
                3 * piece.neurons.len() * shape.hidden,
            ))
        };
        self.pieces(&pieces, make, |output, piece, clusters| {
            let written = &mut written[piece.index];
            for (bytes, own) in clusters.iter().zip(piece.neurons.chunks(size)) {
                let cluster =
                    Cluster { neurons: own.len(), density: 1.0, data: output.section(bytes)? };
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

    /// A predicted neuron is needed when it is picked, and any other whenever its expert is.
    fn tally_misses(
        &mut self,
        firings: &Firings,
        layout: &Layout,
        picks: Option<&Picks>,
        tokens: usize,
    ) {
        let held_out = firings.visits.iter().filter(|visit| visit.held_out).count();
        let predicted = picks.map_or(&[][..], |picks| &picks.counts);
        let rate = (firings.visits.len() - held_out) as f32 / tokens as f32;
        self.miss_curve.add(layout.order.len() - predicted.len(), rate, held_out);
        for &[ranked, counted] in predicted {
            self.miss_curve.add(1, ranked as f32 / tokens as f32, counted as usize);
        }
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
