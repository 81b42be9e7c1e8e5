"""Named sizes. A `Dim` is a number, or a formula in the sizes that only a run will tell.

A formula is kept as a sum of products, so two ways to write one size compare as equal:

    (batch * length * 8) // (batch * 4) == 2 * length

What cannot be multiplied out, such as `length // 2` or `min(length, 512)`, is an `Atom`, as a name
is. Every name stands for a size of at least 1.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....ops.sizes import UnsupportedError


class Atom(NamedTuple):
    """A part of a formula that cannot be multiplied out.

    `length` is `Atom("name", ("length",))`, and `n // 2` is `Atom("floor_divide", (n, 2))`.
    """

    kind: str
    parts: tuple[Any, ...]


Product = tuple[Atom, ...]


@dataclass(frozen=True)
class Formula:
    """`terms` has each product of atoms with its factor. The empty product is the constant."""

    terms: tuple[tuple[Product, int], ...]

    def __add__(self, other: Any) -> Dim:
        total = Counter(dict(self.terms))
        total.update(terms_of(other))
        return _from_terms(total)

    def __mul__(self, other: Any) -> Dim:
        total: Counter[Product] = Counter()
        for ours, factor in self.terms:
            for theirs, their_factor in terms_of(other).items():
                total[tuple(sorted((*ours, *theirs), key=repr))] += factor * their_factor
        return _from_terms(total)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Any) -> Dim:
        return self + -other

    def __rsub__(self, other: Any) -> Dim:
        return -self + other

    def __floordiv__(self, other: Any) -> Dim:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Dim:
        return _quotient(other, self)

    def __mod__(self, other: Any) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Dim:
        return other - other // self * self

    __radd__, __rmul__ = __add__, __mul__


Dim = int | Formula
Shape = tuple[Dim, ...]


def terms_of(dim: Any) -> dict[Product, int]:
    if isinstance(dim, Formula):
        return dict(dim.terms)
    if not isinstance(dim, int | np.integer):
        raise TypeError(f"a size is computed with {dim!r}, which is no whole number")
    return {(): int(dim)}


def _from_terms(terms: Mapping[Product, int]) -> Dim:
    kept = {product: factor for product, factor in terms.items() if factor}
    if not any(kept):
        return kept.get((), 0)
    return Formula(tuple(sorted(kept.items(), key=repr)))


def of_atom(kind: str, *parts: Any) -> Formula:
    return Formula((((Atom(kind, parts),), 1),))


def named(name: str) -> Formula:
    return of_atom("name", name)


def as_atom(dim: Dim) -> Atom | None:
    """The atom, if the dim is nothing but one."""
    (product, factor), *others = terms_of(dim).items()
    return product[0] if len(product) == 1 and factor == 1 and not others else None


def name_of(dim: Dim) -> str | None:
    atom = as_atom(dim)
    return atom.parts[0] if atom and atom.kind == "name" else None


def names_in(dim: Dim) -> Iterator[str]:
    for atom in (atom for product in terms_of(dim) for atom in product):
        if atom.kind == "name":
            yield atom.parts[0]
        else:
            yield from (name for part in atom.parts for name in names_in(part))


def _quotient_by_a_number(dim: Dim, divisor: int) -> Dim:
    """What divides evenly comes out: `(4 * n + m + 5) // 2` is `2 * n + 2 + (m + 1) // 2`."""
    if divisor < 0:
        return _quotient(-dim, -divisor)
    terms = terms_of(dim)
    whole = {p: factor // divisor for p, factor in terms.items() if not p or factor % divisor == 0}
    rest = dim - _from_terms(whole) * divisor
    if isinstance(rest, int):
        return _from_terms(whole)
    if all(factor < 0 for product, factor in terms_of(rest).items() if product):
        return _from_terms(whole) - (divisor - 1 - rest) // divisor  # `-(-n // 8)` rounds up.
    constant = terms_of(rest).get((), 0)
    inner = as_atom(rest - constant)
    if inner and inner.kind == "floor_divide" and isinstance(inner.parts[1], int):
        numerator, first = inner.parts  # Halving twice is dividing by four.
        return _from_terms(whole) + (numerator + constant * first) // (first * divisor)
    common = math.gcd(divisor, *(factor for product, factor in terms_of(rest).items() if product))
    reduced = _from_terms({product: f // common for product, f in terms_of(rest).items()})
    return _from_terms(whole) + of_atom("floor_divide", reduced, divisor // common)


def _quotient(dim: Dim, divisor: Dim) -> Dim:
    """Exact where the divisor is a factor, as in `(batch * length) // batch`. Else an atom."""
    if not isinstance(divisor, Formula):
        return _quotient_by_a_number(dim, terms_of(divisor)[()])
    # Long division, by the divisor's longest product.
    leading, factor = max(divisor.terms, key=lambda term: len(term[0]))
    quotient: Dim = 0
    rest = dim * factor
    for _ in range(64):
        product, count = max(terms_of(rest).items(), key=lambda term: len(term[0]))
        if rest == 0:
            return quotient // factor
        if Counter(leading) - Counter(product) or count % factor:
            break
        remaining = tuple((Counter(product) - Counter(leading)).elements())
        step = _from_terms({remaining: count // factor})
        quotient, rest = quotient + step, rest - step * divisor
    return of_atom("floor_divide", dim, divisor)


def without_negative_quotient(dim: Dim) -> Dim:
    """`n - n // 2` as `(n + 1) // 2`, which shows that it is never negative."""
    for product, factor in terms_of(dim).items():
        if factor == -1 and len(product) == 1 and product[0].kind == "floor_divide":
            numerator, divisor = product[0].parts
            if isinstance(divisor, int):
                others = dim + of_atom("floor_divide", numerator, divisor)
                return (others * divisor - numerator + divisor - 1) // divisor
    return dim


def _lowest_of_atom(atom: Atom) -> float:
    if atom.kind == "name":
        return 1
    first, second = map(lowest, atom.parts)
    if atom.kind != "floor_divide":
        return min(first, second) if atom.kind == "minimum" else max(first, second)
    if first < 0:
        return -math.inf
    return first // second if isinstance(atom.parts[1], int) else 0


def _lowest_without_rounding(dim: Dim) -> float:
    """`n // 8` lies between `(n - 7) / 8` and `n / 8`, so `n - 8 * (n // 8)` is at least 0."""
    for product, factor in terms_of(dim).items():
        if len(product) == 1 and product[0].kind == "floor_divide":
            numerator, divisor = product[0].parts
            if isinstance(divisor, int):
                others = dim - factor * of_atom("floor_divide", numerator, divisor)
                worst = numerator - divisor + 1 if factor > 0 else numerator
                bound = lowest(others * divisor + factor * worst) / divisor
                return math.ceil(bound) if math.isfinite(bound) else bound
    return -math.inf


def lowest(dim: Dim) -> float:
    """A value that the dim is never below."""
    total = 0.0
    for product, factor in terms_of(without_negative_quotient(dim)).items():
        bounds = [*map(_lowest_of_atom, product)]
        if product and (factor < 0 or (bounds[1:] and min(bounds) < 0)):
            return _lowest_without_rounding(dim)
        total += factor * math.prod(bounds)
    return total


def minimum(first: Dim, second: Dim) -> Dim:
    if lowest(first - second) >= 0:
        return second
    if lowest(second - first) >= 0:
        return first
    return of_atom("minimum", *sorted((first, second), key=lambda each: isinstance(each, int)))


def maximum(first: Dim, second: Dim) -> Dim:
    if lowest(first - second) >= 0:
        return first
    if lowest(second - first) >= 0:
        return second
    return of_atom("maximum", *sorted((first, second), key=lambda each: isinstance(each, int)))


def evaluated(dim: Dim, size_of: Callable[[str], int]) -> int:
    def of(atom: Atom) -> int:
        if atom.kind == "name":
            return size_of(atom.parts[0])
        first, second = (evaluated(part, size_of) for part in atom.parts)
        if atom.kind == "floor_divide":
            return first // second
        return min(first, second) if atom.kind == "minimum" else max(first, second)

    return sum(factor * math.prod(map(of, product)) for product, factor in terms_of(dim).items())


def product_of(sizes: Any) -> Dim:
    return math.prod(sizes, start=1)


def fixed(sizes: Any) -> tuple[int, ...]:
    """For sizes that must be plain numbers, such as a kernel's."""
    if not is_fixed(sizes):
        raise UnsupportedError("it needs a size that only a run will tell")
    return tuple(sizes)


def is_fixed(shape: Any) -> bool:
    return not any(isinstance(dim, Formula) for dim in shape)


def for_keras(shape: Shape) -> tuple[int | None, ...]:
    return tuple(dim if isinstance(dim, int) else None for dim in shape)
