"""The interpreter renders as Jinja's compiler does, and no template outruns its meter."""

import contextlib
import json
import random
import tracemalloc

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from powerinfer2 import TemplateError
from powerinfer2._template.meter import Limits, Meter, OverLimitError
from powerinfer2._template.template import Template

MESSAGES = [
    {"role": "system", "content": " Be <brief>.\n\nIt's é 😀 ", "n": 3},
    {"role": "user", "content": "b a\tB", "n": 1, "items": [1, 2.5, None, {"k": True}]},
    {"role": "user", "content": "", "n": 2},
]
VARIABLES = {"a": "given", "pairs": [["x", 1], ["y", 2]]}
# Far below the real limits, so that reaching them is quick.
LIMITS = Limits(steps=20_000, memory=1 << 20, characters=100_000)

REFERENCE = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
REFERENCE.filters["tojson"] = lambda value, **how: json.dumps(
    value, **{"ensure_ascii": False} | how
)


def render(source, limits=LIMITS):
    with Meter(limits) as meter:
        return Template(source, {}).render(MESSAGES, VARIABLES, meter, add_generation_prompt=True)


def reference(source):
    return REFERENCE.from_string(source).render(VARIABLES, messages=MESSAGES)


EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, 7 % 4, 2 ** 70, -(1), +1, 1 - 2 - 3, 'ab' * 2, 2 * [1], (1,) + (2,)
1 < 2 <= 2, 3 > 2 >= 3, 1 != 1, 'a' in t, 'z' not in t, 'role' in m, [1] in [[1]], 3 in range(4)
0 or '' or 'c', 1 and [], not m, 'x' if u, 'x' if u else 'y', a ~ 1 ~ none ~ u ~ [a] ~ m
t[1:-1], t[::-2], messages[1:], messages[9], m.nothing, m['n'], messages[1]['items'], pairs.0.1
m.items() | list, m.keys() | list, m.values() | list, m.get('n'), m.get('z', 0), m.copy()
t.split(), t.split('e', 1), t.rsplit(' ', 1), t.splitlines(), t.partition('<'), t.strip(' B')
t.upper(), t.title(), t.replace('e', 'EE', 1), t.find('b'), t.rindex('e'), t.count('e')
t.startswith((' ', 'x')), t.isdigit(), 'a'.center(5, '*'), '7'.zfill(3), 'a\tb'.expandtabs(3)
'-'.join(m), ','.join(messages | map(attribute='role')), pairs.index(['y', 2]), [1, 1].count(1)
'%s %5.2f %*d%%' % (m, 1, 3, 2), '%(n)03d' % m, '%s-%s' | format(1, a), '%(z)s' | format(z=1)
'{} {!r:>9} {x[role]:{w}}'.format(1, a, x=m, w=8), '{role}'.format_map(m), '{0.n}'.format(m)
t | trim, t | capitalize, t | title, t | lower, t | center(40), t | wordcount, t | urlencode
t | indent(2, true), t | indent('> ', blank=true), t | wordwrap(4), t | truncate(9), t | e
(t | safe) + '<', '<' + (t | safe), (t | safe).replace('e', '&'), t | striptags, m | pprint
(t * 200) | striptags, m | striptags, u | striptags
t | replace('e', 3), t | reverse, t | list, t | length, m | string, 'a.com' | urlize, m | xmlattr
'3' | int, 'x' | int(7), '2.5' | float, -2 | abs, 2.55 | round(1, 'floor'), 2000 | filesizeformat
u | default(1), '' | d('e', true), u | length, u | list, u | items | list, u | trim, [] | first
messages | tojson, m | tojson(indent=2, sort_keys=true), m | tojson(separators=(',', ':'))
messages | selectattr('role', 'eq', 'user') | map(attribute='n') | list, messages | last
messages | rejectattr('content') | first, [1, 2, 3] | select('odd') | map('string') | join('+')
messages | sort(attribute='role,n', reverse=true), m | dictsort, messages | groupby('role')
messages | max(attribute='n'), [2, 1] | min, messages | sum(attribute='n'), pairs | sum(start=[])
['a', 'A', 'b'] | unique | list, range(5) | batch(2, 0) | list, range(5) | slice(2) | list
messages | join('|', attribute='role'), pairs | reverse | list, m | attr('n'), m | items | list
2 in [1, 2] | select, 'user' is in(messages | map(attribute='role')), ([] | select) and 'lazy'
m is mapping, t is sequence, u is undefined, 4 is divisibleby(num=2), a is lower, 'e' is filter
dict(pairs, z=3), dict(m | items), {'a': 1, (1, 2): [3]}, namespace(m, z=1), range(*[1, 3])
cycler(1, 2).next(), joiner()(), dict(**m), lipsum(1, false, 5, 6).split() | length
"""
STATEMENTS = [
    "{% for m in messages if m.content %}{{ loop.index }}/{{ loop.length }}{{ loop.last }}"
    "{{ loop['revindex0'] }}{{ loop.previtem }}{{ loop.cycle(1, 2) }}{{ loop.changed(m.role) }}"
    "{% endfor %}",
    "{% for x in [1, 2, 3] | select %}{{ loop.nextitem }}{{ loop.length }}{{ x }}{% endfor %}",
    "{% for k, v in pairs if v %}{{ k }}{{ loop.nextitem }}{% endfor %}",
    "{% for x in [[1, [2]], 3] recursive %}{{ loop.depth }}"
    "{{ loop(x) if x is iterable else x }}{% endfor %}",
    "{% macro f(x, y=x ~ '!', z=2) %}{{ x }}{{ y }}{{ varargs }}{{ kwargs }}{% endmacro %}"
    "{{ f(1) }}{{ f(1, 2, 3, 4, k=5) }}{{ f() }}{{ f }}",
    "{% macro f() %}<{{ caller(1) }}>{% endmacro %}{% call(x) f() %}{{ x }}{{ a }}{% endcall %}",
    "{% set x | upper | trim %} {{ a }} {% endset %}{% filter replace('G', '_') %}{{ x }}"
    "{% endfilter %}",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n, x = ns.n + m.n, 1 %}"
    "{% endfor %}{{ ns.n }}{{ x }}{{ ns.other }}",
    "{% for m in messages %}{{ a }}{% endfor %}{% set a = 1 %}{{ a }}",
    "{% raw %}{{ a }}{% endraw %}{% block b %}{{ a }}{% endblock %}{% print a %}",
    "{{ " + " + ".join(["a"] * 60) + " }}",
]


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().splitlines())
def test_expressions_are_as_in_jinja(expression):
    source = "{% set m = messages[0] %}{% set t = m.content %}{{ [" + expression + "] }}"
    assert render(source) == reference(source)


@pytest.mark.parametrize("source", STATEMENTS)
def test_statements_are_as_in_jinja(source):
    assert render(source) == reference(source)


def random_statements(rng, depth, in_loop=False, in_macro=False):
    """Few names and many scopes, so that every rule of shadowing is met."""

    def body(in_loop=False, in_macro=in_macro):
        return random_statements(rng, depth - 1, in_loop, in_macro)

    def statement():
        name, other = rng.choice("abc"), rng.choice("abc")
        value = rng.choice([other, f"{other} ~ {rng.randrange(9)}", "0", "1"])
        items = rng.choice(["[]", "[0, 7]", f"[0, 7, {other}] if {name}"])
        kinds = [lambda: f"[{{{{ {name} }}}}]", lambda: f"{{% set {name} = {value} %}}"]
        if in_loop:
            jump = rng.choice(["break", "continue"])
            kinds.append(
                lambda: f"{{{{ loop.index }}}}{{% if {name} %}}{{% {jump} %}}{{% endif %}}"
            )
        if not in_macro:
            kinds.append(lambda: f"{{{{ f({value}) if f else '' }}}}")
        if depth:
            kinds += [
                lambda: f"{{% if {value} %}}{body(in_loop)}{{% endif %}}",
                lambda: (
                    f"{{% if {name} %}}{body(in_loop)}{{% elif {other} %}}{body(in_loop)}"
                    f"{{% else %}}{body(in_loop)}{{% endif %}}"
                ),
                lambda: (
                    f"{{% for {name} in {items} %}}{body(True)}{{% else %}}{body()}{{% endfor %}}"
                ),
                lambda: f"{{% with {name} = {value} %}}{body(in_loop)}{{% endwith %}}",
                lambda: f"{{% set {name} %}}{body()}{{% endset %}}",
                lambda: f"{{% filter upper %}}{body()}{{% endfilter %}}",
                lambda: f"{{% macro f({name}) %}}{body(in_macro=True)}{{% endmacro %}}",
            ]
        return rng.choice(kinds)()

    return "".join(statement() for _ in range(rng.randint(1, 4)))


def test_scopes_are_as_in_jinja():
    for seed in range(100):
        source = random_statements(random.Random(seed), 2) + "{{ a }}{{ b }}{{ c }}"
        assert render(source) == reference(source), source


@pytest.mark.parametrize(
    "source",
    [
        "{{ u.x }}",
        "{{ 1 + 'a' }}",
        "{{ pairs.append(1) }}",
        "{{ '{0.__class__.__mro__}'.format(a) }}",
        "{{ range.__globals__.x }}",
        "{{ a | nothing }}",
        "{% set x, y = [1] %}",
        "{% set a.x = 1 %}",
        "{% include 'other' %}",
    ],
)
def test_what_fails_in_jinja_fails(source):
    with pytest.raises((jinja2.TemplateError, TypeError, ValueError)):
        reference(source)
    with pytest.raises(TemplateError):
        render(source)


def repeated(statement, start="'x'", times=100_000):
    return (
        f"{{% set ns = namespace(v={start}) %}}"
        f"{{% for i in range({times}) %}}{statement}{{% endfor %}}"
    )


def grown(value, start="'x'", times=100_000):
    return repeated(f"{{% set ns.v = {value} %}}", start, times)


# `s` and `z` are equal, and each has 2^60 leaves in 60 tuples.
SHARED = (
    grown("(ns.v, ns.v)", times=60)
    + "{% set s = ns.v %}"
    + grown("(ns.v, ns.v)", times=60)
    + "{% set z = ns.v %}"
)
HUGE = """
'x' * 2000000000; 2000000000 * [1]; 9 ** (9 ** 9); 1 | round(-999999999)
('f' * 9999) | int(0, 16) * 2; '%2000000000d' % 1; '%.*f' % (2000000000, 1)
'%(a(b))999999999s' % {'a(b)': 1}; '%999999999d' is odd; '%999999999s' | format(1)
('%(t)s' * 999) % {'t': t}; '{:2000000000}'.format(1); '{:{}{}}'.format(1, 99999, 9999)
('{0}' * 999).format(t); '{a:.999999999f}'.format_map({'a': 1.0}); t | center(2000000000)
t.center(2000000000); t.ljust(2000000000); t.rjust(2000000000); t.zfill(2000000000)
'\\t'.expandtabs(2000000000); t | indent(2000000000); ('\\n' * 999) | indent(t)
t | wordwrap(1, wrapstring=t); range(999) | join(t); t.join(t); ([t] * 999) | join
t.replace('', t); t | replace('x', t); [1] | batch(2000000000, 0) | list
[1] | slice(2000000000) | list; [[1]] | tojson(indent=2000000000)
([1] * 999) | tojson(separators=(t, t)); lipsum(2000000000); lipsum(1, max=2000000000)
strftime_now('%999Y' * 999); ([t] * 999) | map('upper') | list; ([t] * 999) | sort
([[1] * 999] * 999) | sum(start=[]); ('ab ' * 99999).split(); ('😀' * 99999) | list
('<a>b' * 99999) | striptags; ('&lt;' * 99999) | striptags; ('ab ' * 99999) | striptags
('ab\\n' * 99999).splitlines(); ('ab ' * 99999) | title; ('<' * 500000) | e
(t | safe) + '<' * 500000; (t * 9).rfind('xy' + t); (t * 9).strip('y' * 9999 + 'x'); t | pprint
dict(*('x' * 99999)); [t] * 999; range(100000) | map('string') | select('eq', 'x') | list
[1] | map(attribute='a.' * 99999) | list
"""
EXPLODING = """
s; s ~ ''; s == z; s < z; s in [z]; s in [z] | select; s in {}; {s: 1}; {}[s]; {}.get(s); s | string
s | tojson; [s] | join; '%s' % [s]; '{}'.format(s); '{!r}'.format(s); [s, z] | sort; [s, z] | max
[s] | unique | list; [s].index(z); [s].count(z); [s] | select('eq', z) | list; namespace(v=s)
dict([(s, 1)]); raise_exception(s); s | trim; s is lower; s | replace('a', 'b'); {1: s}.values()
{1: s}.items() == {1: z}.items(); [1] | map(attribute=s) | list; s | urlencode; s is filter
namespace(items={1: s}.items) | xmlattr
"""


def each(expressions):
    return expressions.strip().replace("\n", "; ").split("; ")


GREEDY = {
    "loops": repeated("{% for j in range(100000) %}{% endfor %}"),
    "filtered loops": repeated("{% for j in range(100000) if false %}{% endfor %}"),
    "output": repeated("x" * 999),
    "set block": "{% set b %}" + repeated("x" * 999) + "{% endset %}",
    "filter block": "{% filter first %}" + repeated("x" * 999) + "{% endfilter %}",
    "doubling by +": grown("ns.v + ns.v"),
    "doubling by ~": grown("ns.v ~ ns.v"),
    "doubling a list": grown("ns.v + ns.v", "[1]"),
    "doubling in a block": repeated("{% set ns.v %}{{ ns.v }}{{ ns.v }}{% endset %}"),
    "doubling by escapes": grown("ns.v | tojson"),
    "squaring": grown("ns.v * ns.v", "3"),
    "many values": grown("ns.v + ['x' * 50000 ~ i]", "[]"),
    "many namespaces": grown("namespace(next=ns.v, text='x' * 50000)"),
    "many slices": grown("[ns.v, ('x' * 50000)[1:]]"),
    "many pieces": grown("[ns.v, ('x' * 50000 + ' y').split(' ')[0]]"),
    "many variables": "".join(f"{{% set v{i} = 'x' * 50000 %}}" for i in range(200)),
    "lazy filters": grown("ns.v | select"),
    "a deep key": grown("(ns.v,)", times=200) + "{{ {ns.v: 1} }}",
    "a cycle": grown("ns", times=1) + "{{ ns }}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "recursion that holds": "{% macro f(t) %}{{ f(t[1:]) }}{% endmacro %}{{ f('x' * 99999) }}",
    "exponential recursion": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}"
    "{% endmacro %}{{ f(40) }}",
    "recursive loops": "{% for i in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 40 }}"
    "{% endfor %}",
    "changed": SHARED + "{% for v in [s, z] %}{{ loop.changed(v) }}{% endfor %}",
    **{own: "{% set t = 'x' * 9999 %}{{ " + own + " }}" for own in each(HUGE)},
    **{own: SHARED + "{{ " + own + " }}" for own in each(EXPLODING)},
}


@pytest.mark.parametrize("source", GREEDY.values(), ids=GREEDY)
def test_a_greedy_template_is_stopped_before_it_allocates(source):
    template = Template(source, {})
    tracemalloc.start()
    try:
        with Meter(LIMITS) as meter, pytest.raises(OverLimitError):
            template.render(MESSAGES, {}, meter, add_generation_prompt=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.25 * LIMITS.memory


def test_values_that_are_dropped_are_refunded():
    """It allocates ten times the limit in all."""
    assert render(grown("ns.v ~ 'x' * 2000", "''", 100) + "{{ ns.v | length }}") == "200000"


@pytest.mark.parametrize(
    "expression",
    ["a.encode()", "(1).to_bytes(2000000000, 'big')", "a.maketrans(a, a)", "{}.fromkeys(a)"],
)
def test_a_method_without_a_price_is_refused(expression):
    with pytest.raises(TemplateError, match="there is no method"):
        render("{{ " + expression + " }}")


def test_a_filters_attribute_cannot_reach_what_its_price_did_not_see():
    assert render(SHARED + "{{ [cycler(s)] | join(attribute='current') }}") == ""


def test_constants_are_not_folded():
    assert render("{% if false %}{{ 'x' * 2000000000 }}{{ 9 ** (9 ** 9) }}{% endif %}ok") == "ok"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ a }}" * 150_000, "longer than"),
        ("{{ [" + "1," * 30_000 + "] }}", "names, literals and operators"),
        ("{{ " + "(" * 5000 + ")" * 5000 + " }}", "nested too deeply"),
        ("{{ " + "9" * 5000 + " }}", "broken"),
        ("{{ 0x" + "f" * 5000 + " }}", "1024 bits"),
        ("{% " + "x" * 5000 + " %}", "broken"),
    ],
    ids=lambda value: value[:20],
)
def test_a_template_that_is_costly_to_parse(source, complaint):
    with pytest.raises(TemplateError, match=complaint) as refusal:
        Template(source, {})
    assert len(str(refusal.value)) < 700


@pytest.mark.parametrize("repeats", [9_000, 19_000, 120_000])
@pytest.mark.parametrize(
    ("form", "part"),
    [
        ("{{ %s }}", "1"),
        ("{{ 0x%s }}", "f"),
        ("{{ 1.%s1 }}", "1_"),
        ("{{ '%s' }}", "\\n"),
        ("%s", "\N{GRINNING FACE}\n"),
        ("%s", "\N{GRINNING FACE}\r"),
    ],
)
def test_lexing_takes_little_memory(form, part, repeats):
    source = form % (part * repeats)
    tracemalloc.start()
    try:
        with contextlib.suppress(TemplateError):
            Template(source, {})
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()
