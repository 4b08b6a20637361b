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
use crate::{Error, Origin, Result};

/// Whether the checkpoint has a tensor, where a family's names differ from one to another.
pub(crate) type Has<'a> = &'a dyn Fn(&str) -> bool;
type Mapping = fn(&Settings, Has) -> Result<Blueprint>;

struct Family {
    /// A config's `model_type`.
    name: &'static str,
    /// What a config's `architectures` has before `ForCausalLM`.
    class: &'static str,
    mapping: Mapping,
}

const FAMILIES: [Family; 13] = [
    Family { name: "llama", class: "Llama", mapping: llama::llama },
    Family { name: "mistral", class: "Mistral", mapping: llama::mistral },
    Family { name: "mixtral", class: "Mixtral", mapping: llama::mixtral },
    Family { name: "granitemoe", class: "GraniteMoe", mapping: llama::granitemoe },
    Family { name: "qwen2", class: "Qwen2", mapping: qwen::qwen2 },
    Family { name: "qwen3", class: "Qwen3", mapping: qwen::qwen3 },
    Family { name: "qwen3_moe", class: "Qwen3Moe", mapping: qwen::qwen3_moe },
    Family { name: "opt", class: "OPT", mapping: opt::opt },
    Family { name: "falcon", class: "Falcon", mapping: falcon::falcon },
    Family { name: "sparsellama", class: "SparseLlama", mapping: llama::llama },
    Family { name: "bamboo", class: "Bamboo", mapping: llama::bamboo },
    Family {
        name: "turbosparsemixtral",
        class: "TurboSparseMixtral",
        mapping: llama::turbosparsemixtral,
    },
    Family { name: "smallthinker", class: "SmallThinker", mapping: llama::smallthinker },
];

impl Family {
    /// By the config's `model_type`, or if it has none, by its class.
    fn of(config: &Settings) -> Result<&'static Self> {
        let (found, name) = match config.find::<String>("model_type")? {
            Some(name) => (FAMILIES.iter().find(|family| family.name == name), name),
            None => {
                let lacking = || config.error("lacks both `model_type` and `architectures`");
                let class = class(config).ok_or_else(lacking)?;
                (FAMILIES.iter().find(|family| family.has_class(&class)), class)
            }
        };
        found.ok_or_else(|| {
            let known = FAMILIES.map(|family| family.name).join(", ");
            Error::Unsupported(format!("its family is {name:?}; the known ones are {known}"))
        })
    }

    /// Publishers differ in their capitals, as in `LLaMAForCausalLM`. A class that ends in `Model`
    /// is the same network without its head.
    fn has_class(&self, class: &str) -> bool {
        let stem = class.strip_suffix("ForCausalLM").or(class.strip_suffix("Model"));
        stem.is_some_and(|stem| stem.eq_ignore_ascii_case(self.class))
    }
}

/// The Python class that saved the checkpoint.
fn class(config: &Settings) -> Option<String> {
    config.find::<Vec<String>>("architectures").ok()??.into_iter().next()
}

/// The `model_type` of the config's family.
pub(crate) fn name(config: &Settings) -> Result<&'static str> {
    Ok(Family::of(config)?.name)
}

/// A checkpoint with its own Python code may borrow a `model_type`, and compute something else.
pub(crate) fn notify_of_other_class(origin: &Origin, config: &Settings) -> Result<()> {
    let family = Family::of(config)?;
    let Some(class) = class(config).filter(|class| !family.has_class(class)) else { return Ok(()) };
    origin.notify(&format!(
        "{} names the class {class:?}, but its `model_type` makes it run as {}ForCausalLM; \
         whatever that class does differently is left out",
        origin.file("config.json").display(),
        family.class
    ))
}

pub(crate) fn blueprint(config: &Settings, has: Has) -> Result<Blueprint> {
    let quantization = config.section("quantization_config");
    if !quantization.is_empty() {
        let method: String = quantization.or("quant_method", "another tool".into())?;
        let why = format!("it is already quantized by {method}; use the original checkpoint");
        return Err(Error::Unsupported(why));
    }
    let mapping = Family::of(config)?.mapping;
    require(config, &[("is_causal", true)])?;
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
