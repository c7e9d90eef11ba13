"""What a Vulkan device allows: queried from one, or read from a TOML file."""

import hashlib
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tilewright.programs.errors import TargetError, unknown_name

from .codegen.opcodes import FEATURES

SHIPPED = Path(__file__).parent / "profiles"
KINDS = ("gpu", "cpu")
LIMITS = {
    "invocations": "invocations in a workgroup",
    **{f"workgroup_{axis}": f"invocations along {axis} of a workgroup" for axis in "xyz"},
    **{f"groups_{axis}": f"workgroups along {axis}" for axis in "xyz"},
    "shared_bytes": "bytes of workgroup memory",
    "storage_bytes": "bytes in one storage buffer",
    "uniform_bytes": "bytes in one uniform buffer",
    "storage_buffers": "storage buffers in one dispatch",
    "uniform_buffers": "uniform buffers in one dispatch",
}
_KEYS = ("name", "kind", "spirv_version", "subgroup_size", "features", "matrices", "limits")
_MOST_BYTES = 1 << 16


@dataclass(frozen=True)
class Profile:
    name: str
    kind: str
    """``cpu`` for a software driver, which likes other tiles than a ``gpu``."""
    spirv_version: tuple[int, int]
    subgroup_size: int
    features: tuple[str, ...]
    matrices: tuple[tuple[Any, ...], ...]
    """Each cooperative matrix product: M, N, K, the operands' type and the sum's."""
    limits: Mapping[str, int]

    def shortfalls(self, needs: "Profile") -> Iterator[str]:
        """Each need that this profile does not meet, beside what it has."""
        for feature in sorted(set(needs.features) - set(self.features)):
            yield f"needs the feature {feature}, which {self.name} lacks"
        for key, need in needs.limits.items():
            if need > self.limits[key]:
                limit = f"the limit of {self.name} is {self.limits[key]:,}"
                yield f"needs {need:,} {LIMITS[key]}, and {limit}"
        if needs.spirv_version > self.spirv_version:
            versions = (".".join(map(str, p.spirv_version)) for p in (needs, self))
            yield "needs SPIR-V {}, and {name} has {}".format(*versions, name=self.name)
        for shape in set(needs.matrices) - set(self.matrices):
            yield f"needs the cooperative matrices {shape}, which {self.name} lacks"
        if needs.matrices and needs.subgroup_size % self.subgroup_size:
            own = f"{self.name} has {self.subgroup_size}"
            yield f"needs subgroups of {needs.subgroup_size}, and {own}"

    def as_data(self) -> dict[str, Any]:
        return {**asdict(self), "spirv_version": ".".join(map(str, self.spirv_version))}

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr({**self.as_data(), "name": ""}).encode()).hexdigest()[:12]


def _one_of(what: str, name: Any, known: Any) -> str:
    if not isinstance(name, str) or name.lower() not in known:
        raise ValueError(unknown_name(what, name, known))
    return name.lower()


def _count(what: str, number: Any, least: int = 0) -> int:
    if type(number) is not int or number < least:
        raise ValueError(f"{what} must be an integer from {least} up, not {number!r}.")
    return number


def _listed(what: str, items: Any) -> list[Any]:
    if not isinstance(items, list | tuple):
        raise ValueError(f"{what} must be a list, not {items!r}.")
    return list(items)


def _matrix(entry: Any) -> tuple[Any, ...]:
    if len(_listed("a matrix", entry)) != 5:
        raise ValueError(f"a matrix is [M, N, K, operand type, sum type], not {entry!r}.")
    types = ("float16", "float32", "int8", "uint8", "int32", "uint32")
    return (
        *(_count("a size", n, 1) for n in entry[:3]),
        *(_one_of("type", t, types) for t in entry[3:]),
    )


def from_data(data: Mapping[str, Any]) -> Profile:
    """Raises ``ValueError`` with the cause."""
    given = {_one_of("key", key, _KEYS): value for key, value in data.items()}
    version = _one_of("SPIR-V version", str(given["spirv_version"]), [f"1.{n}" for n in range(7)])
    if not isinstance(given["limits"], Mapping):
        raise ValueError("limits must be a table.")
    limits = {_one_of("limit", k, LIMITS): _count(k, v) for k, v in given["limits"].items()}
    features = _listed("features", given["features"])
    return Profile(
        name=str(given["name"]),
        kind=_one_of("kind", given["kind"], KINDS),
        spirv_version=(1, int(version[-1])),
        subgroup_size=_count("subgroup_size", given["subgroup_size"], 1),
        features=tuple(sorted({_one_of("feature", f, list(FEATURES.values())) for f in features})),
        matrices=tuple(map(_matrix, _listed("matrices", given["matrices"]))),
        limits=dict(sorted(limits.items())),
    )


def load_profile(name: str) -> Profile:
    """A shipped profile or a TOML file. What a file leaves out is Vulkan's guaranteed minimum."""
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}
    file = shipped.get(name.lower(), Path(name))
    if not file.suffix and not file.exists():
        raise TargetError(f"vulkan: {unknown_name('profile', name, shipped)} Or name a TOML file.")
    least = tomllib.loads(shipped["minimum"].read_text())
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {_MOST_BYTES:,} bytes.")
        own = from_data({**least, "name": file.stem, **tomllib.loads(file.read_text("utf-8-sig"))})
        return from_data({**own.as_data(), "limits": {**least["limits"], **own.limits}})
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TargetError(f"the profile {file} cannot be used: {cause}") from None
