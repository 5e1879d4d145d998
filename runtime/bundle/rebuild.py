from precast.runtime.bundle.on_demand import has_compiler

__all__ = ["has_compiler"]
