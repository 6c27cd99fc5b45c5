"""A run's identity follows the plain Python values that a function reads. No model is needed to see that."""

import re

import pytest

import mechplan as mp
from mechplan.core.store.folder import open_folder

IMPORTS = """
import enum, functools, re
from collections import OrderedDict, defaultdict
import pandas as pd, xarray as xr
MANY = {f"key{number}": 1.0 for number in range(70)}
"""
ENUM = "class K({}):\n A = 1\n def bonus(self): return 0\nk = K.A\nf = lambda w: k.bonus()"
MEMO = "def f(w):\n if w not in T: T[w] = len(w)\n return T[w] * T.get('scale', 1)"
COUNT = "def f(w):\n T['calls'] += 1\n return T['key5']"

# The source of a function f, a change that alters what it returns, and what the refusal names.
CHANGED = {
    "regex": ("P = re.compile('x' * 300 + '|a')\nf = lambda w: bool(P.match(w))", "P = re.compile('x' * 300)", ": P"),
    "order": ("T = {'a': 1, 'b': 2}\nf = lambda w: next(iter(T))", "T = {'b': 2, 'a': 1}", "T's order"),
    "order, and a lookup": ("T = dict(b=1, a=2)\nf = lambda w: [T[w], *T]", "T['b'] = T.pop('b')", "T's order"),
    "inner order": ("T = {'a': dict(x=1, y=2)}\nf = lambda w: [*T['a']]", "T['a'] = dict(y=2, x=1)", "['a']'s order"),
    "factory": ("T = defaultdict(int)\nf = lambda w: T[w]", "T = defaultdict(lambda: 1)", "T's default"),
    "a key that was read": ("T = defaultdict(float)\nf = lambda w: T[w]", "T['a'] = 3.0", "T['a']"),
    "the same, by a lambda": ("T = defaultdict(lambda: 0.5)\nf = lambda w: T[w]", "T['a'] = 3.0", "T['a']"),
    "a long defaultdict": ("T = defaultdict(float, MANY, a=1.0)\nf = lambda w: T[w]", "T['a'] = 3.0", "T['a']"),
    "beside a count": (f"T = dict(MANY, calls=0)\n{COUNT}", "T['key5'] = 3", "T['key5']"),
    "beside a memo": (f"T = {{}}\n{MEMO}", "T['scale'] = 3", "T['scale']"),
    "a long list": ("T = [0] * 70\ndef f(w):\n T[0] += 1\n return T[5]", "T[5] = 3", "T[5]"),
    "a dict that is stored": ("T = {'a': 1}\ndef f(w):\n x = {}\n x[w] = T\n return str(x)", "T['a'] = 2", "T['a']"),
    "a log that is read": ("T = {'c': 1}\ndef f(w):\n T[w] = 0\n return T['c']", "T['c'] = 2", "T['c']"),
    "a dict's attribute": ("T = OrderedDict()\nT.scale = 1\nf = lambda w: T.scale", "T.scale = 2", "T.scale"),
    "coordinates": (
        "X = xr.DataArray([1, 2], {'w': ['a', 'b']})\nf = lambda w: int(X.sel(w=w))",
        "X['w'] = ['b', 'a']",
        "X.coords['w']",
    ),
    "dimensions": ("X = xr.DataArray([1, 2], dims='w')\nf = lambda w: X.dims", "X = X.rename(w='v')", "X.dims"),
    "a series' name": (
        "S = pd.Series([1], name='a')\nf = lambda w: S.to_frame().shape + (S.name,)",
        "S.name = 0",
        "S.",
    ),
    "an Enum's method": (ENUM.format("enum.Enum"), "K.bonus = lambda self: 1", "its code"),
    "an IntEnum's method": (ENUM.format("enum.IntEnum"), "K.bonus = lambda self: 1", "its code"),
    "a number's field": ("class N(float): pass\nn = N(1)\nn.k = 1\nf = lambda w: vars(n)['k']", "n.k = 2", "n.k"),
    "a number": ("class N(float): pass\nn = N(1)\nf = lambda w: n + 0", "n = N(2)", ": n"),
    "dispatch": ("g = functools.singledispatch(lambda w: 0)\nf = lambda w: g(w)", "g.register(str, len)", "g.registry"),
}
# The source of f, and something that alters no result.
UNCHANGED = {
    "order, under lookups": (
        "T = dict(a=1, b=2)\nf = lambda w: w in T and T[w.lower()] + T.get(w)",
        "T['a'] = T.pop('a')",
    ),
    "a log, tried before": ("T = {}\ndef f(w):\n T[w.lower()] = 1\nf('c')", "T.clear()"),
    "a defaultdict, read since": ("T = defaultdict(float, MANY)\nf = lambda w: T[w]", "f('c')"),
    "a count in a long dict": (f"T = dict(MANY, calls=0)\n{COUNT}", "f('c')"),
    "a memo, filled in another order": (f"T = {{}}\n{MEMO}", "T.clear(); f('b'); f('a')"),
    "a factory that counts": (
        "T = defaultdict(iter(range(9)).__next__)\nf = lambda w: T[w]",
        "assert T == dict(a=0, b=1)",
    ),
    "flags": ("K = enum.Flag('K', 'A B')\nk = K.A\nf = lambda w: k.value", "K.A | K.B; ~k"),
}


def kernel(source):
    scope = {"__name__": "__main__"}
    exec(IMPORTS + source, scope)
    return scope


def call(scope, out):
    with open_folder(out, {"metric": scope["f"]}) as folder:
        values = [scope["f"](word) for word in "ab"]
        folder.save("piece", {})
    return values


@pytest.mark.parametrize(("source", "change", "named"), CHANGED.values(), ids=CHANGED)
def test_a_change_is_refused_and_named(source, change, named, tmp_path):
    scope = kernel(source)
    first = call(scope, tmp_path)
    assert call(scope, tmp_path) == call(kernel(source), tmp_path) == first
    exec(change, scope)
    with pytest.raises(mp.InputError, match=re.escape(named)):
        call(scope, tmp_path)
    assert call(scope, None) != first


@pytest.mark.parametrize(("source", "change"), UNCHANGED.values(), ids=UNCHANGED)
def test_what_alters_no_result_resumes(source, change, tmp_path):
    scope = kernel(source)
    first = call(scope, tmp_path)
    exec(change, scope)
    assert call(scope, tmp_path) == call(kernel(source), tmp_path) == first


def test_a_long_table_that_no_call_changes_is_one_digest(tmp_path):
    call(kernel("f = lambda w: MANY.get(w)"), tmp_path)
    assert "key5" not in (tmp_path / "run.json").read_text()
