//! Makes the one chat template that a `.pi2` file has from those that a checkpoint has.

use serde::Deserialize;

use super::{PROCESSOR_TEMPLATE, TEMPLATE, TOOL_TEMPLATE};
use crate::settings::Settings;
use crate::{Error, Origin, Result};

const MAX_TEMPLATE_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

/// Files of their own win over the tokenizer's config, as in transformers. `bos` is the token
/// that the template must start a prompt with, if it is not left to the template.
pub(super) fn read(
    origin: &Origin,
    settings: &Settings,
    bos: Option<&str>,
) -> Result<Option<String>> {
    let (mut plain, mut tool_use) = (origin.text(TEMPLATE)?, origin.text(TOOL_TEMPLATE)?);
    if plain.is_none() {
        let templates = match settings.find("chat_template")? {
            None => Settings::optional(origin, PROCESSOR_TEMPLATE)?.find("chat_template")?,
            templates => templates,
        };
        match templates {
            Some(Templates::One(template)) => plain = Some(template),
            Some(Templates::Named(all)) => {
                let named = |name| all.iter().find(|own| own.name == name);
                plain = named("default").map(|own| own.template.clone());
                tool_use = tool_use.or(named("tool_use").map(|own| own.template.clone()));
            }
            None => {}
        }
    }
    let [plain, tool_use] = [plain, tool_use].map(|template| match (template, bos) {
        (Some(template), Some(bos)) => Some(starting_with_bos(template, bos)),
        (template, _) => template,
    });
    let template = match (plain, tool_use) {
        (Some(plain), Some(tool_use)) => Some(format!(
            "{{% if tools %}}\n{}{{%+ else %}}\n{}{{%+ endif %}}",
            as_block(&tool_use),
            as_block(&plain)
        )),
        (plain, tool_use) => plain.or(tool_use),
    };
    if template.as_ref().is_some_and(|template| template.len() > MAX_TEMPLATE_BYTES) {
        let why = format!("has a chat template over the limit of {MAX_TEMPLATE_BYTES} bytes");
        return Err(Error::checkpoint(origin.path, why));
    }
    Ok(template)
}

/// Makes a template write BOS first, unless it does so itself. Some write it only for certain
/// messages, so unless it is plainly the first thing in the source, the rendered text decides.
fn starting_with_bos(template: String, bos: &str) -> String {
    let first_expression = template.strip_prefix("{{").and_then(|rest| rest.split("}}").next());
    let is_bos = |expression: &str| expression.trim_matches(['-', ' ']) == "bos_token";
    if template.starts_with(bos) || first_expression.is_some_and(is_bos) {
        return template;
    }
    format!(
        "{{% set whole_prompt %}}\n{}{{%+ endset %}}\
         {{{{ '' if whole_prompt.startswith(bos_token) else bos_token }}}}{{{{ whole_prompt }}}}",
        as_block(&template)
    )
}

/// A whole template, to go between two tags and write what it would alone. Jinja drops one line
/// break at the end of a source. It also drops one after a tag, so the opening tag must have its
/// own, and any indent before a tag, so the closing tag must start with `{%+`.
fn as_block(template: &str) -> &str {
    let without = |ending| template.strip_suffix(ending);
    without("\r\n").or_else(|| without("\n")).unwrap_or(template)
}
