"""A communication lower bound and a test program, shared by the MPI benchmark and the tests."""

from itertools import pairwise

import tilewright as tw


def lower_bound(sizes: tuple[int, int, int], ranks: int) -> float:
    """Returns the fewest words that a rank must move in a matmul of these sizes.

    This is Theorem 3 of Al Daas, Ballard, Grigori, Kumar and Rouse, SPAA 2022.
    """
    m, n, k = sorted(sizes, reverse=True)
    if ranks <= m / n:
        touched = (m * n + m * k) / ranks + n * k
    elif ranks <= m * n / k**2:
        touched = 2 * (m * n * k**2 / ranks) ** 0.5 + m * n / ranks
    else:
        touched = 3 * (m * n * k / ranks) ** (2 / 3)
    return touched - (m * n + m * k + n * k) / ranks


def chain_of_gathers(count: int, size: int) -> tw.Schedule:
    """Returns ``count`` nests cut by rows, each of which reads all rows of the previous result."""
    names, square = ["X", *(f"P{n}" for n in range(1, count)), "Y"], f'({size}, {size}), "float32"'
    lines = ["@T.prim_func", f"def chain(X: T.Buffer({square}), Y: T.Buffer({square})):"]
    lines += [f"    {name} = T.alloc_buffer({square})" for name in names[1:-1]]
    for old, new in pairwise(names):
        lines.append(f"    for i, j in T.grid({size}, {size}):")
        lines.append(f"        {new}[i, j] = ({old}[i, j] + {old}[j, i]) * 0.5")
    sch = tw.Schedule(tw.parse("\n".join(lines)))
    for name in names[1:]:
        sch.distribute(sch.get_loops(name)[0], [0])
    return sch
