//! Finds a tensor by the role that it plays, under the name that the checkpoint's format gives it.

use crate::Origin;
use crate::source::Source;
use crate::view::{Affine, View};

/// A module's name in each format, without its layer's prefix and without `.weight` or `.bias`.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub transformers: &'static str,
    pub gguf: &'static str,
}

impl Role {
    pub const fn new(transformers: &'static str, gguf: &'static str) -> Self {
        Self { transformers, gguf }
    }
}

/// The tensors whose names share a prefix: those of one layer, or those of the whole checkpoint.
#[derive(Clone)]
pub(crate) struct Scope<'a> {
    /// `None` while only a folder's config is known. No optional tensor is found then.
    source: Option<&'a dyn Source>,
    /// Empty, or ends in a dot.
    prefix: String,
    /// What the checkpoint has in place of `model.` at the start of a name.
    trunk: &'static str,
}

/// Where else checkpoints keep the text model: beside a vision tower, or under an older name.
const OTHER_TRUNKS: [&str; 2] = ["model.language_model.", "backbone."];

impl<'a> Scope<'a> {
    pub fn root(source: Option<&'a dyn Source>) -> Self {
        let is_used = |trunk: &&str| {
            source.is_some_and(|own| own.names().any(|name| name.starts_with(trunk)))
        };
        let trunk = OTHER_TRUNKS.into_iter().find(is_used).unwrap_or("model.");
        Self { source, prefix: String::new(), trunk }
    }

    /// The GGUF file, if the checkpoint is one.
    pub fn gguf(&self) -> Option<&'a Origin<'a>> {
        self.source.map(Source::origin).filter(|origin| origin.is_gguf())
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf().is_some()
    }

    /// The scope of a submodule in transformers. GGUF's names are flat, so there it is this scope.
    pub fn within(&self, module: &str) -> Self {
        if self.is_gguf() || module.is_empty() { self.clone() } else { self.nested(module) }
    }

    /// The scope of a layer. `list` is transformers' name for the layers, such as `model.layers`.
    pub fn layer(&self, list: &str, index: usize) -> Self {
        self.nested(&format!("{}.{index}", if self.is_gguf() { "blk" } else { list }))
    }

    fn nested(&self, module: &str) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..*self }
    }

    /// The full name of something in this scope.
    pub fn path(&self, name: &str) -> String {
        let path = format!("{}{name}", self.prefix);
        path.strip_prefix("model.").map(|rest| format!("{}{rest}", self.trunk)).unwrap_or(path)
    }

    /// Whether the checkpoint has a tensor with this name in this scope.
    pub fn has(&self, name: &str) -> bool {
        self.source.is_some_and(|source| source.has(&self.path(name)))
    }

    /// The stored shape of a GGUF file's tensor. A folder's shapes may not be downloaded yet.
    pub fn gguf_shape(&self, name: &str) -> Option<Vec<usize>> {
        let source = self.source.filter(|_| self.is_gguf())?;
        source.describe(&self.path(name)).ok().map(|stored| stored.shape)
    }

    /// All of the tensor with this name in this scope.
    pub fn view(&self, name: &str, shape: &[usize]) -> View {
        View::whole(self.path(name), shape)
    }

    /// A tensor that is no module's weights. Its `role` has whole names.
    pub fn tensor(&self, role: Role, shape: &[usize]) -> View {
        self.view(self.name(role), shape)
    }

    /// What the checkpoint's format calls `role`.
    pub fn name(&self, role: Role) -> &'static str {
        if self.is_gguf() { role.gguf } else { role.transformers }
    }

    /// A module's weights, and its biases if it is `biased`.
    pub fn module(&self, role: Role, shape: &[usize], biased: bool) -> Affine {
        Affine::module(&self.path(self.name(role)), shape, biased)
    }

    pub fn weights(&self, role: Role, shape: &[usize]) -> View {
        self.module(role, shape, false).weights
    }
}
