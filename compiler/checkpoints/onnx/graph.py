"""Cutting an ONNX model into a small graph, which its bundle keeps, and the weights that our kernels pack."""

from collections.abc import Collection
from typing import Any, Literal

import onnx
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from precast.compiler.checkpoints.base import StoredTensor
from precast.compiler.checkpoints.encoders import EncoderRepository
from precast.compiler.checkpoints.onnx import frontend
from precast.compiler.checkpoints.onnx.file import OnnxFile
from precast.compiler.checkpoints.onnx.patterns import Lookup, Patterns, Projection
from precast.compiler.graph.encoding import FUNCTIONS
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Limits, TextEncoder
from precast.runtime.errors import CompileError

TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
POOLED_OUTPUT = "sentence_embedding"
QUANTIZED_OPERATORS = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "MatMulNBits", "QLinearMatMul"}

Use = Literal["table", "matrix", "transposed matrix"]


class EncoderGraph:
    """Also the checkpoint of its own weights, each with a row for each output."""

    def __init__(self, source: EncoderRepository, tokens: int) -> None:
        """`tokens` is the size of the tokenizer."""
        self._source, self.name = source, source.repository.name
        sentence = source.sentence
        others = [kind for kind in sentence.kinds if kind not in ("Pooling", "Normalize")]
        self._file = OnnxFile(source.repository, source.file)
        self._stored = {tensor.name: tensor for tensor in self._file.model.graph.initializer}
        self._check_inputs()
        self._output = self._choose_output(bool(sentence.pooling), others)
        self._nodes = self._needed_nodes()
        self._check_operators()
        self.context = source.context(any(node.op_type == "CumSum" for node in self._nodes))

        read = {name for node in self._nodes for name in node.input}
        self._stored = {name: tensor for name, tensor in self._stored.items() if name in read}
        try:
            self._uses, shape = self._find_uses()
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            source.refuse(f"has a graph that is not valid ({error!r:.200}). Export or download the model again.")
        self.skeleton = self._without(self._uses).SerializeToString()
        self.weights = [
            Weight(name, self._shape(name), "vocabulary" if use == "table" else "matrix")
            for name, use in self._uses.items()
        ]
        # A tokenizer may have been given more tokens than its model has rows.
        rows = max((weight.shape[0] for weight in self.weights if weight.role == "vocabulary"), default=tokens)
        self.encoder = TextEncoder(
            vocab_size=min(tokens, rows),
            hidden_size=shape[-1],
            limits=Limits(context=self.context, step_tokens=self.context, step_sequences=1, head_rows=0, top_k=0),
            functions=FUNCTIONS,
            pooling=() if len(shape) == 2 else sentence.pooling or ("mean",),
            normalize="Normalize" in sentence.kinds,
            lowercase=sentence.lowercases,
            text=replace(sentence.text(), chat=False),
        )
        self.tensors = {weight.name: StoredTensor(weight.shape, "float32") for weight in self.weights}
        self._last_read: tuple[str, NDArray[Any]] | None = None

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        if self._last_read is None or self._last_read[0] != name:
            self._last_read = name, self._file.read(self._stored[name])
        values = self._last_read[1]
        return (values.T if self._uses[name] == "transposed matrix" else values)[rows]

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored[name].dims)[:: -1 if self._uses[name] == "transposed matrix" else 1]

    def _check_inputs(self) -> None:
        graph = self._file.model.graph
        inputs = {each.name for each in graph.input} - self._stored.keys()
        names = [*inputs, *(output.name for output in graph.output)]
        if any(name.startswith(("past", "present", "decoder_", "encoder_hidden", "use_cache")) for name in names):
            self._source.refuse_decoder()
        known = [frontend.TOKEN_IDS, *frontend.FILLED_INPUTS, frontend.POSITIONS]
        if frontend.TOKEN_IDS not in inputs or not inputs.issubset(known):
            self._source.refuse(
                f"is not a text encoder: it takes {', '.join(sorted(inputs)) or 'nothing'}. "
                f"An encoder takes {known[0]}, and any of {', '.join(known[1:])}."
            )

    def _choose_output(self, states_pooling: bool, other_modules: Collection[str]) -> str:
        outputs = [output.name for output in self._file.model.graph.output]
        by_token = [name for name in TOKEN_OUTPUTS if name in outputs]
        if POOLED_OUTPUT in outputs and (other_modules or not states_pooling or not by_token):
            return POOLED_OUTPUT
        if other_modules:
            self._source.refuse(
                f"ends in a {min(other_modules)} module, which is not in its ONNX graph. Export it with all of its "
                "modules: optimum-cli export onnx --library sentence_transformers --model MODEL FOLDER"
            )
        if not by_token and "logits" in outputs[0]:
            self._source.refuse(
                f"gives {outputs[0]} rather than embeddings, as a decoder or a reranker does. Use its "
                "safetensors or GGUF model, or export an encoder with --task feature-extraction."
            )
        return str((by_token or outputs)[0])

    def _needed_nodes(self) -> list[onnx.NodeProto]:
        needed, nodes = {self._output}, []
        for node in reversed(self._file.model.graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
                for attribute in node.attribute:
                    if attribute.t.data_location == TensorProto.EXTERNAL:
                        attribute.t.CopyFrom(numpy_helper.from_array(self._file.read(attribute.t)))
        if not nodes:
            self._source.refuse(f"has no node that computes its output {self._output}. Export the model again.")
        return nodes[::-1]

    def _check_operators(self) -> None:
        remedy = "Use its float32 export, usually model.onnx, and choose the size with --quant."
        if quantized := QUANTIZED_OPERATORS.intersection(node.op_type for node in self._nodes):
            self._source.refuse(f"is already quantized, with the operator {min(quantized)}. {remedy}")
        if any(each.data_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16) for each in self._stored.values()):
            self._source.refuse(f"computes in 16-bit floats. {remedy}")
        if unknown := frontend.unsupported_operators(self._nodes):
            self._source.refuse(
                f"uses ONNX operators that are not supported: {', '.join(unknown)}. "
                "Use an export of standard operators that no runtime has optimized, usually model.onnx."
            )

    def _find_uses(self) -> tuple[dict[str, Use], list[Any]]:
        """Return the matrices that only our kernels read, each in one way, and the shape of the output."""
        matrices = [
            name for name, each in self._stored.items() if each.data_type == TensorProto.FLOAT and len(each.dims) == 2
        ]
        model = self._without(matrices)
        try:
            imported = frontend.import_graph(model, self.context)
        except CompileError as error:
            self._source.refuse(f"cannot be compiled. {error}")
        patterns = Patterns(imported)
        steps, needed = patterns.cover()
        uses: dict[str, set[Use]] = {}
        for match in steps.values():
            if isinstance(match, Lookup):
                uses.setdefault(match.table, set()).add("table")
            elif isinstance(match, Projection):
                uses.setdefault(match.matrix, set()).add("transposed matrix" if match.transposed else "matrix")
        others = {name for parameter, name in imported.weights.items() if parameter in needed}
        packed = {name: ways.pop() for name, ways in uses.items() if len(ways) == 1 and name not in others}

        shape = frontend.shape_of(patterns.result)
        fits = any(imported.sizes.equal(shape[:-1], rows) for rows in ([1], [1, imported.sizes.tokens]))
        if not (fits and isinstance(shape[-1], int) and patterns.result.ty.dtype == "float32" and packed):
            self._source.refuse(
                f"is not a text encoder: its output {self._output} is {patterns.result.ty.dtype} of shape {shape}, "
                "where an encoder's weights give a float32 vector for each token or for the whole text."
            )
        return packed, shape

    def _without(self, weights: Collection[str]) -> onnx.ModelProto:
        """Return the model with these weights as inputs, and every other tensor inside it."""
        model, stored = self._file.model, self._stored
        text = (frontend.TOKEN_IDS, *frontend.FILLED_INPUTS, frontend.POSITIONS)
        graph = helper.make_graph(
            self._nodes,
            "encoder",
            [each for each in model.graph.input if each.name in text and each.name not in stored]
            + [helper.make_tensor_value_info(name, TensorProto.FLOAT, stored[name].dims) for name in weights],
            [output for output in model.graph.output if output.name == self._output],
            [numpy_helper.from_array(self._file.read(stored[name]), name) for name in stored if name not in weights],
        )
        return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
