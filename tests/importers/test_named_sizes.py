"""Formulas in free sizes. Python's own arithmetic is the oracle."""

import operator
import random

from keras_file_editor.importers.graphs.ir import dims

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
]


def drawn(generator, sizes, depth):
    """(a formula, its value at these sizes)"""
    if not depth:
        leaf = generator.choice([*sizes, *range(1, 5)])
        return (dims.named(leaf), sizes[leaf]) if leaf in sizes else (leaf, leaf)
    formula, value = drawn(generator, sizes, depth - 1)
    if generator.random() < 0.4:
        divisor, divisors_value = drawn(generator, sizes, 0)
        divide = generator.choice([operator.floordiv, operator.mod])
        return divide(formula, divisor), divide(value, divisors_value)
    other, others_value = drawn(generator, sizes, depth - 1)
    on_formulas, on_numbers = generator.choice(OPERATIONS)
    return on_formulas(formula, other), on_numbers(value, others_value)


def test_a_formula_has_the_value_of_its_arithmetic():
    for seed in range(2000):
        generator = random.Random(seed)
        sizes = {name: generator.randint(1, 9) for name in ("batch", "length")}
        formula, value = drawn(generator, sizes, 3)
        assert dims.evaluated(formula, sizes.get) == value, seed
        assert dims.lowest(formula) <= value, seed


def test_two_ways_to_write_a_size_are_equal():
    batch, length = dims.named("batch"), dims.named("length")
    assert (batch * length * 8) // (batch * 4) == 2 * length
    assert length // 2 // 2 == length // 4
