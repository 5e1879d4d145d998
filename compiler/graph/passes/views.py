"""Making each view of the planned memory once. Every layer has the same few, and each costs the machine two calls."""

from typing import Any

import tvm_ffi
from tvm import relax

from precast.compiler.graph.passes.workspace import is_call_of


def _share(function: Any) -> Any:
    made, bindings = dict[Any, list[Any]](), []
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        if is_call_of(call := binding.value, "relax.memory.alloc_tensor"):
            others = made.setdefault(call.args[0], [])
            same = next((each.var for each in others if tvm_ffi.structural_equal(each.value, call)), None)
            if same is not None:
                bindings.append(relax.VarBinding(binding.var, same))
                continue
            others.append(binding)
        bindings.append(binding)
    body = relax.BlockBuilder().normalize(relax.SeqExpr([relax.BindingBlock(bindings)], function.body.body))
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def share_views() -> Any:
    return relax.transform.function_pass(lambda function, *_: _share(function), opt_level=0, name="share_views")
