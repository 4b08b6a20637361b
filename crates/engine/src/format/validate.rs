//! Checks that a header is consistent, so that the code above can trust its shapes and sizes.

use std::ops::RangeInclusive;

use kernels::{BLOCK, LANES, MAX_ROWS, padded};

use super::{
    ActivationFunction, Architecture, Cold, Extent, Ffn, Header, MAX_TOKENIZER_BYTES, Predictor,
    Profile, Projection, SECTION_ALIGNMENT,
};

type Checked = Result<(), String>;

fn within(name: &str, value: usize, range: RangeInclusive<usize>) -> Checked {
    let (least, most) = (*range.start(), *range.end());
    let complaint = || format!("{name} is {value}, but must be from {least} to {most}");
    range.contains(&value).then_some(()).ok_or_else(complaint)
}

fn blocks(name: &str, value: usize, most: usize) -> Checked {
    within(name, value, BLOCK..=most)?;
    value.is_multiple_of(BLOCK).then_some(()).ok_or_else(|| format!("{name} is not whole blocks"))
}

fn shares(values: impl IntoIterator<Item = f32>) -> Checked {
    let sound = values.into_iter().all(|share| (0.0..=1.0).contains(&share));
    sound.then_some(()).ok_or_else(|| "a rate, a usage or a density is not a share".into())
}

impl Architecture {
    /// Checks these shapes, and the counts that go with them, against the format's limits.
    pub fn validate(&self, layers: usize, experts: usize) -> Checked {
        within("the number of layers", layers, 1..=1024)?;
        within("the number of experts", experts, 1..=4096)?;
        within("the number of active experts", self.active_experts, 1..=experts)?;
        within("the hidden size", self.hidden, 1..=65_536)?;
        within("the number of heads", self.heads, 1..=1024)?;
        within("the number of KV heads", self.kv_heads, 1..=self.heads)?;
        within("the head size", self.head_dim, 2..=1024)?;
        within("the vocabulary size", self.vocabulary, 1..=1 << 22)?;
        within("the context limit", self.context_limit, 1..=1 << 24)?;
        if !self.heads.is_multiple_of(self.kv_heads) || !self.head_dim.is_multiple_of(2) {
            return Err("KV heads must divide the heads, and the head size must be even".into());
        }
        if matches!(self.activation, ActivationFunction::Reglu(threshold) if !threshold.is_finite() || threshold < 0.0)
        {
            return Err("the activation's threshold is negative or infinite".into());
        }
        let constants = [
            self.norm_epsilon,
            self.embedding_scale,
            self.attention_scale,
            self.residual_scale,
            self.logit_scale,
        ];
        let sound = constants.iter().all(|value| value.is_finite() && *value > 0.0);
        sound.then_some(()).ok_or_else(|| "an epsilon or a multiplier is not positive".into())
    }
}

/// Checks sections against the file. Together they cannot claim more bytes than it has, so no
/// header can make a small file allocate much.
struct Sections {
    end: u64,
    claimed: u64,
}

impl Sections {
    fn check(&mut self, name: &str, extent: Extent, bytes: usize) -> Checked {
        if extent.bytes != bytes {
            return Err(format!("{name} has {} bytes, but its shape needs {bytes}", extent.bytes));
        }
        self.claimed += bytes as u64;
        let inside = extent.offset.saturating_add(bytes as u64).max(self.claimed) <= self.end;
        let sound = inside && extent.offset.is_multiple_of(SECTION_ALIGNMENT);
        sound.then_some(()).ok_or_else(|| format!("{name} lies outside the file or out of line"))
    }

    fn floats(&mut self, name: &str, extent: Option<Extent>, count: usize) -> Checked {
        extent.map_or(Ok(()), |extent| self.check(name, extent, count * size_of::<f32>()))
    }

    fn projection<const N: usize>(
        &mut self,
        projection: &Projection<N>,
        heights: [usize; N],
        columns: usize,
    ) -> Checked {
        for (matrix, rows) in projection.matrices.iter().zip(heights) {
            self.check("a matrix", matrix.data, matrix.format.0.bytes(rows, columns))?;
        }
        self.floats("a vector of biases", projection.biases, heights.iter().sum())?;
        self.floats("a vector of column scales", projection.column_scales, columns)
    }

