//! Respells the stages of a `tokenizer.json` of version 2, which `tokenizers` 1.0 writes, as the
//! version 1 stages that do the same.

use serde_json::{Value, json};

use super::tokenizer_json::TokenizerJson;

/// Rewrites the stages of `file` in place. `is_byte_level` is the word model's `byte_level` flag.
pub(super) fn respell(file: &mut TokenizerJson, is_byte_level: bool) -> Result<(), String> {
    for stage in [&mut file.normalizer, &mut file.pre_tokenizer, &mut file.decoder] {
        respell_patterns(stage);
    }
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let steps = [
        piece_normalizer(&file.piece_normalizer)?,
        file.pre_tokenizer.take(),
        if is_byte_level { bytes } else { Value::Null },
    ];
    let steps = Vec::from_iter(steps.into_iter().filter(|step| !step.is_null()));
    file.pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
    file.post_processor = post_processor(&file.post_processor);
    Ok(())
}

/// A regex has become an object that also names its syntax, and some fields have gained defaults.
fn respell_patterns(stage: &mut Value) {
    match stage {
        Value::Array(steps) => steps.iter_mut().for_each(respell_patterns),
        Value::Object(fields) => {
            if let Some(regex) = fields.get_mut("Regex").filter(|regex| regex.is_object()) {
                *regex = regex["pattern"].take();
            }
            if fields.get("type").is_some_and(|kind| kind == "Split") {
                fields.entry("behavior").or_insert("Isolated".into());
                fields.entry("invert").or_insert(false.into());
            }
            fields.values_mut().for_each(respell_patterns);
        }
        _ => {}
    }
}

/// Marks the spaces in each stretch of text between added tokens, or puts one before it.
fn piece_normalizer(stage: &Value) -> Result<Value, String> {
    let or = |key: &str, default| stage[key].as_str().unwrap_or(default);
    let (mark, scheme) = match stage["type"].as_str() {
        None if stage.is_null() => return Ok(Value::Null),
        Some("PrefixSpace") => (" ", "always"),
        Some("Metaspace") if or("whitespace_match", "only_space") == "only_space" => {
            (or("replacement", "▁"), or("prepend", "always"))
        }
        _ => return Err(format!("its piece normalizer is not supported: {stage}")),
    };
    Ok(json!({"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme, "split": false}))
}

/// Keeps only the token that starts a text, which is all that the engine takes from this stage.
fn post_processor(stage: &Value) -> Value {
    let Some(bos) = stage["single"][0]["ids"][0].as_u64() else { return Value::Null };
    json!({"type": "BertProcessing", "cls": ["", bos], "sep": ["", bos]})
}
