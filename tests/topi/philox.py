"""Philox4x32-10 in Python's integers, as an oracle."""

import numpy as np


def block(key, counter):
    (first, second), (a, b, c, d) = map(int, key), map(int, counter)
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = c_high ^ b ^ first, c_low, a_high ^ d ^ second, a_low
        first, second = (first + 0x9E3779B9) % 2**32, (second + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def stream(key, count):
    words = [word for number in range(-(-count // 4)) for word in block(key, (number, 0, 0, 0))]
    return np.array(words[:count], np.uint32)
