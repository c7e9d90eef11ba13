"""``tw.target``: parses a text such as ``cpu:threads=1`` into a target."""

from importlib import import_module

from tilewright.programs.errors import TargetError, unknown_name

from .base import Target

KINDS = {
    "cpu": ("cpu", "CpuTarget"),
    "vulkan": ("spirv", "VulkanTarget"),
    "mpi": ("mpi", "MpiTarget"),
}
"""The folder and the class of each kind. It is imported only when it is used."""


def module_of(kind: str) -> str:
    return f"{__package__}.{KINDS[kind][0]}.target"


def target(text: str | Target = "cpu") -> Target:
    """Returns the target that a text names: a kind, then options, as in ``cpu:threads=1``."""
    if isinstance(text, Target):
        return text
    if not isinstance(text, str):
        raise TargetError(f'a target is a text such as "cpu", not {type(text).__name__}.')
    kind, _, option_list = text.partition(":")
    kind = kind.strip().lower()
    if kind not in KINDS:
        raise TargetError(unknown_name("target", kind, KINDS))
    target_class = getattr(import_module(module_of(kind)), KINDS[kind][1])
    options: dict[str, str] = {}
    for item in filter(str.strip, option_list.split(",")):
        if target_class.first_option and not options and "=" not in item:
            item = f"{target_class.first_option}={item}"
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals or name.lower() in options:
            problem = "is given twice" if equals else "should have the form name=value"
            raise TargetError(f"{kind}: {name!r} {problem}.")
        options[name.lower()] = value
    result: Target = target_class(options)
    result.text = text
    return result
