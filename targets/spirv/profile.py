"""Profiles: the features and limits of a Vulkan device, queried from it or read from TOML."""

import hashlib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import JsonObject

from .codegen.opcodes import FEATURES

MatrixShape: TypeAlias = tuple[int, int, int, str, str]
"""A cooperative matrix product: M, N, K, the type of the operands and the type of the sum."""

MATRIX_VERSION = 1, 6
"""The SPIR-V version of a module with cooperative matrices."""
_SHIPPED_PROFILES = Path(__file__).parent / "profiles"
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
"""The key of each limit, and the words for it in an error message."""
_KEYS = (
    "name",
    "kind",
    "spirv_version",
    "subgroup_size",
    "features",
    "matrices",
    "limits",
    "vendor",
    "hardware",
)
HARDWARE = (
    "cores",
    "lanes",
    "float64_lanes",
    "registers",
    "thread_registers",
    "threads",
    "shared_bytes",
    "bytes_per_cycle",
)
"""The keys of what a profile may tell of a device's speed. ``GpuHardware`` explains them."""
_MAX_FILE_BYTES = 1 << 16


@dataclass(frozen=True)
class Profile:
    """What a device offers. The same class describes what a compiled plan needs of a device.

    The names of the fields are the keys of profile files and of exported manifests.
    """

    name: str
    kind: str
    """``gpu``, or ``cpu`` for a software driver, on which other tile sizes are fastest."""
    spirv_version: tuple[int, int]
    subgroup_size: int
    features: tuple[str, ...]
    matrices: tuple[MatrixShape, ...]
    limits: Mapping[str, int]
    vendor: int = 0
    """The PCI id of its maker, by which a local device finds typical ``hardware``."""
    hardware: Mapping[str, int] = field(default_factory=dict)
    """What Vulkan does not report. Like the vendor, it changes only how candidates are ranked."""

    def unmet_needs(self, needs: "Profile") -> Iterator[str]:
        """Yield a phrase for each need that this profile does not meet, with what it offers."""
        for feature in sorted(set(needs.features) - set(self.features)):
            yield f"needs the feature {feature}, which {self.name} lacks"
        for key, need in needs.limits.items():
            if need > (limit := self.limits[key]):
                yield f"needs {need:,} {LIMITS[key]}, and the limit of {self.name} is {limit:,}"
        if needs.spirv_version > self.spirv_version:
            versions = (".".join(map(str, p.spirv_version)) for p in (needs, self))
            yield "needs SPIR-V {}, and {name} has {}".format(*versions, name=self.name)
        for shape in set(needs.matrices) - set(self.matrices):
            yield f"needs the cooperative matrices {shape}, which {self.name} lacks"
        if needs.matrices and needs.subgroup_size % (size := self.subgroup_size):
            yield f"needs subgroups of {needs.subgroup_size}, and {self.name} has {size}"

    def as_data(self) -> JsonObject:
        """Return all that decides whether a kernel can run."""
        fields = {k: v for k, v in asdict(self).items() if k not in ("vendor", "hardware")}
        return {**fields, "spirv_version": ".".join(map(str, self.spirv_version))}

    @property
    def digest(self) -> str:
        """A short hash of everything but the name. Records use it to tell profiles apart."""
        return hashlib.sha256(repr({**self.as_data(), "name": ""}).encode()).hexdigest()[:12]


def _one_of(what: str, name: object, known: Collection[str]) -> str:
    """Return a name in lower case, or raise ``ValueError`` if it is not among the known ones."""
    if not isinstance(name, str) or name.lower() not in known:
        raise ValueError(unknown_name(what, name, known))
    return name.lower()


def _as_int(what: str, number: object, minimum: int = 0) -> int:
    if type(number) is not int or number < minimum:
        raise ValueError(f"{what} must be an integer from {minimum} up, not {number!r}.")
    return number


def _as_list(what: str, items: object) -> list[object]:
    if not isinstance(items, list | tuple):
        raise ValueError(f"{what} must be a list, not {items!r}.")
    return list(items)


def _as_table(what: str, table: object, keys: Collection[str], minimum: int) -> dict[str, int]:
    if not isinstance(table, Mapping):
        raise ValueError(f"{what} must be a table.")
    return {_one_of("key", key, keys): _as_int(key, n, minimum) for key, n in table.items()}


def _matrix_shape(entry: object) -> MatrixShape:
    if len(items := _as_list("a matrix", entry)) != 5:
        raise ValueError(f"a matrix is [M, N, K, operand type, sum type], not {entry!r}.")
    types = ("float16", "float32", "int8", "uint8", "int32", "uint32")
    m, n, k = (_as_int("a size", size, 1) for size in items[:3])
    return m, n, k, _one_of("type", items[3], types), _one_of("type", items[4], types)


def parse_profile(data: Mapping[str, object]) -> Profile:
    """Return the profile in a TOML or JSON table. Raise ``ValueError`` if a value is invalid."""
    given = {_one_of("key", key, _KEYS): value for key, value in data.items()}
    version = _one_of("SPIR-V version", str(given["spirv_version"]), [f"1.{n}" for n in range(7)])
    limits = _as_table("limits", given["limits"], LIMITS, 0)
    return Profile(
        name=str(given["name"]),
        kind=_one_of("kind", given["kind"], ("gpu", "cpu")),
        spirv_version=(1, int(version[-1])),
        subgroup_size=_as_int("subgroup_size", given["subgroup_size"], 1),
        features=tuple(
            sorted(
                {
                    _one_of("feature", f, list(FEATURES.values()))
                    for f in _as_list("features", given["features"])
                }
            )
        ),
        matrices=tuple(map(_matrix_shape, _as_list("matrices", given["matrices"]))),
        limits=dict(sorted(limits.items())),
        vendor=_as_int("vendor", given.get("vendor", 0)),
        hardware=_as_table("hardware", given.get("hardware", {}), HARDWARE, 1),
    )


def typical_hardware(profile: Profile) -> Mapping[str, int]:
    """Return a profile's hardware, or else that of the shipped profile of the same maker."""
    shipped = (load_profile(file.stem) for file in sorted(_SHIPPED_PROFILES.glob("*.toml")))
    alike = (other.hardware for other in shipped if other.vendor == profile.vendor)
    return profile.hardware or (next(alike, {}) if profile.vendor else {})


def load_profile(name: str) -> Profile:
    """Return a shipped profile by its name, or the profile in a TOML file by its path.

    Whatever a file leaves out is Vulkan's guaranteed minimum.
    """
    shipped = {file.stem: file for file in sorted(_SHIPPED_PROFILES.glob("*.toml"))}
    file = shipped.get(name.lower(), Path(name))
    if not file.suffix and not file.exists():
        raise TargetError(f"vulkan: {unknown_name('profile', name, shipped)} Or name a TOML file.")
    minimum = tomllib.loads(shipped["minimum"].read_text())
    del minimum["hardware"]  # Only the limits are guaranteed.
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {_MAX_FILE_BYTES:,} bytes.")
        partial = parse_profile(
            {**minimum, "name": file.stem, **tomllib.loads(file.read_text("utf-8-sig"))}
        )
        return replace(
            partial, limits=dict(sorted({**minimum["limits"], **partial.limits}.items()))
        )
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TargetError(f"the profile {file} cannot be used: {cause}") from None
