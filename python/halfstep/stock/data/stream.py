"""The counter-based random numbers of common/random.h, so that both engines draw alike."""

from typing import Any

import numpy

WORD = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15
BLOCK = 1 << 20


def _mix(x: Any) -> Any:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & WORD
    return x ^ x >> 31


def child_key(key: Any, child: Any) -> Any:
    """`key` and `child` are numbers or arrays of uint64, and `child` may also be a name."""
    for part in child.encode() if isinstance(child, str) else [child]:
        key = _mix(_mix(key) + ((part + 1) * GOLDEN & WORD) & WORD)
    return key


def permute(key: int, size: int, index: int) -> int:
    """Element `index` of the permutation of range(size) that `key` selects."""
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    keys = [child_key(key, turn) for turn in range(6)]
    while True:
        for turn_key in keys:
            high, low = divmod(index, 1 << bits)
            index = low << bits | (high ^ child_key(turn_key, low)) % (1 << bits)
        if index < size:
            return index


def fill_normal(key: int, deviation: float, out: Any) -> None:
    """Fills the flat FP32 array `out` with normal draws, by Box and Muller's method."""
    for first in range(0, len(out), BLOCK):
        part = out[first : first + BLOCK]
        pairs = numpy.arange(first // 2, (first + len(part) + 1) // 2, dtype=numpy.uint64)
        bits = child_key(key, pairs)
        uniform = ((bits >> 32).astype(numpy.float32) + 1) * 2.0**-32
        radius = deviation * numpy.sqrt(-2 * numpy.log(uniform))
        angle = (bits & 0xFFFFFF).astype(numpy.float32) * (2.0**-23 * numpy.pi)
        part[0::2] = radius * numpy.cos(angle)
        part[1::2] = (radius * numpy.sin(angle))[: len(part) // 2]
