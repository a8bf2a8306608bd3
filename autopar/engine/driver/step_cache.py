"""The bounded cache of one function's compiled steps, which drops the least recently used."""

from collections.abc import Hashable

from ..runtime.compiled_step import CompiledStep

STEPS_KEPT = 64
_VERSIONS_KEPT = 8
"""For one signature. Each is tried in turn, so many would slow a call down."""
_ALWAYS_LOADED = 4
_LOADED_BYTES = 64 << 20
"""Steps beyond `_ALWAYS_LOADED` keep their workspace while all together need no more than this."""


class StepCache:
    def __init__(self) -> None:
        self._keys: dict[CompiledStep, Hashable] = {}
        """Each step's key, from the least recently used step to the most."""

    def __contains__(self, step: CompiledStep) -> bool:
        return step in self._keys

    def versions(self, key: Hashable) -> list[CompiledStep]:
        """The steps of this key, the most recently used first."""
        return [step for step, own in reversed(self._keys.items()) if own == key]

    def add(self, key: Hashable, step: CompiledStep) -> None:
        self._keys[step] = key
        for old in {*self.versions(key)[_VERSIONS_KEPT:], *list(self._keys)[:-STEPS_KEPT]}:
            del self._keys[old]
            old.release()

    def touch(self, step: CompiledStep) -> None:
        if (key := self._keys.pop(step, None)) is not None:
            self._keys[step] = key

    def unload_oldest(self) -> None:
        """Free the workspaces of the steps used longest ago. They load again without planning or lowering.

        Only a program on the host has one: PyTorch's share its allocator.
        """
        loaded = [step for step in reversed(self._keys) if step.executable and step.backend.is_host]
        total = 0
        for count, step in enumerate(loaded, 1):
            total += step.plan.peak_bytes
            if count > _ALWAYS_LOADED and total > _LOADED_BYTES:
                step.release()
