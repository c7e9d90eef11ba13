"""Payne and Hanek's reduction of an angle of any size, in 32-bit integer arithmetic.

An angle is an integer significand times a power of two. Its fraction of a turn is the product of
that integer with the bits of ``1 / (2 * pi)`` that the power brings just behind the binary point.
Earlier bits give whole turns, and later ones are too small to matter.

Long integers are lists of uint32 words, with the most significant first.
"""

import math
from functools import cache

from .float_parts import decompose, format_of, is_double
from .opcodes import Op
from .values import Value, component

_WORD = 2**32


@cache
def _inverse_turn(bits: int) -> int:
    """Return ``2**bits / (2 * pi)``, rounded down. Pi comes from Machin's formula."""
    one = 1 << bits + 64

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits))

    return (one << bits) // (32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239))


def _window(x: Value, exponent: Value, length: int) -> list[Value]:
    """Return the words of ``1 / (2 * pi)`` for an angle whose exponent is not negative."""
    precision, bias, _ = format_of(x)
    step = (bias + 1) // 32
    bits = _inverse_turn(32 * (step + length) - (precision - 1))
    words = [exponent.like(bits >> 32 * n) for n in reversed(range(step + length))]
    # Each bit of the exponent halves the choice. An indexed table would need memory.
    while step := step // 2:
        stays = (exponent & 32 * step).equals(0)
        words = [stays.select(near, far) for near, far in zip(words, words[step:], strict=False)]
    shift = exponent & 31
    return [words[n] << shift | (words[n + 1] >> 1) >> (31 - shift) for n in range(length)]


def _low_product(long: list[Value], short: list[Value]) -> list[Value]:
    """Return the product of two long integers, wrapped to the length of the first."""
    module, word = long[0].module, long[0].type
    total = [long[0].like(0)] * len(long)
    for place, factor in enumerate(reversed(short)):
        carry = factor.like(0)
        for n in reversed(range(place, len(long))):
            pair = module.pure(
                Op.UMulExtended, module.type(Op.TypeStruct, word, word), long[n].id, factor.id
            )
            low, high = (component(module, pair, half, "uint32") for half in (0, 1))
            for addend in (carry, total[n - place]):
                low = low + addend
                high = high + (low < addend).cast("uint32")
            total[n - place], carry = low, high
    return total


def reduce_angle(size: Value) -> tuple[Value, Value]:
    """Return an int32 count of quarter turns, and the rest of a finite angle that is not negative.

    The rest is between -1 and 1, and within a few ulps however near to zero it is.
    """
    exponent, leading_one = decompose(size)[1], 1 << format_of(size).exponent_shift
    top, *lower = size.words()
    window = _window(size, exponent.bitcast("uint32"), 6 if is_double(size) else 3)
    top, *lower = _low_product(window, [top & (leading_one - 1) | leading_one, *lower])
    quarters = ((top + (_WORD // 8)) >> 30).bitcast("int32")
    # Past the middle of a quarter, the complement is the distance to the next one.
    is_past_middle = ~(top & (_WORD // 8)).equals(0)
    top, *lower = (is_past_middle.select(~word, word) for word in (top, *lower))
    rest = size.like(0)
    for word in reversed([top & (_WORD // 8 - 1), *lower]):
        rest = (rest + word.cast(size.dtype)) * (1 / _WORD)
    rest = rest * is_past_middle.select(size.like(-math.tau), math.tau)
    is_small = size < 1
    return is_small.select(0, quarters), is_small.select(size, rest)
