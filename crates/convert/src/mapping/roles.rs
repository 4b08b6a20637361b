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
}

impl<'a> Scope<'a> {
    pub fn root(source: Option<&'a dyn Source>) -> Self {
        Self { source, prefix: String::new() }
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
        if self.is_gguf() { self.clone() } else { self.nested(module) }
    }

    /// The scope of a layer. `list` is transformers' name for the layers, such as `model.layers`.
    pub fn layer(&self, list: &str, index: usize) -> Self {
        self.nested(&format!("{}.{index}", if self.is_gguf() { "blk" } else { list }))
    }

    fn nested(&self, module: &str) -> Self {
        Self { source: self.source, prefix: format!("{}{module}.", self.prefix) }
    }

    /// The full name of something in this scope.
    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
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

    /// A module's weights, and its biases if it is `biased`.
    pub fn module(&self, role: Role, shape: &[usize], biased: bool) -> Affine {
        let name = if self.is_gguf() { role.gguf } else { role.transformers };
        Affine::module(&self.path(name), shape, biased)
    }

    pub fn weights(&self, role: Role, shape: &[usize]) -> View {
        self.module(role, shape, false).weights
    }
}