    fn cold(&mut self, cold: &Cold, bundle_bytes: usize, width: usize) -> Checked {
        within("the number of clusters of bundles", cold.clusters.len(), 1..=4096)?;
        for cluster in &cold.clusters {
            blocks("the number of bundles in a cluster", cluster.neurons, MAX_ROWS)?;
            self.check("a cluster of bundles", cluster.data, cluster.neurons * bundle_bytes)?;
        }
        let neurons = cold.neurons();
        self.check("a list of checksums", cold.checksums, neurons * 8)?;
        self.floats("a vector of thresholds", cold.thresholds, neurons)?;
        let Some(Predictor { rank, narrow, widen, thresholds, .. }) = cold.predictor else {
            return Ok(());
        };
        blocks("a predictor's rank", rank, 65_536)?;
        self.check("a predictor", narrow.data, narrow.format.0.bytes(rank, width))?;
        self.check("a predictor", widen.data, widen.format.0.bytes(neurons, rank))?;
        self.floats("a vector of thresholds", Some(thresholds), neurons)
    }

    fn ffn(&mut self, ffn: &Ffn, shape: &Architecture) -> Checked {
        let width = shape.width();
        if ffn.formats.up.is_some() != shape.activation.has_up() {
            return Err("an FFN's matrices do not suit its activation".into());
        }
        let most = if ffn.router.is_some() { usize::MAX } else { 1 };
        within("the number of experts in a layer", ffn.experts.len(), 1..=most)?;
        if let Some(router) = ffn.router {
            self.check("a router", router.weights, ffn.experts.len() * width * 2)?;
        }
        if let Some(Profile { firing_rate, skew, recall, density, persistence }) = ffn.profile {
            shares([firing_rate, skew, recall, density, persistence])?;
        }
        for expert in &ffn.experts {
            within("the number of clusters in an expert", expert.all_clusters().count(), 1..=4096)?;
            shares(expert.all_clusters().flat_map(|c| [c.density, c.firing, expert.usage]))?;
            for cluster in &expert.clusters {
                blocks("the size of a cluster", cluster.neurons, 4096)?;
                let bytes = ffn.formats.bytes(cluster.neurons, width).iter().sum();
                self.check("a cluster", cluster.data, bytes)?;
            }
            if let Some(cold) = &expert.cold {
                self.cold(cold, ffn.formats.bundle(width).bytes(), width)?;
            }
            let neurons = expert.all_clusters().map(|cluster| cluster.neurons).sum();
            self.floats("a vector of biases", expert.biases, neurons)?;
        }
        self.floats("a vector of biases", ffn.output_biases, width)?;
        self.floats("a vector of column scales", ffn.column_scales, width)
    }
}

impl Header {
    /// Checks a header whose sections must lie before `end`.
    pub fn validate(&self, end: u64) -> Checked {
        let shape = &self.architecture;
        let experts = self.layers.iter().map(|layer| layer.ffn.experts.len()).max();
        shape.validate(self.layers.len(), experts.unwrap_or(0))?;
        self.sampling.validate().map_err(|error| error.to_string())?;
        for &id in self.text.bos.iter().chain(&self.text.eos) {
            within("a special token's id", id as usize, 0..=shape.vocabulary - 1)?;
        }
        within("the number of miss rates", self.miss_rates.len(), 0..=1024)?;
        shares(self.miss_rates.iter().copied())?;

        let mut sections = Sections { end, claimed: 0 };
        let (width, heights, tokens) =
            (shape.width(), shape.qkv_heights(), padded(shape.vocabulary));
        within("the tokenizer's size", self.text.tokenizer.bytes, 1..=MAX_TOKENIZER_BYTES)?;
        sections.check("the tokenizer", self.text.tokenizer, self.text.tokenizer.bytes)?;
        sections.floats("the rope table", Some(self.rope), shape.head_dim / 2)?;
        if let Some(embedding) = &self.embedding {
            let table = embedding.table;
            sections.check(
                "the embedding table",
                table.data,
                table.format.0.bytes(tokens, width),
            )?;
            sections.check("a list of checksums", embedding.panel_crcs, tokens / LANES * 4)?;
        }
        if let Some(table) = self.positions {
            let bytes = table.format.0.bytes(padded(shape.context_limit), width);
            sections.check("the table of positions", table.data, bytes)?;
        }
        for layer in &self.layers {
            within("an attention window", layer.window.unwrap_or(1), 1..=usize::MAX)?;
            sections.floats("a norm", Some(layer.attention_norm), shape.norm_values())?;
            sections.projection(&layer.qkv, heights, width)?;
            sections.projection(&layer.output, [width], heights[0])?;
            sections.floats("a norm", Some(layer.ffn_norm), shape.norm_values())?;
            sections.floats("a norm", layer.head_norms, 2 * shape.head_dim)?;
            sections.ffn(&layer.ffn, shape)?;
        }
        sections.floats("a norm", Some(self.head_norm), shape.norm_values())?;
        sections.projection(&self.head, [tokens], width)
    }
}
