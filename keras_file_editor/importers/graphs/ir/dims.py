"""Named sizes. A `Dim` is a number, or a formula in the sizes that only a run will tell.

A formula is kept as a sum of products, so two ways to write one size compare as equal:

    (batch * length * 8) // (batch * 4) == 2 * length

What cannot be multiplied out, such as `length // 2` or `min(length, 512)`, is an `Atom`, as a name
is. Every name stands for a size of at least 1.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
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
_CONSTANT: Product = ()  # The product of no atoms. Its factor is the constant of a formula.
_MOST_DIVISION_ROUNDS = 64


@dataclass(frozen=True)
class Formula:
    """`terms` has each product of atoms with its factor. The empty product is the constant."""

    terms: tuple[tuple[Product, int], ...]

    def __add__(self, other: Any) -> Dim:
        total = Counter(dict(self.terms))
        total.update(terms_of(other))  # A Counter's `update` adds up the factors of equal products.
        return _from_terms(total)

    def __mul__(self, other: Any) -> Dim:
        total: Counter[Product] = Counter()
        for atoms, factor in self.terms:
            for other_atoms, other_factor in terms_of(other).items():
                # Sorted, so that `m * n` and `n * m` are the same product.
                product = tuple(sorted((*atoms, *other_atoms), key=repr))
                total[product] += factor * other_factor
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
    """{product of atoms: its factor}. `2 * n + 3` gives `{(n,): 2, (): 3}`."""
    if isinstance(dim, Formula):
        return dict(dim.terms)
    if not isinstance(dim, int | np.integer):
        raise TypeError(f"a size is computed with {dim!r}, which is no whole number")
    return {_CONSTANT: int(dim)}


def _from_terms(terms: Mapping[Product, int]) -> Dim:
    """The inverse of `terms_of`. If only the constant is left, the result is a plain number."""
    nonzero = {product: factor for product, factor in terms.items() if factor}
    has_atoms = any(product != _CONSTANT for product in nonzero)
    if not has_atoms:
        return nonzero.get(_CONSTANT, 0)
    return Formula(tuple(sorted(nonzero.items(), key=repr)))


def of_atom(kind: str, *parts: Any) -> Formula:
    """The formula that is nothing but `Atom(kind, parts)`."""
    product = (Atom(kind, parts),)
    return Formula(terms=((product, 1),))


def named(name: str) -> Formula:
    return of_atom("name", name)


def as_atom(dim: Dim) -> Atom | None:
    """The atom, if the dim is nothing but one."""
    (product, factor), *other_terms = terms_of(dim).items()
    if other_terms or factor != 1 or len(product) != 1:
        return None
    (atom,) = product
    return atom


def name_of(dim: Dim) -> str | None:
    """The name, if the dim is nothing but one: "batch" for `batch`, and None for `2 * batch`."""
    atom = as_atom(dim)
    if atom is None or atom.kind != "name":
        return None
    (name,) = atom.parts
    return name


def names_in(dim: Dim) -> Iterator[str]:
    """Yields each name in the dim, as often as it occurs: "m" and "n" for `m + n // 2`."""
    for product in terms_of(dim):
        for atom in product:
            if atom.kind == "name":
                (name,) = atom.parts
                yield name
            else:
                for part in atom.parts:
                    yield from names_in(part)


def _split_off_multiples(dim: Dim, divisor: int) -> tuple[Dim, Dim]:
    """Returns (whole, rest), with `dim == whole * divisor + rest`.

    `whole` takes the terms that divide evenly, and as much of the constant as does.
    """
    whole_terms = {}
    for product, factor in terms_of(dim).items():
        if product == _CONSTANT or factor % divisor == 0:
            whole_terms[product] = factor // divisor
    whole = _from_terms(whole_terms)
    return whole, dim - whole * divisor


def _quotient_by_a_number(dim: Dim, divisor: int) -> Dim:
    """`dim // divisor`, simplified: `(4 * n + m + 5) // 2` is `2 * n + 2 + (m + 1) // 2`."""
    if divisor < 0:
        return _quotient(-dim, -divisor)
    whole, rest = _split_off_multiples(dim, divisor)
    if isinstance(rest, int):  # It is then below the divisor, and is rounded away.
        return whole
    rest_terms = terms_of(rest)
    factors_of_atoms = [factor for product, factor in rest_terms.items() if product]
    if all(factor < 0 for factor in factors_of_atoms):
        return whole - (divisor - 1 - rest) // divisor  # `-n // 8` is `-((n + 7) // 8)`.
    constant = rest_terms.get(_CONSTANT, 0)
    inner = as_atom(rest - constant)
    if inner and inner.kind == "floor_divide":
        numerator, inner_divisor = inner.parts
        if isinstance(inner_divisor, int):  # `(n // 2 + 1) // 3` is `(n + 2) // 6`.
            return whole + (numerator + constant * inner_divisor) // (inner_divisor * divisor)
    common = math.gcd(divisor, *factors_of_atoms)  # `2 * n // 4` is `n // 2`.
    reduced = _from_terms({product: factor // common for product, factor in rest_terms.items()})
    return whole + of_atom("floor_divide", reduced, divisor // common)


def _longest_term(terms: Iterable[tuple[Product, int]]) -> tuple[Product, int]:
    """The (product, factor) with the most atoms."""
    return max(terms, key=lambda term: len(term[0]))


def _quotient(dim: Dim, divisor: Dim) -> Dim:
    """`dim // divisor`. It stays an atom unless it is exact, as `(batch * length) // batch` is."""
    if not isinstance(divisor, Formula):
        # `terms_of` makes an `int` of NumPy's integers, and raises for a float.
        return _quotient_by_a_number(dim, terms_of(divisor)[_CONSTANT])
    # Long division of polynomials. Each round cancels the longest term of what is left.
    divisor_atoms, divisor_factor = _longest_term(divisor.terms)
    quotient: Dim = 0
    rest = dim * divisor_factor  # This keeps the factors whole. It is divided out at the end.
    for _ in range(_MOST_DIVISION_ROUNDS):
        if rest == 0:
            return quotient // divisor_factor
        atoms, factor = _longest_term(terms_of(rest).items())
        lacks_an_atom = bool(Counter(divisor_atoms) - Counter(atoms))
        if lacks_an_atom or factor % divisor_factor != 0:
            break  # The divisor's longest term does not divide this one, so a remainder is left.
        other_atoms = tuple((Counter(atoms) - Counter(divisor_atoms)).elements())
        term = _from_terms({other_atoms: factor // divisor_factor})
        quotient += term
        rest -= term * divisor
    return of_atom("floor_divide", dim, divisor)


def _quotients_by_numbers(dim: Dim) -> Iterator[tuple[int, Dim, int]]:
    """Yields (factor, numerator, divisor) for each term that is `factor * (numerator // a number)`.

    `m - 3 * (n // 2)` gives (-3, n, 2).
    """
    for product, factor in terms_of(dim).items():
        if len(product) != 1:
            continue
        (atom,) = product
        if atom.kind == "floor_divide":
            numerator, divisor = atom.parts
            if isinstance(divisor, int):
                yield factor, numerator, divisor


def without_negative_quotient(dim: Dim) -> Dim:
    """`n - n // 2` as `(n + 1) // 2`, which shows that it is never negative."""
    for factor, numerator, divisor in _quotients_by_numbers(dim):
        if factor == -1:
            other_terms = dim + of_atom("floor_divide", numerator, divisor)
            # Subtracting a quotient that is rounded down gives a difference that is rounded up.
            return (other_terms * divisor - numerator + divisor - 1) // divisor
    return dim


def _lowest_of_atom(atom: Atom) -> float:
    """A lower bound of the atom."""
    if atom.kind == "name":
        return 1  # No free size is empty.
    left, right = atom.parts
    lowest_left, lowest_right = lowest(left), lowest(right)
    if atom.kind == "minimum":
        return min(lowest_left, lowest_right)
    if atom.kind == "maximum":
        return max(lowest_left, lowest_right)
    # The atom is `left // right`.
    if lowest_left < 0:
        return -math.inf
    if isinstance(right, int):
        return lowest_left // lowest_right
    return 0  # A free divisor can be larger than any numerator.


def _lowest_without_rounding(dim: Dim) -> float:
    """A lower bound of the dim, found by replacing a `//` with the worst that it can round to.

    `n // 8` lies between `(n - 7) / 8` and `n / 8`, so `n - 8 * (n // 8)` is at least 0.
    Without a `//` by a number, the bound is minus infinity.
    """
    quotient = next(_quotients_by_numbers(dim), None)  # `lowest` deals with any further ones.
    if quotient is None:
        return -math.inf
    factor, numerator, divisor = quotient
    other_terms = dim - factor * of_atom("floor_divide", numerator, divisor)
    # The worst is the lower end for a quotient that is added, and the upper for one subtracted.
    worst_numerator = numerator - divisor + 1 if factor > 0 else numerator
    bound = lowest(other_terms * divisor + factor * worst_numerator) / divisor
    return math.ceil(bound) if math.isfinite(bound) else bound


def lowest(dim: Dim) -> float:
    """A value that the dim is never below: 5 for `2 * n + 3`, and minus infinity for `3 - n`."""
    total = 0.0
    for product, factor in terms_of(without_negative_quotient(dim)).items():
        bounds = [_lowest_of_atom(atom) for atom in product]
        # In these two cases, a term is not at its lowest where its atoms are at theirs.
        is_subtracted = product != _CONSTANT and factor < 0
        multiplies_a_negative = len(product) > 1 and min(bounds) < 0
        if is_subtracted or multiplies_a_negative:
            return _lowest_without_rounding(dim)
        total += factor * math.prod(bounds)
    return total


def _number_last(first: Dim, second: Dim) -> list[Dim]:
    """Orders two operands, so that `min(512, n)` and `min(n, 512)` are the same atom."""
    return sorted((first, second), key=lambda dim: isinstance(dim, int))


def minimum(first: Dim, second: Dim) -> Dim:
    """The smaller size, if that is the same one in every run. Otherwise an atom for the minimum."""
    if lowest(first - second) >= 0:
        return second
    if lowest(second - first) >= 0:
        return first
    return of_atom("minimum", *_number_last(first, second))


def maximum(first: Dim, second: Dim) -> Dim:
    """The larger size, if that is the same one in every run. Otherwise an atom for the maximum."""
    if lowest(first - second) >= 0:
        return first
    if lowest(second - first) >= 0:
        return second
    return of_atom("maximum", *_number_last(first, second))


def evaluated(dim: Dim, size_of: Callable[[str], int]) -> int:
    """The number that the dim is, if each name in it has the size `size_of(name)`."""

    def value_of(atom: Atom) -> int:
        if atom.kind == "name":
            (name,) = atom.parts
            return size_of(name)
        first, second = (evaluated(part, size_of) for part in atom.parts)
        if atom.kind == "floor_divide":
            return first // second
        return min(first, second) if atom.kind == "minimum" else max(first, second)

    terms = terms_of(dim).items()
    return sum(factor * math.prod(map(value_of, product)) for product, factor in terms)


def product_of(sizes: Any) -> Dim:
    return math.prod(sizes, start=1)


def fixed(sizes: Any) -> tuple[int, ...]:
    """Returns sizes that must be plain numbers, such as a kernel's. Raises if one is free."""
    if not is_fixed(sizes):
        raise UnsupportedError("it needs a size that only a run will tell")
    return tuple(sizes)


def is_fixed(shape: Any) -> bool:
    return not any(isinstance(dim, Formula) for dim in shape)


def for_keras(shape: Shape) -> tuple[int | None, ...]:
    return tuple(dim if isinstance(dim, int) else None for dim in shape)
