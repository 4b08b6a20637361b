//! Routers that choose by sigmoid, with a bias that counts only for the choice.

use engine::format::Mixing;
use serde_json::{Value, json};

use super::gguf_keys::Keys;
use super::{Role, Scope};
use crate::blueprint::Ffn;
use crate::settings::Settings;
use crate::{Error, Result};

/// The name of those biases in a layer of a GGUF file.
pub(crate) const CHOICE_BIASES: &str = "exp_probs_b.bias";

/// What a config says of such a router.
#[derive(Clone, Copy)]
pub(crate) struct SigmoidRouting {
    pub mixing: Mixing,
    scale: f32,
}

impl SigmoidRouting {
    pub fn new(config: &Settings) -> Result<Self> {
        let groups = config.or("n_group", 1usize)?;
        if config.or("topk_group", groups)? < groups {
            return Err(Error::Unsupported(
                "its router first chooses among groups of experts".into(),
            ));
        }
        let scale: f32 = config.or("routed_scaling_factor", 1.0)?;
        if !scale.is_finite() {
            return Err(config.error("has a wrong `routed_scaling_factor`"));
        }
        let normalizes = config.or("norm_topk_prob", true)?;
        Ok(Self { mixing: if normalizes { Mixing::Sigmoid } else { Mixing::SigmoidOfEach }, scale })
    }

    /// Completes the router of a layer's `ffn`. `biases` is transformers' name for those in the layer,
    /// if it has any.
    pub fn applied_to(self, mut ffn: Ffn, layer: &Scope, biases: Option<&'static str>) -> Ffn {
        if let Some(router) = &mut ffn.router {
            let shape = [router.weights.rows.len()];
            router.choice_biases =
                biases.map(|name| layer.tensor(Role::new(name, CHOICE_BIASES), &shape));
            router.scale = self.scale;
        }
        ffn
    }
}

/// The config keys of such a router, from a GGUF file's.
pub(crate) fn gguf_keys(keys: &Keys) -> Result<Value> {
    Ok(json!({
        "n_group": keys.integer("expert_group_count")?,
        "topk_group": keys.integer("expert_group_used_count")?,
        "routed_scaling_factor": keys.real("expert_weights_scale")?,
        "norm_topk_prob": keys.integer("expert_weights_norm")?.is_some(),
    }))
}
