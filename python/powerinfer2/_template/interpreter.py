"""Renders a template by walking its tree.

Jinja would translate the tree to Python and compile that. It folds constants on the way, however
large, and the compilation cannot be interrupted and takes up to 55 MiB for real templates.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from enum import Enum
from typing import Any, ClassVar, Self

from jinja2 import TemplateRuntimeError, Undefined, nodes
from jinja2.runtime import LoopContext, Macro
from jinja2.utils import Namespace, missing

from .costs import as_text, look_up
from .meter import SLOT_BYTES, Meter, OverLimitError, TextBuffer
from .sandbox import Sandbox
from .syntax import ScopeLayout, Syntax

_MAX_ARGUMENTS = 1024
_VARIABLE_BYTES = 3 * SLOT_BYTES
# A scope's own table, its text buffer, and the interpreter's frames while it is open.
_SCOPE_BYTES = 2048
_STEPS_PER_SCOPE = 4
_NO_NAMES = ScopeLayout(0, ())
_TEST_OF_COMPARISON = {"gteq": "ge", "lteq": "le", "notin": "in"}


class _Jump(Enum):
    BREAK = "break"
    CONTINUE = "continue"


class _Scope(dict[str, Any]):
    """The variables of a loop's turn, a macro's call or a block. Leaving it frees them."""

    __slots__ = ("_bytes", "_meter", "is_open", "outer")

    def __init__(self, meter: Meter, layout: ScopeLayout, outer: "_Scope | None") -> None:
        self._meter, self.outer, self.is_open = meter, outer, True
        self._bytes = _SCOPE_BYTES + _VARIABLE_BYTES * layout.names
        meter.spend(_STEPS_PER_SCOPE + len(layout.unset) // 4)
        meter.hold(self._bytes)
        for name in layout.unset:
            self[name] = missing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()
        self.is_open = False
        self._meter.release(self._bytes)


class _Loop(LoopContext):
    """The `loop` variable. To know the length of a lazy sequence, it has to hold the rest."""

    _meter: Meter

    @property
    def length(self) -> int:
        if self._length is None and not isinstance(self._iterable, Sized):
            rest = self._meter.listed(self._iterator)
            self._iterator = iter(rest)
            self._length = self.index + (self._after is not missing) + len(rest)
        return super().length


class Interpreter:
    """One rendering. A kind of node that has no method here cannot be used."""

    def __init__(self, syntax: Syntax, meter: Meter) -> None:
        self._syntax, self._meter, self._sandbox = syntax, meter, Sandbox(meter)

    def render(self, variables: Mapping[str, Any]) -> str:
        body, out = self._syntax.root.body, TextBuffer(self._meter, self._meter.limits.characters)
        with _Scope(self._meter, _NO_NAMES, None) as given, self._scope(body, given) as scope:
            given.update(self._sandbox.globals)
            given.update(variables)
            self._refuse_jump(self._run(body, scope, out))
        return out.text()

    def _scope(self, body: list[nodes.Node], outer: _Scope) -> _Scope:
        return _Scope(self._meter, self._syntax.layout(body), outer)

    def _refuse_jump(self, jump: _Jump | None) -> None:
        if jump:
            raise TemplateRuntimeError(f"`{jump.value}` is outside a loop")

    # Statements. Each returns the `break` or `continue` that ended it, if any.

    def _run(self, body: list[nodes.Node], scope: _Scope, out: TextBuffer) -> _Jump | None:
        self._meter.spend(len(body))
        for node in body:
            if (run := self._STATEMENTS.get(type(node))) is None:
                raise TemplateRuntimeError("it loads another template or sets `autoescape`")
            if jump := run(self, node, scope, out):
                return jump
        return None

    def _output(self, node: nodes.Output, scope: _Scope, out: TextBuffer) -> None:
        for child in node.nodes:
            out.write(as_text(self._meter, self._value(child, scope)))

    def _if(self, node: nodes.If, scope: _Scope, out: TextBuffer) -> _Jump | None:
        if self._value(node.test, scope):
            return self._run(node.body, scope, out)
        for branch in node.elif_:
            if self._value(branch.test, scope):
                return self._run(branch.body, scope, out)
        return self._run(node.else_, scope, out) if node.else_ else None

    def _for(self, node: nodes.For, scope: _Scope, out: TextBuffer) -> _Jump | None:
        return self._loop(node, self._value(node.iter, scope), scope, out, 0)

    def _loop(
        self, node: nodes.For, items: Any, outer: _Scope, out: TextBuffer, depth: int
    ) -> _Jump | None:
        def recurse(inner_items: Any, _: object, depth: int) -> str:
            inner = TextBuffer(self._meter)
            self._refuse_jump(self._loop(node, inner_items, outer, inner, depth))
            return inner.text()

        self._meter.spend(2 * _STEPS_PER_SCOPE)
        if node.test:
            items = self._passing(node.target, node.test, items, outer)
        loop = _Loop(items, Undefined, recurse if node.recursive else None, depth)  # type: ignore[arg-type]
        loop._meter = self._meter
        # As in Jinja, `else` runs unless some turn reached the end of the body.
        finished_a_turn = False
        for item, _ in self._meter.track(loop, _SCOPE_BYTES):
            with self._scope(node.body, outer) as scope:
                scope["loop"] = loop
                self._bind(node.target, item, scope)
                jump = self._run(node.body, scope, out)
            if jump is _Jump.BREAK:
                break
            finished_a_turn |= jump is None
        if finished_a_turn or not node.else_:
            return None
        with self._scope(node.else_, outer) as scope:
            return self._run(node.else_, scope, out)

    def _passing(
        self, target: nodes.Node, test: nodes.Node, items: Iterable[Any], outer: _Scope
    ) -> Iterator[Any]:
        for item in items:
            with _Scope(self._meter, _NO_NAMES, outer) as scope:
                self._bind(target, item, scope)
                if not self._value(test, scope):
                    continue
                # Jinja passes on the names that it has unpacked, so a pair arrives as a tuple.
                item = self._value(target, scope)
            yield item

    def _bind(self, target: nodes.Node, value: Any, scope: _Scope) -> None:
        if type(target) is nodes.Name:
            scope[target.name] = value
        elif isinstance(target, nodes.NSRef):
            namespace = self._name(target, scope)
            if not isinstance(namespace, Namespace):
                raise TemplateRuntimeError("cannot assign attribute on non-namespace object")
            if not hasattr(namespace, target.attr):
                self._meter.track(namespace, _VARIABLE_BYTES)
            namespace[target.attr] = value
        elif isinstance(target, nodes.Tuple):
            count, items = len(target.items), iter(value)
            self._meter.spend(_STEPS_PER_SCOPE + count)
            values = [item for _, item in zip(range(count + 1), items, strict=False)]
            if len(values) != count:
                raise ValueError(f"line {target.lineno} needs exactly {count} values to unpack")
            for own, item in zip(target.items, values, strict=True):
                self._bind(own, item, scope)

    def _assign(self, node: nodes.Assign, scope: _Scope, out: TextBuffer) -> None:
        self._bind(node.target, self._value(node.node, scope), scope)

    def _capture(
        self, node: nodes.AssignBlock | nodes.FilterBlock, outer: _Scope, out: TextBuffer
    ) -> _Jump | None:
        captured = TextBuffer(self._meter)
        with self._scope(node.body, outer) as scope:
            if jump := self._run(node.body, scope, captured):
                return jump
            text = captured.text()
            value = self._filter(node.filter, scope, text) if node.filter else text
        if isinstance(node, nodes.AssignBlock):
            self._bind(node.target, value, outer)
        else:
            out.write(as_text(self._meter, value))
        return None

    def _with(self, node: nodes.With, outer: _Scope, out: TextBuffer) -> _Jump | None:
        with self._scope(node.body, outer) as scope:
            for target, value in zip(node.targets, node.values, strict=True):
                self._bind(target, self._value(value, outer), scope)
            return self._run(node.body, scope, out)

    def _block(self, node: nodes.Block, outer: _Scope, out: TextBuffer) -> None:
        with self._scope(node.body, outer) as scope:
            self._refuse_jump(self._run(node.body, scope, out))

    def _define(self, node: nodes.Macro, scope: _Scope, out: TextBuffer) -> None:
        scope[node.name] = self._macro(node, node.name, scope)

    def _call_block(self, node: nodes.CallBlock, scope: _Scope, out: TextBuffer) -> None:
        result = self._call(node.call, scope, caller=self._macro(node, "caller", scope))
        out.write(as_text(self._meter, result))

    def _macro(self, node: nodes.Macro | nodes.CallBlock, name: str, outer: _Scope) -> Macro:
        """Jinja's `Macro` matches a call's arguments to the parameters, and then calls `run`."""
        declared = [parameter.name for parameter in node.args]
        implicit = self._syntax.layout(node.body).implicit
        extras = [n for n in ("caller", "kwargs", "varargs") if n in implicit and n not in declared]

        def run(*values: Any) -> str:
            if not outer.is_open:
                raise TemplateRuntimeError(f"`{name}` is called outside the block that defines it")
            self._meter.spend(2 * _STEPS_PER_SCOPE + len(values))
            out = TextBuffer(self._meter)
            with self._scope(node.body, outer) as scope:
                scope.update(zip(declared + extras, values, strict=True))
                for extra in extras:
                    self._meter.track(scope[extra])
                for index, parameter in enumerate(declared, len(node.defaults) - len(declared)):
                    if scope[parameter] is missing and index >= 0:
                        scope[parameter] = self._value(node.defaults[index], scope)
                self._refuse_jump(self._run(node.body, scope, out))
            return out.text()

        self._meter.spend(2 * _STEPS_PER_SCOPE + len(declared))
        takes = [extra in extras for extra in ("kwargs", "varargs")]
        macro = Macro(self._sandbox, run, name, declared, *takes, "caller" in implicit, False)  # type: ignore[call-arg]
        return self._meter.track(macro, _SCOPE_BYTES + SLOT_BYTES * len(declared))

    _STATEMENTS: ClassVar[dict[type, Callable[..., _Jump | None]]] = {
        nodes.Output: _output,
        nodes.If: _if,
        nodes.For: _for,
        nodes.Break: lambda *_: _Jump.BREAK,
        nodes.Continue: lambda *_: _Jump.CONTINUE,
        nodes.Assign: _assign,
        nodes.AssignBlock: _capture,
        nodes.FilterBlock: _capture,
        nodes.With: _with,
        nodes.Block: _block,
        nodes.Macro: _define,
        nodes.CallBlock: _call_block,
    }

    # Expressions

    def _value(self, node: nodes.Node, scope: _Scope) -> Any:
        self._meter.steps += 1  # The next statement checks the limit.
        if type(node) is nodes.Const:
            return node.value
        return self._EXPRESSIONS[type(node)](self, node, scope)

    def _values(self, items: list[nodes.Expr], scope: _Scope) -> list[Any]:
        # The list counts before it is full, since its last item may be a macro that recurses.
        values: list[Any] = self._meter.track([], SLOT_BYTES * len(items))
        self._meter.spend(_STEPS_PER_SCOPE)
        for item in items:
            values.append(self._value(item, scope))
        return values

    def _name(self, node: nodes.Name | nodes.NSRef, scope: _Scope | None) -> Any:
        name = node.name
        while scope is not None and name not in scope:
            scope = scope.outer
            self._meter.steps += 1
        if scope is None or (value := scope[name]) is missing:
            self._meter.spend(_STEPS_PER_SCOPE)
            return self._meter.track(Undefined(name=name))
        return value

    def _tuple(self, node: nodes.Tuple, scope: _Scope) -> tuple[Any, ...]:
        return self._meter.track(tuple(self._values(node.items, scope)))

    def _dict(self, node: nodes.Dict, scope: _Scope) -> dict[Any, Any]:
        result: dict[Any, Any] = self._meter.track({}, _VARIABLE_BYTES * len(node.items))
        for pair in node.items:
            key = self._value(pair.key, scope)
            look_up(self._meter, result, key)
            result[key] = self._value(pair.value, scope)
        return result

    def _attribute(self, node: nodes.Getattr, scope: _Scope) -> Any:
        return self._sandbox.getattr(self._value(node.node, scope), node.attr)

    def _item(self, node: nodes.Getitem, scope: _Scope) -> Any:
        value, index = self._value(node.node, scope), node.arg
        if isinstance(index, nodes.Slice):
            bounds = [n and self._value(n, scope) for n in (index.start, index.stop, index.step)]
            return self._sandbox.slice(value, slice(*bounds))
        key = self._value(index, scope)
        if type(value) is _Loop and isinstance(key, str):
            return self._sandbox.getattr(value, key)
        return self._sandbox.getitem(value, key)

    def _arithmetic(self, node: nodes.BinExpr, scope: _Scope) -> Any:
        # A long sum leans left. Walking down it in a loop spares Python's stack.
        chain = [node]
        while type(chain[-1].left) is type(node):
            chain.append(chain[-1].left)
        value = self._value(chain[-1].left, scope)
        for link in reversed(chain):
            value = self._sandbox.operate(node.operator, value, self._value(link.right, scope))
        return value

    def _sign(self, node: nodes.UnaryExpr, scope: _Scope) -> Any:
        return self._meter.track(
            self._sandbox.unop_table[node.operator](self._value(node.node, scope))
        )

    def _concatenate(self, node: nodes.Concat, scope: _Scope) -> str:
        values = self._values(node.nodes, scope)
        return self._meter.joined([as_text(self._meter, value) for value in values])

    def _compare(self, node: nodes.Compare, scope: _Scope) -> bool:
        left = self._value(node.expr, scope)
        for operand in node.ops:
            right = self._value(operand.expr, scope)
            test = _TEST_OF_COMPARISON.get(operand.op, operand.op)
            if bool(self._sandbox.apply_test(test, left, right)) == (operand.op == "notin"):
                return False
            left = right
        return True

    def _and(self, node: nodes.And, scope: _Scope) -> Any:
        return self._value(node.left, scope) and self._value(node.right, scope)

    def _or(self, node: nodes.Or, scope: _Scope) -> Any:
        return self._value(node.left, scope) or self._value(node.right, scope)

    def _choose(self, node: nodes.CondExpr, scope: _Scope) -> Any:
        if self._value(node.test, scope):
            return self._value(node.expr1, scope)
        if node.expr2:
            return self._value(node.expr2, scope)
        self._meter.spend(_STEPS_PER_SCOPE)
        return self._meter.track(Undefined(f"the inline `if` on line {node.lineno} has no `else`"))

    def _arguments(
        self, node: nodes.Call | nodes.Filter | nodes.Test, scope: _Scope
    ) -> tuple[list[Any], dict[str, Any]]:
        if not (node.args or node.kwargs or node.dyn_args or node.dyn_kwargs):
            return [], {}
        arguments = self._values(node.args, scope)
        spread = self._meter.listed(self._value(node.dyn_args, scope)) if node.dyn_args else ()
        named = self._value(node.dyn_kwargs, scope) if node.dyn_kwargs else {}
        count = len(arguments) + len(spread) + len(node.kwargs) + len(named)
        if count > _MAX_ARGUMENTS:
            raise OverLimitError(f"passes more than {_MAX_ARGUMENTS} arguments in one call")
        # Each layer of the call copies the arguments.
        self._meter.track(arguments, 2 * _VARIABLE_BYTES * count).extend(spread)
        self._meter.steps += count
        keywords: list[Any] = node.kwargs
        return arguments, dict(
            **{own.key: self._value(own.value, scope) for own in keywords}, **named
        )

    def _filter(self, node: nodes.Filter, scope: _Scope, captured: str = "") -> Any:
        """The first filter of a block has no operand: it takes the `captured` text."""
        if isinstance(node.node, nodes.Filter):
            value = self._filter(node.node, scope, captured)
        else:
            value = self._value(node.node, scope) if node.node else captured
        return self._sandbox.call_filter(node.name, value, *self._arguments(node, scope))

    def _test(self, node: nodes.Test, scope: _Scope) -> Any:
        value = self._value(node.node, scope)
        arguments, options = self._arguments(node, scope)
        return self._sandbox.apply_test(node.name, value, *arguments, **options)

    def _call(self, node: nodes.Call, scope: _Scope, **caller: Macro) -> Any:
        callee = self._value(node.node, scope)
        arguments, options = self._arguments(node, scope)
        return self._sandbox.call_value(callee, arguments, options | caller)

    _EXPRESSIONS: ClassVar[dict[type, Callable[..., Any]]] = {
        nodes.TemplateData: lambda self, node, scope: node.data,
        nodes.Name: _name,
        nodes.List: lambda self, node, scope: self._values(node.items, scope),
        nodes.Tuple: _tuple,
        nodes.Dict: _dict,
        nodes.Getattr: _attribute,
        nodes.Getitem: _item,
        nodes.Add: _arithmetic,
        nodes.Sub: _arithmetic,
        nodes.Mul: _arithmetic,
        nodes.Div: _arithmetic,
        nodes.FloorDiv: _arithmetic,
        nodes.Mod: _arithmetic,
        nodes.Pow: _arithmetic,
        nodes.Neg: _sign,
        nodes.Pos: _sign,
        nodes.Concat: _concatenate,
        nodes.Compare: _compare,
        nodes.And: _and,
        nodes.Or: _or,
        nodes.Not: lambda self, node, scope: not self._value(node.node, scope),
        nodes.CondExpr: _choose,
        nodes.Filter: _filter,
        nodes.Test: _test,
        nodes.Call: _call,
    }
