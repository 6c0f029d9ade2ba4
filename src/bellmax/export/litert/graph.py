"""Builds a LiteRT file one builtin operator at a time. All shapes are fixed."""

import collections
import math
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SCHEMA_VERSION = 3
FIRST_VERSIONS = {"BROADCAST_TO": 2}
"""The lowest version of each operator that has no version 1."""


class Tensor(NamedTuple):
    """An array that is known only at run time. Reshaping it adds an operator only if the result is read."""

    number: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def reshape(self, shape: tuple[int, ...]) -> "Tensor":
        return self._replace(shape=tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Value = Tensor | np.ndarray


def integers(values: Any) -> np.ndarray:
    return np.asarray(values, np.int32)


class Graph:
    """Collects tensors and operators, in the order in which they run."""

    def __init__(self) -> None:
        self._tensors: list[Any] = []
        self._as_stored: list[Tensor] = []
        self._operators: list[Any] = []
        self._codes: dict[str, int] = {}
        self._buffers = {b"": 0}  # The format keeps the first one empty.

    def tensor(self, shape: tuple[int, ...], dtype: Any, content: bytes = b"") -> Tensor:
        dtype = np.dtype(dtype)
        number = len(self._tensors)
        kind = getattr(schema.TensorType, dtype.name.upper())
        buffer = self._buffers.setdefault(content, len(self._buffers))
        stored = schema.TensorT(name=f"tensor{number}", shape=_stored_shape(shape), type=kind, buffer=buffer)
        self._tensors.append(stored)
        self._as_stored.append(Tensor(number, _stored_shape(shape), dtype))
        return self._as_stored[-1].reshape(shape)

    def apply(
        self, name: str, operands: list[Value], shape: tuple[int, ...], dtype: Any = None, options: Any = None
    ) -> Tensor:
        """Adds an operator and returns its one result, which has the first operand's dtype unless another is given."""
        result = self.tensor(shape, operands[0].dtype if dtype is None else dtype)
        self.add(name, operands, [result], options)
        return result

    def add(self, name: str, operands: list[Value], results: list[Tensor], options: Any = None) -> None:
        operator = schema.OperatorT(inputs=list(map(self._number, operands)), outputs=[each.number for each in results])
        operator.opcodeIndex = self._codes.setdefault(name, len(self._codes))
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self._operators.append(operator)

    def serialized(
        self, name: str, inputs: dict[str, Tensor], results: dict[str, Value], metadata: dict[str, str]
    ) -> bytes:
        # An output needs a tensor of its own, also where it is a constant, an input or another output.
        outputs = {key: self._reshaped(value, value.shape) for key, value in results.items()}
        self._copy_what_is_shared()
        subgraph = schema.SubGraphT(name=name, tensors=self._tensors, operators=self._operators)
        subgraph.inputs = [each.number for each in inputs.values()]
        subgraph.outputs = [each.number for each in outputs.values()]
        signature = schema.SignatureDefT(signatureKey="serving_default")
        signature.inputs = [self._named(*each) for each in inputs.items()]
        signature.outputs = [self._named(*each) for each in outputs.items()]
        model = schema.ModelT(version=SCHEMA_VERSION, description=name, subgraphs=[subgraph], signatureDefs=[signature])
        model.operatorCodes = [_operator_code(each) for each in self._codes]
        model.metadata = [schema.MetadataT(key, len(self._buffers) + place) for place, key in enumerate(metadata)]
        buffers = [*self._buffers, *(text.encode() for text in metadata.values())]
        model.buffers = [_AlignedBuffer(data=np.frombuffer(each, np.uint8) if each else None) for each in buffers]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _copy_what_is_shared(self) -> None:
        """Copies shared tensors before a reshape. LiteRT 2.4 reshapes in place, and may then overwrite the original."""
        operators = self._operators
        readers = collections.Counter(number for operator in operators for number in operator.inputs)
        self._operators = []
        for operator in operators:
            source = operator.inputs[0]
            if operator.opcodeIndex == self._codes["RESHAPE"] and readers[source] > 1:
                shared = self._as_stored[source]
                copy = self.apply("BROADCAST_TO", [shared, integers(shared.shape)], shared.shape)
                operator.inputs[0] = copy.number
            self._operators.append(operator)

    def _number(self, value: Value) -> int:
        if not isinstance(value, Tensor):
            return self.tensor(value.shape, value.dtype, value.tobytes()).number
        if self._as_stored[value.number].shape == _stored_shape(value.shape):
            return value.number
        return self._reshaped(value, value.shape).number

    def _reshaped(self, value: Value, shape: tuple[int, ...]) -> Tensor:
        source = self._as_stored[value.number] if isinstance(value, Tensor) else value
        return self.apply("RESHAPE", [source, integers(_stored_shape(shape))], shape)

    def _named(self, name: str, tensor: Tensor) -> Any:
        self._tensors[tensor.number].name = name  # For interfaces that know no signatures.
        return schema.TensorMapT(name=name, tensorIndex=tensor.number)


class _AlignedBuffer(schema.BufferT):
    """Aligns weights to 16 bytes, which the format asks for and its generated writer leaves out."""

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return int(super().Pack(builder))


def _stored_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, shape)) or (1,)  # Kernels differ in how they treat a shape without axes.


def _operator_code(name: str) -> Any:
    number = getattr(schema.BuiltinOperator, name)
    short = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=short, version=FIRST_VERSIONS.get(name, 1))
