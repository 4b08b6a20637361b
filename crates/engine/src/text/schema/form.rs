//! What an answer must keep to.

use llguidance::toktrie::TokTrie;

/// The byte at which a [`Guide`] lets the value begin. No token that is drawn has it.
pub(super) const HANDOVER_BYTE: u8 = 2;
/// The byte that a [`Guide`] allows only in prose, where a stop string may end the answer. No token
/// that is drawn has it.
pub(super) const PROSE_BYTE: u8 = 3;

/// Whether a token with this byte is ruled out. No text has the byte that marks a special token.
pub(super) fn is_reserved(byte: &u8) -> bool {
    [TokTrie::SPECIAL_TOKEN_MARKER, HANDOVER_BYTE, PROSE_BYTE].contains(byte)
}

/// The rules of an answer. By default it has none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Form {
    /// The grammar of all but the value: reasoning, prose and tool calls.
    pub guide: Option<Guide>,
    /// What the answer is. With a guide, it starts where the guide says.
    pub value: Option<ValueForm>,
}

/// A grammar over the text of a reply, in which control tokens are spelled out.
///
/// Two bytes have a meaning of their own: 2 stands where the value begins, and 3 is allowed
/// wherever a stop string may end the answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Guide {
    /// The grammar, in llguidance's dialect of Lark.
    pub lark: String,
    /// JSON schemas, which the grammar calls `@schema0`, `@schema1` and so on.
    pub schemas: Vec<String>,
    /// The only control tokens that the reply may have, besides those that end it.
    pub control_tokens: Vec<u32>,
}

/// The kinds of value that an answer can be held to.
#[derive(Clone, Debug, PartialEq)]
pub enum ValueForm {
    /// The text of a JSON schema.
    Json(String),
    /// A regular expression that matches the whole value.
    Regex(String),
}

impl Form {
    /// Whether any text will do.
    pub fn is_free(&self) -> bool {
        self.guide.is_none() && self.value.is_none()
    }

    /// The option to blame if following the form fails.
    pub(crate) fn option(&self) -> &'static str {
        match self.value {
            Some(ValueForm::Json(_)) => "json_schema",
            Some(ValueForm::Regex(_)) => "regex",
            None => "tools",
        }
    }
}
