//! Rotary frequencies. Their scaling is worked out here, so that the engine needs only a table.

use std::f64::consts::TAU;

use crate::settings::Settings;
use crate::{Error, Result};

/// Radians per position, for each pair of a head's dimensions.
pub(crate) fn frequencies(config: &Settings, head_dim: usize) -> Result<Vec<f32>> {
    let legacy = config.section("rope_scaling");
    let rope = if legacy.is_empty() { config.section("rope_parameters") } else { legacy };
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
        other => {
            let why =
                format!("its rope type is {other:?}; the known ones are default, linear, llama3");
            return Err(Error::Unsupported(why));
        }
    }
    let table: Vec<_> = table.into_iter().map(|frequency| frequency as f32).collect();
    if !table.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0) {
        return Err(config.error("has rope parameters that are not positive"));
    }
    Ok(table)
}
