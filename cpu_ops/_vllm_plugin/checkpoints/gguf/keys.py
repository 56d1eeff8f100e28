"""A header's keys, each with its type and range checked as it is read."""

import reprlib
from typing import Any

_REQUIRED: Any = object()
_LARGEST = 1 << 23
_KINDS = {int: "an integer", float: "a number", bool: "true or false", str: "text"}


class Keys:
    """The keys that start with a prefix. One that has no default must be there.

    Attributes:
        asked: The names of those that have been looked up.
    """

    def __init__(self, metadata: dict[str, Any], prefix: str) -> None:
        self._metadata, self._prefix = metadata, prefix
        self.asked: set[str] = set()

    def raw(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        value = self._metadata.get(f"{self._prefix}.{name}", default)
        if value is _REQUIRED:
            raise ValueError(f"it has no {self._prefix}.{name}")
        return value

    def error(self, name: str, demand: str) -> ValueError:
        return ValueError(f"{self._prefix}.{name} is {reprlib.repr(self.raw(name))}, but must be {demand}")

    def _one(self, name: str, default: Any, kind: type, least: Any = None, most: Any = None) -> Any:
        if (value := self.raw(name)) is None:
            return self.raw(name, default)
        if kind is int and isinstance(value, list) and value:  # One for each layer.
            if value.count(value[0]) < len(value):
                raise self.error(name, "the same in every layer for cpu-ops")
            value = value[0]
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.error(name, _KINDS[kind])
        if least is not None and not least <= value <= most:
            raise self.error(name, f"from {least:,} to {most:,}")
        return kind(value)

    def integer(self, name: str, default: Any = _REQUIRED, *, least: int = 1, most: int = _LARGEST) -> int:
        return self._one(name, default, int, least, most)

    def per_layer(self, name: str, layers: int) -> list[int]:
        """An integer for each layer, which the file may give once for all."""
        if not isinstance(self.raw(name), list):
            return [self.integer(name, least=0)] * layers
        values = self.array(name, [int], at_least=layers)[:layers]
        if not 0 <= min(values) <= max(values) <= _LARGEST:
            raise self.error(name, f"from 0 to {_LARGEST:,} in each layer")
        return values

    def number(self, name: str, default: Any = _REQUIRED, *, least: float = 0, most: float = 10**6) -> float:
        return self._one(name, default, float, least, most)

    def flag(self, name: str, default: bool) -> bool:
        return self._one(name, default, bool)

    def text(self, name: str, default: Any = _REQUIRED) -> str:
        return self._one(name, default, str)

    def array(self, name: str, kinds: list[type], default: Any = _REQUIRED, *, at_least: int = 0) -> list[Any]:
        values = self.raw(name, default)
        if not isinstance(values, list) or len(values) < at_least or (values and type(values[0]) not in kinds):
            raise self.error(name, f"an array of at least {at_least:,} values, each {_KINDS[kinds[0]]}")
        return values

    def refuse_unless(self, values: dict[str, Any]) -> None:
        """Refuses what we do not obey. Each key must be absent, or have the value with which it changes nothing."""
        for name, harmless in values.items():
            if self.raw(name, harmless) != harmless:
                raise self.error(name, f"{'absent' if harmless is None else harmless} for cpu-ops")
