"""Jinja's sandbox, with the additions of transformers, in which each operation is paid for."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, NoReturn, Self

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Cycler, Joiner, Namespace
from markupsafe import Markup

from . import costs
from .meter import SLOT_BYTES, Meter, character_bytes
from .sizes import CHARACTERS_SCANNED_PER_STEP, charge_visit, printed_size

_STEPS_PER_CALL = 8
_STEPS_PER_LOOKUP = 2
# A lazy filter's generators and their frames.
_LAZY_BYTES = 1024
# Text that is marked `safe` escapes what is added to it, as in `&#34;`, and copies the result.
_MARKUP_FACTOR = 12
_DICT_ATTRIBUTES = frozenset(dir(dict))
# A filter's price cannot see into these, so its `attribute` must not either.
_OPAQUE: tuple[type, ...] = (LoopContext, Macro, Cycler, Joiner, type({}.keys()), type({}.values()))
_DIGITS = re.compile(r"\d+")

# These filters read every item, and their prices need to see the items first.
_READS_ALL = {"list", "join", "sort", "groupby", "min", "max", "unique", "sum", "batch", "slice"}
# These return a value that exists already, or a part of one.
_SELECTS = {"default", "d", "first", "last", "random", "attr", "min", "max", "get", "length"}


class _Lazy:
    """The result of a filter such as `map`. Each item is paid for when it is read."""

    def __init__(self, meter: Meter, items: Iterator[object]) -> None:
        self._meter, self._items = meter, items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        self._meter.spend(_STEPS_PER_LOOKUP)
        item = next(self._items)
        return self._meter.track(item) if type(item) is tuple else item


class _Formatter(SandboxedFormatter):
    """`str.format`, paid for field by field, because a field's width can come from another."""

    def __init__(self, sandbox: "Sandbox", form: str) -> None:
        super().__init__(sandbox)
        self._meter = sandbox.meter
        self._meter.spend(_STEPS_PER_CALL * (form.count("{") + form.count("}")))
        self._written = len(form) + SLOT_BYTES * (form.count("{") + form.count("}"))
        self._meter.reserve(8 * self._written)

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if conversion or not isinstance(value, str):
            self._meter.reserve(printed_size(self._meter, value).bytes)
        return super().convert_field(value, conversion)

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._meter.spend(len(format_spec))
        width = sum(int(digits[0]) for digits in _DIGITS.finditer(format_spec))
        self._meter.reserve(8 * (width + costs.FLOAT_CHARACTERS))
        field = super().format_field(value, format_spec)
        self._written += len(field)
        self._meter.reserve(self._written * (4 + character_bytes(field)))
        return field


