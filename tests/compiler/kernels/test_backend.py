import inspect

import pytest

from precast.compiler.graph.passes import pipeline  # noqa: F401  (declares the ops that passes add)
from precast.compiler.targets import resolve_target
from precast.models.ops import DECLARED
from precast.runtime.errors import CompileError

NO_KERNEL = {
    "x86-64": {"summarize", "attend", "prepare_heads", "project_heads", "summarize_stretches", "merge_summaries"},
    "metal": {"attention", "latent_attention", "summarize", "log_softmax", "top_k"},
}
"""A GPU's passes replace the first three, and its summaries stand for the next two."""


@pytest.mark.parametrize("name", NO_KERNEL)
def test_each_op_has_a_kernel_that_asks_only_for_its_attributes(name):
    target = resolve_target(name)
    backend = target.backend(target.variants[0])
    for op in DECLARED.keys() - NO_KERNEL[name] - {"load", "stock", "on_streams", "to_cpu", "to_gpu", "__elsewhere"}:
        parameters = inspect.signature(backend.generator(op)).parameters.keys()
        attributes = set(DECLARED[op].__struct_fields__) - {"layer"}
        assert parameters <= attributes | {"op", "packings", "instructions"}, op
        assert "op" in parameters or attributes <= parameters, f"the kernel of {op} ignores an attribute"
    for op in NO_KERNEL[name]:
        with pytest.raises(CompileError, match=f"the op {op}, which has no"):
            backend.generator(op)
