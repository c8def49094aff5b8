"""The random keys of crates/host/src/random.rs, to give PyTorch the draws of a seed."""

import math
from dataclasses import dataclass

MASK = 2**64 - 1


@dataclass(frozen=True)
class Key:
    state: int = 0

    def at(self, count: int) -> "Key":
        z = (self.state + (count + 1) * 0x9E3779B97F4A7C15) & MASK
        z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & MASK
        z = ((z ^ z >> 27) * 0x94D049BB133111EB) & MASK
        return Key(z ^ z >> 31)

    def named(self, purpose: str) -> "Key":
        key = self.at(len(purpose))
        for byte in purpose.encode():
            key = key.at(byte)
        return key

    def uniform(self) -> float:
        return (self.state >> 11) / 2**53

    def normal(self) -> float:
        radius = math.sqrt(-2 * math.log(1 - self.uniform()))
        return radius * math.cos(math.tau * self.at(0).uniform())

    def below(self, bound: int) -> int:
        return self.state * bound >> 64

    def shuffle(self, index: int, length: int) -> int:
        half = max(2, math.ceil((length - 1).bit_length() / 2))
        mask = (1 << half) - 1
        while True:
            left, right = index >> half, index & mask
            for turn in range(8):
                left, right = right, left ^ (self.at(turn).at(right).state & mask)
            index = left << half | right
            if index < length:
                return index
