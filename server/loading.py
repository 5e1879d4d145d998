"""Loading models into this process and out of it, under one budget of memory."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from precast.runtime.bundle.bundle import Bundle, chosen_variant
from precast.runtime.bundle.files import Contents
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.device.program import open_gpu
from precast.runtime.engine.components import Footprint, LoadedModel, footprint
from precast.runtime.errors import PrecastError
from precast.runtime.host.resources import available_memory, return_freed_memory
from precast.runtime.host.tvm_runtime import free_activations
from precast.runtime.settings import EngineSettings
from precast.server.local import LocalClient
from precast.server.registry import Loader, Running
from precast.server.served import Card, ServedModel


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A bundle, and how its operator wants it served."""

    path: Path
    settings: EngineSettings
    alias: str | None = None
    template: str | None = None
    trust_special_tokens: bool = False
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Defaults to use in place of the model's."""

    def served(self, bundle: Bundle, tokenizer: Tokenizer, context: int) -> ServedModel:
        template = self.template or bundle.chat_template
        reading = self.trust_special_tokens, self.settings.max_image_tokens
        return self.with_sampling(ServedModel.of(bundle.manifest, tokenizer, context, self.alias, template, *reading))

    def with_sampling(self, model: ServedModel) -> ServedModel:
        adapters = {name: self.with_sampling(adapted) for name, adapted in model.adapters.items()}
        return replace(model, default_sampling=replace(model.default_sampling, **self.sampling), adapters=adapters)


class Budget:
    """The memory of the machine, or of one CUDA device, and the models that divide it."""

    def __init__(self, free: Callable[[], int], limit: int | None, is_machines: bool = True) -> None:
        self._free, self.is_machines = free, is_machines
        self.total = free() if limit is None else min(limit, free())
        self.needs: dict[Loader, int] = {}
        """The least that each model runs in."""
        self.held: dict[Loader, int] = {}
        """The most that each loaded model can come to use."""

    def share_of(self, model: Loader) -> int:
        """Return a model's need, and an equal part of what is left beside the largest others that fit with it."""
        together = [self.needs[model]]
        for need in sorted((need for other, need in self.needs.items() if other is not model), reverse=True):
            if sum(together) + need <= self.total:
                together.append(need)
        return together[0] + (self.total - sum(together)) // len(together)

    def room_beside(self, others: Sequence[Loader]) -> int:
        """Return what would be left with only those loaded. Other programs may have grown since the start."""
        held = dict(self.held)
        return min(self.total, self._free() + sum(held.values())) - sum(held.get(other, 0) for other in others)


class Machine:
    """A budget for each memory that the models use."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._budgets: dict[int | None, Budget] = {}

    def budget_for(self, bundle: Bundle, device: int | None) -> Budget:
        gpu = open_gpu(bundle, device)
        key, free = (gpu.index, gpu.free_memory) if gpu and not gpu.shares_memory else (None, available_memory)
        if key not in self._budgets:
            self._budgets[key] = Budget(free, self._limit, is_machines=key is None)
        return self._budgets[key]


class LocalLoader:
    """The `Loader` of a bundle. A model has the context that it would have alone, whatever else is served."""

    def __init__(self, spec: ModelSpec, machine: Machine) -> None:
        self._spec = spec
        self._machine = machine
        self._budget: Budget | None = None
        self._footprint: Callable[[int], Footprint] | None = None
        """By the memory that it is given. It is None while the model cannot be loaded."""
        self._client: LocalClient | None = None
        self.description: list[str] = []

    def card(self) -> Card:
        """Describe the model without loading it, or raise what `check` does."""
        bundle, _, alone = self._open()
        return self._spec.served(bundle, Tokenizer(bundle.tokenizer_json), alone.context).card

    def check(self) -> None:
        self._open()

    def load(self) -> Running:
        bundle, budget, alone = self._open()
        settings, memory = self._spec.settings, budget.share_of(self)
        if len(budget.needs) > 1:
            settings = replace(settings, max_context=alone.context)
        loaded = LoadedModel(bundle, settings, memory)
        try:
            model = self._spec.served(bundle, loaded.tokenizer, loaded.context)
        except BaseException:
            loaded.close()
            raise
        self._client, self.description = LocalClient(loaded), loaded.describe()
        budget.held[self] = self._most_bytes()
        return Running(self._client, model)

    def warm_up(self) -> None:
        assert self._client
        self._client.warm_up()

    def unload(self) -> None:
        if self._client and self._budget:
            self._client.close()
            self._client = None
            gc.collect()
            free_activations()
            return_freed_memory()
            del self._budget.held[self]

    def fits_beside(self, others: Sequence[Loader]) -> bool:
        return self._budget is None or self._most_bytes() <= self._budget.room_beside(others)

    def shares_memory_with(self, other: Loader) -> bool:
        return self._footprint is not None and self._budget is not None and other in self._budget.held

    def _most_bytes(self) -> int:
        if not (self._footprint and self._budget):
            return 0
        return self._footprint(self._budget.share_of(self)).most_bytes

    def _open(self) -> tuple[Bundle, Budget, Footprint]:
        """Read the bundle as it is now, and price it. Unlike `Bundle.open`, this never starts the compiler."""
        settings = self._spec.settings
        try:
            bundle = Bundle(Contents(self._spec.path), chosen_variant())
            manifests = [bundle.manifest, *([Contents(settings.draft).manifest] if settings.draft else ())]
            budget = self._machine.budget_for(bundle, settings.device)
            alone = footprint(manifests, settings, budget.total, budget.is_machines)
        except PrecastError:
            self._footprint = None
            raise
        pinned = replace(settings, max_context=alone.context)
        self._budget, self._footprint = budget, lambda memory: footprint(manifests, pinned, memory, budget.is_machines)
        budget.needs = budget.needs | {self: alone.least_bytes}
        return bundle, budget, alone
