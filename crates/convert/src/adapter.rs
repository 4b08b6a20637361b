//! Refuses adapters, such as LoRA. Converting the weights beside one would give the base model.

use crate::source::gguf::Metadata;
use crate::{Error, Origin, Result};

/// The file by which transformers knows that a folder has an adapter.
pub(crate) const CONFIG: &str = "adapter_config.json";
const FILES: [&str; 3] = [CONFIG, "adapter_model.safetensors", "adapter_model.bin"];
const HOW_TO_MERGE: &str = "merge it into its base model with PEFT's `merge_and_unload`";

/// The first of an adapter's files that a folder has.
pub(crate) fn file_in(origin: &Origin) -> Option<&'static str> {
    FILES.into_iter().find(|name| origin.has_file(name))
}

pub(crate) fn refuse_files(origin: &Origin) -> Result<()> {
    let Some(name) = file_in(origin) else { return Ok(()) };
    Err(Error::Unsupported(format!(
        "{} is part of an adapter, such as LoRA; {HOW_TO_MERGE}, or move the adapter's files away \
         to run any weights beside them as they are",
        origin.file(name).display()
    )))
}

pub(crate) fn refuse_gguf(metadata: &Metadata) -> Result<()> {
    let is_adapter = matches!(metadata.text("general.type"), Ok(Some("adapter")));
    if is_adapter || metadata.keys().any(|key| key == "adapter.type") {
        return Err(metadata.unsupported(
            "is an adapter, such as LoRA, and not a model; merge it into its base model with \
             llama.cpp's `llama-export-lora`",
        ));
    }
    Ok(())
}

/// A model that was saved with its adapter unmerged has the adapter's tensors among its own.
pub(crate) fn refuse_tensors<'a>(mut names: impl Iterator<Item = &'a str>) -> Result<()> {
    let Some(name) = names.find(|name| name.contains(".lora_")) else { return Ok(()) };
    Err(Error::Unsupported(format!("{name} is part of a LoRA adapter; {HOW_TO_MERGE}")))
}
