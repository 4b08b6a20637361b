"""Parses a template with Jinja's parser, and works out its scopes as Jinja's compiler does."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import jinja2
from jinja2 import nodes
from jinja2.compiler import find_undeclared
from jinja2.ext import Extension, loopcontrols
from jinja2.idtracking import VAR_LOAD_UNDEFINED, Symbols
from jinja2.lexer import TOKEN_INTEGER, Token, TokenStream
from jinja2.parser import Parser

from .meter import OverLimitError, check_bits

# The largest of llama.cpp's templates has 155,000 characters, 37,000 tokens and 21,000 nodes.
MAX_CHARACTERS = 256 << 10
MAX_TOKENS = 50_000

# Jinja's lexer takes up to 300 bytes for each line, each escape in a string and each digit of a
# number, before the limit on tokens can apply.
_MAX_LINES = 20_000
_MAX_BACKSLASHES = 20_000
_MAX_DIGITS = 10_000
_DIGITS = re.compile(r"[\da-fA-F_]+")

_NODE_BYTES = 160
# Jinja's analysis copies a scope's table of names for each branch of an `if`.
_MAX_BRANCHES_TIMES_NAMES = 20_000_000


@dataclass(frozen=True, slots=True)
class ScopeLayout:
    names: int
    """How many variables the scope mentions."""
    unset: tuple[str, ...]
    """Variables that it sets before it reads them. Until then, inner scopes find them undefined."""
    implicit: frozenset[str] = frozenset()
    """Which of `caller`, `kwargs` and `varargs` a macro reads."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _TokenLimits(Extension):
    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for count, token in enumerate(stream):
            if count == MAX_TOKENS:
                raise OverLimitError(f"has more than {MAX_TOKENS:,} names, literals and operators")
            if token.type == TOKEN_INTEGER:
                check_bits(int(token.value).bit_length())
            yield token


def _check_before_lexing(source: str) -> None:
    if len(source) > MAX_CHARACTERS:
        raise OverLimitError(f"is longer than {MAX_CHARACTERS:,} characters")
    if source.count("\n") + source.count("\r") - source.count("\r\n") > _MAX_LINES:
        raise OverLimitError(f"has more than {_MAX_LINES:,} lines")
    if source.count("\\") > _MAX_BACKSLASHES:
        raise OverLimitError(f"has more than {_MAX_BACKSLASHES:,} backslashes")
    if any(run.end() - run.start() > _MAX_DIGITS for run in _DIGITS.finditer(source)):
        raise OverLimitError(f"has more than {_MAX_DIGITS:,} digits in a row")


class Syntax:
    """A template's tree, and the layout of each scope in it."""

    def __init__(self, source: str) -> None:
        _check_before_lexing(source)
        extensions = [_GenerationTag, _TokenLimits, loopcontrols]
        parser = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.root = parser.parse(source)
        self.bytes = _NODE_BYTES * sum(1 for _ in self.root.find_all(nodes.Node))
        """About the memory that the tree takes."""
        branches = sum(1 for _ in self.root.find_all(nodes.If))
        names = len({name.name for name in self.root.find_all(nodes.Name)})
        if branches * names > _MAX_BRANCHES_TIMES_NAMES:
            raise OverLimitError(f"has too many conditions ({branches}) and variables ({names})")
        self._layouts: dict[int, ScopeLayout] = {}
        self._lay_out(self.root, self.root.body, None)

    def layout(self, body: list[nodes.Node]) -> ScopeLayout:
        """The layout of the scope whose statements are `body`."""
        return self._layouts[id(body)]

    def literals(self) -> Iterator[str]:
        """The strings that the template itself can write."""
        for node in self.root.find_all((nodes.Const, nodes.TemplateData)):
            value = node.value if isinstance(node, nodes.Const) else node.data  # type: ignore[attr-defined]
            if isinstance(value, str):
                yield value

    def _lay_out(
        self, owner: nodes.Node, body: list[nodes.Node], outer: Symbols | None, **branch: str
    ) -> None:
        symbols = Symbols(outer)
        symbols.analyze_node(owner, **branch)
        unset = [
            n for n, ref in symbols.refs.items() if symbols.loads[ref][0] == VAR_LOAD_UNDEFINED
        ]
        implicit: set[str] = set()
        if isinstance(owner, nodes.Macro | nodes.CallBlock):
            implicit = find_undeclared(body, ("caller", "kwargs", "varargs"))
        self._layouts[id(body)] = ScopeLayout(len(symbols.refs), tuple(unset), frozenset(implicit))
        self._find_scopes(body, symbols)

    def _find_scopes(self, body: list[nodes.Node], symbols: Symbols) -> None:
        for node in body:
            match node:
                case nodes.If():
                    self._find_scopes([*node.body, *node.elif_, *node.else_], symbols)
                case nodes.For():
                    self._lay_out(node, node.body, symbols, for_branch="body")
                    self._lay_out(node, node.else_, symbols, for_branch="else")
                case (
                    nodes.Macro()
                    | nodes.CallBlock()
                    | nodes.AssignBlock()
                    | nodes.FilterBlock()
                    | nodes.With()
                    | nodes.Block()
                ):
                    self._lay_out(node, node.body, symbols)
