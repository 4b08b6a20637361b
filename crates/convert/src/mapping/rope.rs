//! Rotary frequencies. Their scaling is worked out here, so that the engine needs only a table.

use std::f64::consts::TAU;

use engine::format::Architecture;

use crate::settings::Settings;
use crate::{Error, Result};

/// Radians per position, for each pair of a head's dimensions. YaRN also sharpens the attention.
pub(crate) fn frequencies(config: &Settings, shape: &mut Architecture) -> Result<Vec<f32>> {
    let head_dim = shape.head_dim;
    let legacy = config.section("rope_scaling");
    let rope = if legacy.is_empty() { config.section("rope_parameters") } else { legacy };
    if rope.mentions("full_attention") || rope.mentions("sliding_attention") {
        return Err(Error::Unsupported("its rope differs between kinds of layers".into()));
    }
    let theta: f64 = rope.or("rope_theta", config.or("rope_theta", 10_000.0)?)?;
    if rope.or("partial_rotary_factor", config.or("partial_rotary_factor", 1.0)?)? != 1.0 {
        return Err(Error::Unsupported("it sets `partial_rotary_factor`".into()));
    }

    let pairs = 0..head_dim / 2;
    let mut table: Vec<_> =
        pairs.map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64)).collect();
    match rope.or("rope_type", rope.or("type", String::from("default"))?)?.as_str() {
        "default" => {}
        "linear" => {
            let factor: f64 = rope.get("factor")?;
            table.iter_mut().for_each(|frequency| *frequency /= factor);
        }
        "llama3" => {
            let (factor, trained): (f64, f64) =
                (rope.get("factor")?, rope.get("original_max_position_embeddings")?);
            let (low, high): (f64, f64) =
                (rope.get("low_freq_factor")?, rope.get("high_freq_factor")?);
            // Pairs that turn often within the trained context stay; slow ones are stretched.
            for frequency in &mut table {
                let kept = ((trained * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                *frequency *= kept + (1.0 - kept) / factor;
            }
        }
        "yarn" => yarn(&rope, theta, &mut table, shape)?,
        // How a GGUF file gives Llama 3's scaling.
        "divisors" => {
            let divisors = rope.list("divisors", vec![1.0; table.len()])?;
            table.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        }
        other => {
            let known = "the known ones are default, linear, llama3, yarn";
            return Err(Error::Unsupported(format!("its rope type is {other:?}; {known}")));
        }
    }
    let table: Vec<_> = table.into_iter().map(|frequency| frequency as f32).collect();
    if !table.iter().chain([&shape.attention_scale]).all(|x| x.is_finite() && *x > 0.0) {
        return Err(config.error("has rope parameters that are not positive"));
    }
    Ok(table)
}

/// Peng et al., arXiv 2309.00071: fast pairs stay, slow ones are stretched, and a ramp joins them.
fn yarn(rope: &Settings, theta: f64, table: &mut [f64], shape: &mut Architecture) -> Result<()> {
    let (limit, pairs) = (shape.context_limit as f64, table.len() as f64);
    let trained = rope.or("original_max_position_embeddings", limit)?;
    let factor = rope.or("factor", limit / trained)?;
    let pair_with = |turns: f64| pairs * (trained / (turns * TAU)).ln() / theta.ln();
    let (mut low, mut high) =
        (pair_with(rope.or("beta_fast", 32.0)?), pair_with(rope.or("beta_slow", 1.0)?));
    if rope.or("truncate", true)? {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
    for (frequency, pair) in table.iter_mut().zip(0..) {
        let length = if high == low { 0.001 } else { high - low };
        let stretched = ((f64::from(pair) - low) / length).clamp(0.0, 1.0);
        *frequency *= 1.0 - stretched + stretched / factor;
    }

    let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let (own, all) = (rope.or("mscale", 0.0)?, rope.or("mscale_all_dim", 0.0)?);
    let usual = if own * all == 0.0 { gain(1.0) } else { gain(own) / gain(all) };
    // It multiplies both the queries and the keys.
    shape.attention_scale *= rope.or("attention_factor", usual)?.powi(2) as f32;
    // Qwen's instructions add YaRN to a config, and leave its limit as it was.
    shape.context_limit = shape.context_limit.max((trained * factor).min(16e6) as usize);
    Ok(())
}
