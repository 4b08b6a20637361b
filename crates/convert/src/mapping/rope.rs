//! Rotary frequencies. Their scaling is worked out here, so that the engine needs only a table.

use std::f64::consts::TAU;

use engine::format::Architecture;

use crate::blueprint::{LongRope, Rope};
use crate::settings::Settings;
use crate::{Error, Result};

/// A config's rope parameters, under their old key or their new one.
pub(crate) fn parameters(config: &Settings) -> Settings {
    let legacy = config.section("rope_scaling");
    if legacy.is_empty() { config.section("rope_parameters") } else { legacy }
}

/// Radians per position, for each pair of a head's dimensions. YaRN also sharpens the attention.
pub(crate) fn frequencies(config: &Settings, shape: &mut Architecture) -> Result<Vec<f32>> {
    let rope = parameters(config);
    if rope.mentions("full_attention") || rope.mentions("sliding_attention") {
        return Err(Error::Unsupported("its rope differs between kinds of layers".into()));
    }
    if rotary_share(config, &rope)? != 1.0 {
        return Err(Error::Unsupported("it sets `partial_rotary_factor`".into()));
    }
    let Rope { frequencies, gain, long } = own(config, &rope, shape.head_dim, shape)?;
    if long.is_some() {
        return Err(Error::Unsupported(
            "its rope type is \"longrope\", which only Phi-3 may have".into(),
        ));
    }
    // The gain is on every dimension of both the queries and the keys.
    shape.attention_scale *= gain.powi(2) as f32;
    Ok(frequencies)
}

fn rotary_share(config: &Settings, rope: &Settings) -> Result<f64> {
    rope.or("partial_rotary_factor", config.or("partial_rotary_factor", 1.0)?)
}

/// The rope of a layer that may turn only the first dimensions of its heads.
pub(crate) fn partial(
    config: &Settings,
    rope: &Settings,
    shape: &mut Architecture,
) -> Result<Rope> {
    let head_dim = shape.head_dim;
    let dim = config.or("rotary_dim", (head_dim as f64 * rotary_share(config, rope)?) as usize)?;
    if !(2..=head_dim).contains(&dim) {
        return Err(config.error(format_args!("rotates {dim} dimensions of heads of {head_dim}")));
    }
    own(config, rope, dim, shape)
}

/// The rotation of `dim` dimensions that the parameters `rope` of a `config` describe. YaRN raises
/// the limit on the context.
pub(crate) fn own(
    config: &Settings,
    rope: &Settings,
    dim: usize,
    shape: &mut Architecture,
) -> Result<Rope> {
    let theta: f64 = rope.or("rope_theta", config.or("rope_theta", 10_000.0)?)?;
    let mut table: Vec<_> =
        (0..dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / dim as f64)).collect();
    let (mut gain, mut long, mut turning) = (1.0, None, table.len());
    let rounded = |table: Vec<f64>| {
        let table: Vec<_> = table.into_iter().map(|frequency| frequency as f32).collect();
        let is_sound = table.iter().all(|x| x.is_finite() && *x > 0.0);
        is_sound
            .then_some(table)
            .ok_or_else(|| config.error("has rope parameters that are not positive"))
    };
    let divided = |table: &[f64], key| -> Result<Vec<f64>> {
        let divisors = rope.list(key, vec![1.0; table.len()])?;
        Ok(table.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect())
    };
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
        "yarn" => gain = yarn(rope, theta, &mut table, shape)?,
        // How a GGUF file gives Llama 3's scaling, and Gemma's pairs that do not turn.
        "divisors" => table = divided(&table, "divisors")?,
        // Only the fastest pairs turn, at the frequencies that they would have in the whole head.
        "proportional" => {
            let factor: f64 = rope.or("factor", 1.0)?;
            table.iter_mut().for_each(|frequency| *frequency /= factor);
            turning = (rotary_share(config, rope)? * table.len() as f64) as usize;
        }
        // Ding et al., arXiv 2402.13753.
        "longrope" => {
            const TRAINED: &str = "original_max_position_embeddings";
            let beyond: usize = config.find(TRAINED)?.map_or_else(|| rope.get(TRAINED), Ok)?;
            let factor = rope.or("factor", shape.context_limit as f64 / beyond as f64)?.max(1.0);
            gain =
                rope.or("attention_factor", (1.0 + factor.ln() / (beyond as f64).ln()).sqrt())?;
            long =
                Some(LongRope { beyond, frequencies: rounded(divided(&table, "long_factor")?)? });
            table = divided(&table, "short_factor")?;
        }
        other => {
            let known = "the known ones are default, linear, llama3, longrope, proportional, yarn";
            return Err(Error::Unsupported(format!("its rope type is {other:?}; {known}")));
        }
    }
    rounded(vec![gain * gain])?;
    let mut frequencies = rounded(table)?;
    frequencies.iter_mut().skip(turning).for_each(|frequency| *frequency = 0.0);
    Ok(Rope { frequencies, gain: gain.abs(), long })
}

/// Peng et al., arXiv 2309.00071: fast pairs stay, slow ones are stretched, and a ramp joins them.
/// Returns the gain of the dimensions that turn.
fn yarn(rope: &Settings, theta: f64, table: &mut [f64], shape: &mut Architecture) -> Result<f64> {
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

    // Qwen's instructions add YaRN to a config, and leave its limit as it was.
    shape.context_limit = shape.context_limit.max((trained * factor).min(16e6) as usize);
    rope.or("attention_factor", usual)
}
