"""The buffers and scalars whose values decide where a program reads, or for how long."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..sizes import Size
from .nests import Nests

_UNKNOWN_LIMIT = 2


class Steering:
    """Holds the names of the variables that steer, directly or through others."""

    def __init__(self, program: Nests) -> None:
        self._variables = variables = program.variables
        self._sources: defaultdict[int, set[int]] = defaultdict(set)
        self._indexing: set[tuple[int, int | Size | None]] = set()
        """Each variable that an index is computed from, with the size that it indexes."""
        lengths = []
        for nest in program.nests:
            template, operands = nest.template, nest.operands
            for written, sources in template.sources.items():
                self._sources[operands[written]].update(operands[n] for n in sources)
            for source, buffer, dim in template.indexing:
                self._indexing.add((operands[source], variables[operands[buffer]].shape[dim]))
            lengths += [operands[n] for n in template.of_loops]
        dims = (size for v in variables if v.kind == "temporary" for size in v.shape)
        in_shapes = {name for size in dims if isinstance(size, Size) for name in size.variables}
        lengths += [n for n, variable in enumerate(variables) if variable.name in in_shapes]
        self.of_loops = set(self._names_behind(lengths, set()))
        """Those that reach the extent of a loop or of a temporary, or a ``while``'s condition."""
        self.of_indices = set(self._names_behind((n for n, _ in self._indexing), set()))

    def _names_behind(self, variables: Iterable[int], seen: set[int]) -> list[str]:
        """Returns some variables and all their sources, but for those ``seen``, and adds them."""
        found, pending = [], list(variables)
        while pending:
            if (variable := pending.pop()) not in seen:
                seen.add(variable)
                found.append(self._variables[variable].name)
                pending += self._sources.get(variable, ())
        return found

    def index_limits(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Returns the smallest size that each variable reaches an index of."""
        values = [(n.evaluate(sizes) if isinstance(n, Size) else n, v) for v, n in self._indexing]
        limits, seen = dict.fromkeys(self.of_indices, _UNKNOWN_LIMIT), set[int]()
        for size, variable in sorted((n, v) for n, v in values if n is not None):
            limits.update(dict.fromkeys(self._names_behind([variable], seen), size))
        return limits
