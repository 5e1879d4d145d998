"""The tables from which every test of all families takes them. Each module here adds to any of the three.

    MODEL_TYPES   by `model_type`, a `ModelType`
    CASES         by the name of a recording, a `Case`: for accuracy, determinism, the GPU and other targets
    CONVERSIONS   by the name of a GGUF fixture, a `Conversion`

None imports precast, so that the recorders in build_scripts/ can use them.
"""

import importlib
import pkgutil

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
MODEL_TYPES, CASES, CONVERSIONS = (
    {name: entry for module in _MODULES for name, entry in getattr(module, table, {}).items()}
    for table in ("MODEL_TYPES", "CASES", "CONVERSIONS")
)
