//! From what calibration saw in a layer to the order of its neurons, and to their predictors.

use engine::Recall;
use engine::format::{ClusterFormats, Profile};
use kernels::{MAX_ROWS, padded};

use super::firing::Firings;
use super::miss_curve::MissCurve;
use super::observation::Observation;
use crate::Result;
use crate::blueprint::{Blueprint, Expert, Ffn, LayerScalings};
use crate::columns::{Columns, Scaling};
use crate::pieces::ranges;
use crate::predictor::{Picks, Predictor, Subject};
use crate::sections::{Activity, Bundling, ExpertActivity, Layout, QuantizedPredictor, Workshop};

pub(crate) fn observed_scalings(observation: &Observation) -> LayerScalings {
    let Observation { mixer, output, ffn, shared, .. } = observation;
    LayerScalings {
        input: Some(mixer.scaling()),
        output: Some(output.scaling()),
        ffn: ffn.scaling(),
        shared: shared.as_ref().map_or(Scaling::neutral(0), Columns::scaling),
    }
}

pub(crate) struct ObservedActivity<'a, 'm> {
    workshop: Workshop<'a, 'm>,
    blueprint: &'a Blueprint,
    ffn: &'a Ffn,
    observation: Observation,
    bundling: Bundling,
    /// One for each expert.
    layouts: Vec<Layout>,
    /// Gains each expert's neurons when the expert is given its predictor.
    miss_curve: &'a mut MissCurve,
    profile: Profile,
    /// Of the experts that have been given their predictors so far.
    recall: Recall,
}

impl<'a, 'm> ObservedActivity<'a, 'm> {
    /// `sparsity` is the share of a SwiGLU model's gates to treat as closed.
    pub fn new(
        workshop: Workshop<'a, 'm>,
        blueprint: &'a Blueprint,
        ffn: &'a Ffn,
        mut observation: Observation,
        sparsity: Option<f32>,
        bundling: Bundling,
        miss_curve: &'a mut MissCurve,
    ) -> Self {
        sparsity.inspect(|&share| Firings::silence(&mut observation.experts, share));
        let layout = |(firings, expert): (&Firings, &Expert)| match bundling.has_bundles {
            true => firings.layout(),
            false => Layout::dense(padded(expert.gate.rows.len())),
        };
        let layouts: Vec<_> = observation.experts.iter().zip(&ffn.experts).map(layout).collect();
        let (profile, recall) = (firing_profile(&observation, ffn, &layouts), Recall::default());
        Self {
            workshop,
            blueprint,
            ffn,
            observation,
            bundling,
            layouts,
            miss_curve,
            profile,
            recall,
        }
    }

    fn tokens(&self) -> usize {
        self.observation.input.values.len() / self.observation.input.width
    }
}

impl Activity for ObservedActivity<'_, '_> {
    fn bundling(&self) -> Bundling {
        self.bundling
    }

    fn expert(&self, index: usize) -> ExpertActivity<'_> {
        let firings = &self.observation.experts[index];
        ExpertActivity {
            usage: firings.visits.len() as f32 / self.tokens() as f32,
            layout: &self.layouts[index],
            down: Some(&firings.down),
            lossy_thresholds: firings.thresholds.as_deref(),
        }
    }

    fn predictor(
        &mut self,
        index: usize,
        formats: ClusterFormats,
        column_scales: &[f32],
    ) -> Result<Option<QuantizedPredictor>> {
        let (firings, layout) = (&self.observation.experts[index], &self.layouts[index]);
        let (architecture, tokens) = (self.blueprint.architecture, self.tokens());
        let subject = Subject {
            checkpoint: self.workshop.checkpoint,
            pool: self.workshop.pool,
            function: architecture.activation,
            formats,
            expert: &self.ffn.experts[index],
            column_scales,
            observation: &self.observation,
            firings,
            layout,
            profile: self.profile,
            shipped_cut: self.blueprint.predictor_threshold,
        };
        let predictor = match self.bundling.is_predicted {
            true => subject.predictor(&mut || self.workshop.meter.poll())?,
            false => None,
        };

        let (picks, visits) = (predictor.as_ref().map(|made| &made.picks), firings.visits.len());
        tally_misses(self.miss_curve, firings, layout, picks, tokens);
        self.recall =
            self.recall + picks.map_or_else(|| unpredicted(firings), |picks| picks.recall);
        let active = architecture.active_experts.min(self.layouts.len());
        let share = visits as f32 / (tokens * active) as f32;
        self.profile.persistence += share * picks.map_or(0.0, |picks| picks.persistence(visits));
        Ok(predictor.map(|Predictor { weights, thresholds, picks }| QuantizedPredictor {
            shipped: weights.shipped,
            rank: weights.rank,
            narrow: weights.narrow,
            widen: weights.widen,
            thresholds,
            densities: cluster_densities(&picks, layout.cold().len(), visits),
        }))
    }

    fn profile(&self) -> Profile {
        Profile {
            persistence: self.profile.persistence.min(1.0),
            recall: self.recall.recall(),
            density: self.recall.density(),
            ..self.profile
        }
    }
}

/// For each cluster of an expert's `bundles`, the share that was picked in its `visits`.
fn cluster_densities(picks: &Picks, bundles: usize, visits: usize) -> Vec<f32> {
    // A few made-up tokens keep an expert that was seldom chosen from looking free to read.
    const PRIOR_TOKENS: f32 = 4.0;
    const PRIOR_DENSITY: f32 = 0.2;
    let mut rates = picks.rates(visits);
    let density = |cluster: std::ops::Range<usize>| {
        let seen = rates.by_ref().take(cluster.len()).sum::<f32>() / cluster.len() as f32;
        seen + (PRIOR_DENSITY - seen) * PRIOR_TOKENS / (PRIOR_TOKENS + visits as f32)
    };
    ranges(bundles, MAX_ROWS).map(density).collect()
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

/// The firing rate and skew of a layer's experts.
fn firing_profile(observation: &Observation, ffn: &Ffn, layouts: &[Layout]) -> Profile {
    let experts = 0..layouts.len();
    let visits = |index: usize| observation.experts[index].visits.len() as f32;
    let neurons = |index: usize| ffn.experts[index].gate.rows.len() as f32;
    let counts = experts
        .clone()
        .flat_map(|index| layouts[index].rates.iter().map(move |rate| rate * visits(index)));
    let mut counts: Vec<_> = counts.collect();
    counts.sort_by(|a, b| b.total_cmp(a));
    let total: f32 = counts.iter().sum();
    let before = counts.iter().scan(0.0, |sum, count| Some(std::mem::replace(sum, *sum + count)));
    let busiest = before.take_while(|&sum| sum < 0.8 * total);
    let skew = busiest.count() as f32 / experts.clone().map(neurons).sum::<f32>();
    Profile {
        firing_rate: (total / experts.map(|index| visits(index) * neurons(index)).sum::<f32>())
            .min(1.0),
        skew: skew.min(1.0),
        recall: 1.0,
        density: 1.0,
        persistence: 0.0,
    }
}
