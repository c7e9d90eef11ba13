"""What primitives take and return: handles on blocks and loops, and sampled numbers."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Block:
    """A block of a schedule. It stays valid as the block is moved, rewritten or renamed."""

    name: str

    def __repr__(self) -> str:
        return f'"{self.name}"'


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop of a schedule. It stays valid until a step replaces the loop."""

    name: str

    def __repr__(self) -> str:
        return self.name


class Sample(int):
    """A sampled number. A trace records which step drew it, so that it can be drawn again."""
