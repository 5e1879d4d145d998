"""Giving a function its planned memory as an argument, so that every address in it is the same at each call.

A CUDA graph needs that. It also means that a GPU's memory is all taken when a bundle loads, and never in a step.
"""

from typing import Any

import tvm
from tvm import relax

from precast.compiler.graph.passes.place import is_on_host

WORKSPACE_BYTES = "precast.workspace_bytes"
"""The module's attribute for what all of its functions take of the device's memory."""

_ALLOCATE_STORAGE = "relax.memory.alloc_storage"
_UNPLANNED = "relax.builtin.alloc_tensor"


def is_call_of(value: Any, name: str) -> bool:
    return bool(isinstance(value, relax.Call) and value.op == tvm.ir.Op.get(name))


def _split(name: str, function: Any) -> tuple[Any, Any]:
    """Return the function with one more parameter, and a function that allocates the argument for it."""
    bindings = [binding for block in function.body.blocks for binding in block.bindings]
    if any(is_call_of(binding.value, _UNPLANNED) for binding in bindings):
        raise ValueError(f"A tensor of {name} has a size with no upper bound.")
    storages = [binding for binding in bindings if is_call_of(binding.value, _ALLOCATE_STORAGE)]
    places = {binding.var: place for place, binding in enumerate(storages)}
    workspace = relax.Var("workspace", relax.TupleType([binding.var.ty for binding in storages]))

    builder = relax.BlockBuilder()
    with builder.function(f"{name}_workspace", [], {"relax.force_pure": False}, pure=False):
        builder.emit_func_output(relax.Tuple([builder.emit(binding.value) for binding in storages]))
    given = [
        relax.VarBinding(binding.var, builder.normalize(workspace[places[binding.var]]))
        if binding.var in places
        else binding
        for binding in bindings
    ]
    body = builder.normalize(relax.SeqExpr([relax.BindingBlock(given)], function.body.body))
    changed = relax.Function([*function.params, workspace], body, function.ret_ty, function.is_pure, function.attrs)
    return changed, builder.get()


def _device_bytes(allocator: Any) -> int:
    calls = (binding.value for block in allocator.body.blocks for binding in block.bindings)
    storages = (call for call in calls if is_call_of(call, _ALLOCATE_STORAGE) and not is_on_host(call))
    return sum(int(call.args[0].values[0]) for call in storages)


def pass_in_workspace() -> Any:
    def transform(module: Any, _context: Any) -> Any:
        module, total = module.clone(), 0
        for name, function in list(module.functions_items()):
            if isinstance(function, relax.Function):
                module[name], allocator = _split(name.name_hint, function)
                module.update(allocator)
                total += _device_bytes(*allocator.functions.values())
        return module.with_attr(WORKSPACE_BYTES, total)

    return tvm.transform.module_pass(transform, opt_level=0, name="pass_in_workspace")