def _is_callers(owner: object) -> bool:
    """Whether a method's `owner` came in a variable, and is nothing that a template can make."""
    kind = owner if isinstance(owner, type) else type(owner)
    return kind is ModuleType or kind.__module__ not in ("builtins", "markupsafe")


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Sandbox(ImmutableSandboxedEnvironment):
    """One rendering's environment. Filters such as `map` look up and call through it as well."""

    def __init__(self, meter: Meter) -> None:
        super().__init__(cache_size=0)
        self.meter = meter
        self.filters["tojson"] = _tojson
        functions = {
            **self.globals,
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        self.globals = {name: self._priced(name, functions[name]) for name in costs.FUNCTIONS}
        self._context = Context(self, {}, None, {})

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Nearly all lookups are of a message's key or a namespace's variable, and need no checks.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            self.meter.steps += 1
            return obj[attribute] if attribute in obj else self._undefined(obj, attribute)
        if type(obj) is Namespace and attribute[:1] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        self.meter.spend(_STEPS_PER_CALL)
        return self._found(super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        self.meter.spend(_STEPS_PER_LOOKUP)
        is_name = type(argument) is str and len(argument) < CHARACTERS_SCANNED_PER_STEP
        if is_name and type(obj) is dict and argument in obj:
            return obj[argument]
        if isinstance(obj, _OPAQUE):
            return self._undefined(obj, "[]")
        if type(obj) is dict:
            costs.look_up(self.meter, obj, argument)
        if not is_name and type(argument) is not int:  # It is hashed, and an error may quote it.
            self.meter.reserve(printed_size(self.meter, argument).bytes)
        return self._found(super().getitem(obj, argument))

    def _undefined(self, obj: object, name: str) -> jinja2.Undefined:
        self.meter.spend(_STEPS_PER_LOOKUP)
        return self.meter.track(jinja2.Undefined(obj=obj, name=name))

    def _found(self, value: Any) -> Any:
        """A lookup makes a new object for a method, and for what is undefined."""
        if isinstance(value, jinja2.Undefined) or callable(value):
            self.meter.spend(_STEPS_PER_LOOKUP)
            self.meter.track(value)
        return value

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        is_method = isinstance(value, BuiltinMethodType | MethodType)
        if not is_method or value.__name__ not in ("format", "format_map"):
            return None
        if type(form := value.__self__) is not str:
            return None  # `call_value` refuses the methods that have no price.

        def format_text(*arguments: Any, **fields: Any) -> str:
            if value.__name__ == "format_map":
                (fields,), arguments = arguments, ()
            return self.meter.track(_Formatter(self, form).vformat(form, arguments, fields))

        return format_text

    def operate(self, symbol: str, left: Any, right: Any) -> Any:
        """A binary arithmetic operator."""
        size = costs.OPERATORS[symbol](self.meter, left, right)
        if isinstance(left, Markup) or isinstance(right, Markup):
            size *= _MARKUP_FACTOR
        self.meter.spend(4)
        self.meter.reserve(size)
        return self.meter.track(self.binop_table[symbol](left, right))

    def slice(self, value: Any, bounds: slice) -> Any:
        self.meter.spend(_STEPS_PER_CALL)
        self.meter.reserve(costs.sliced(self.meter, value, bounds))
        return self.meter.track(value[bounds])

    def apply_test(self, name: Any, value: Any, /, *arguments: Any, **options: Any) -> Any:
        price = self._price_of("test", costs.TESTS, name)
        if name == "in":
            (items,) = (*arguments, *options.values())
            if isinstance(items, Iterator):
                return any(self.apply_test("eq", item, value) for item in items)
        self.meter.spend(_STEPS_PER_LOOKUP)
        self.meter.reserve(price(self.meter, value, *arguments, **options))
        test: Any = self.tests[name]
        return (
            test(self, value) if name in ("filter", "test") else test(value, *arguments, **options)
        )

    def call_test(
        self, name: str, value: Any, args: Any = None, kwargs: Any = None, *_: Any, **__: Any
    ) -> Any:
        self.meter.spend(_STEPS_PER_LOOKUP)
        return self.apply_test(name, value, *args, **kwargs)

    def call_filter(  # type: ignore[override]
        self, name: str, value: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **_: Any
    ) -> Any:
        price = self._price_of("filter", costs.FILTERS, name)
        if name in _READS_ALL or (name in ("reverse", "urlencode") and isinstance(value, Iterator)):
            value = self.meter.listed(value)
        size = self._pay(price, (value, *args), kwargs)
        result = super().call_filter(name, value, args, kwargs, self._context)
        if name in _SELECTS:
            return self._found(result)
        if result is value:
            return result
        if not isinstance(result, Iterator):
            return self._made(result, has_new_items=name in ("dictsort", "groupby"))
        if name in _READS_ALL:  # Its generator would hold copies that the meter cannot see.
            result, size = iter(self.meter.listed(result)), 0
        hidden = _LAZY_BYTES + size + 3 * SLOT_BYTES * (len(args) + len(kwargs))
        return self.meter.track(_Lazy(self.meter, result), hidden)

    def call_value(self, callee: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Macros and global functions pay for themselves. The caller's own functions are free."""
        self.meter.spend(_STEPS_PER_CALL)
        if isinstance(callee, Macro):
            return callee(*arguments, **options)
        if not self.is_safe_callable(callee):
            raise SecurityError(f"{type(callee).__name__} is not safely callable")
        if not isinstance(callee, (BuiltinMethodType, MethodType)):
            return callee(*arguments, **options)
        owner = callee.__self__
        if isinstance(owner, LoopContext | Cycler):
            if callee.__name__ == "changed":
                charge_visit(self.meter, arguments)
            return callee(*arguments, **options)
        kind = next((kind for kind in costs.METHODS if isinstance(owner, kind)), None)
        if kind is None and _is_callers(owner):
            return callee(*arguments, **options)
        name = callee.__name__
        price = self._price_of("method", costs.METHODS.get(kind or object, {}), name)
        if name == "join":
            arguments = [self.meter.listed(items) for items in arguments]
        self._pay(price, (owner, *arguments), options)
        result = callee(*arguments, **options)
        if name in _SELECTS or result is owner:
            return result
        return self._made(result, has_new_items=kind is str)

    def _priced(self, name: str, function: Any) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if name in ("dict", "namespace"):
                arguments = tuple(
                    own if isinstance(own, Mapping) else self.meter.listed(own) for own in arguments
                )
            size = self._pay(costs.FUNCTIONS[name], arguments, options)
            result = function(*arguments, **options)
            # The meter cannot see into a namespace or a cycler.
            hidden = 0 if isinstance(result, str | dict) else size + SLOT_BYTES * len(arguments)
            return self.meter.track(result, hidden)

        return call

    def _price_of(self, kind: str, prices: Mapping[str, costs.Price], name: object) -> costs.Price:
        if not isinstance(name, str):
            raise TypeError(f"the name of a {kind} must be a string")
        if name not in prices:
            raise SecurityError(f"there is no {kind} {name[:64]!r} for chat templates")
        return prices[name]

    def _pay(self, price: costs.Price, arguments: Sequence[Any], options: Mapping[str, Any]) -> int:
        self.meter.spend(_STEPS_PER_CALL + len(arguments) + len(options))
        size = price(self.meter, *arguments, **options)
        if arguments and isinstance(arguments[0], Markup):
            size *= _MARKUP_FACTOR
        self.meter.reserve(size)
        return size

    def _made(self, result: Any, *, has_new_items: bool) -> Any:
        if has_new_items and isinstance(result, list | tuple):
            self.meter.spend(2 * len(result))
            for item in result:
                if isinstance(item, tuple):  # One of `groupby`'s pairs, with its list.
                    self.meter.track(item[1])
                self.meter.track(item)
        return self.meter.track(result)
