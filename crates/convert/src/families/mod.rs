//! One mapping for each `model_type`. Defaults are those of transformers' config classes.

mod decoder;
mod falcon;
mod ffn;
mod llama;
mod opt;
mod qwen;
mod rope;

use crate::blueprint::Blueprint;
use crate::settings::Settings;
use crate::{Error, Result};

/// Whether the checkpoint has a tensor, where a family's names differ from one to another.
pub(crate) type Has<'a> = &'a dyn Fn(&str) -> bool;
type Mapping = fn(&Settings, Has) -> Result<Blueprint>;

const FAMILIES: [(&str, Mapping); 13] = [
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("mixtral", llama::mixtral),
    ("granitemoe", llama::granitemoe),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_moe", qwen::qwen3_moe),
    ("opt", opt::opt),
    ("falcon", falcon::falcon),
    ("sparsellama", llama::llama),
    ("bamboo", llama::bamboo),
    ("turbosparsemixtral", llama::turbosparsemixtral),
    ("smallthinker", llama::smallthinker),
];

pub(crate) fn blueprint(config: &Settings, has: Has) -> Result<Blueprint> {
    let quantization = config.section("quantization_config");
    if !quantization.is_empty() {
        let method: String = quantization.or("quant_method", "another tool".into())?;
        let why = format!("it is already quantized by {method}; use the original checkpoint");
        return Err(Error::Unsupported(why));
    }
    let family: String = config.get("model_type")?;
    let Some((_, mapping)) = FAMILIES.iter().find(|(name, _)| *name == family) else {
        let known = FAMILIES.map(|(name, _)| name).join(", ");
        let why = format!("its family is {family:?}; the known ones are {known}");
        return Err(Error::Unsupported(why));
    };
    let predictor_threshold = config.or("sparse_threshold", 0.0f32)?.clamp(-1e30, 1e30);
    Ok(Blueprint { predictor_threshold, ..mapping(config, has)? })
}

/// Refuses a config in which one of these flags is not as given.
fn require(config: &Settings, flags: &[(&str, bool)]) -> Result<()> {
    for &(key, wanted) in flags {
        if config.or(key, wanted)? != wanted {
            return Err(Error::Unsupported(format!("its `{key}` is {}", !wanted)));
        }
    }
    Ok(())
}
