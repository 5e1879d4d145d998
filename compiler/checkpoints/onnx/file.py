"""One ONNX file, and the tensors that it keeps in files beside it."""

import math
import posixpath
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NoReturn

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from precast.compiler.checkpoints.repository import LFS_POINTER, Repository, holds, refuse_lfs_pointer
from precast.runtime.errors import CompileError


class OnnxFile:
    def __init__(self, repository: Repository, file: str) -> None:
        self._repository, self._folder = repository, posixpath.dirname(file)
        self._path = repository.fetch(file)
        data = self._path.read_bytes()
        refuse_lfs_pointer(self._path, data[: len(LFS_POINTER)])
        try:
            self.model = onnx.load_model_from_string(data)
        except DecodeError:
            self._refuse("is truncated, or is not an ONNX file")
        if not (self.model.graph.node and self.model.graph.output and self.model.opset_import):
            self._refuse("is truncated, or holds no graph")

    def read(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        """Return a tensor's values. External ones are mapped, not read."""
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            fields = {entry.key: entry.value for entry in tensor.external_data}
            dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
            path, offset = self._external_file(tensor.name, fields.get("location", "")), int(fields.get("offset", 0))
            with path.open("rb") as file:
                refuse_lfs_pointer(path, file.read(len(LFS_POINTER)))
            size, needed = path.stat().st_size, offset + math.prod(shape) * dtype.itemsize
            if size < needed:
                raise CompileError(
                    f"{path} is truncated: it has {size:,} bytes, and {tensor.name} needs {needed:,}. "
                    "Delete it, and download or copy it again."
                )
            return np.memmap(path, dtype, "r", offset, shape or (1,)).reshape(shape)
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            self._refuse(f"has a damaged tensor, {tensor.name} ({error})")

    def _external_file(self, tensor: str, location: str) -> Path:
        outside = CompileError(
            f"{self._path} keeps {tensor} in {location!r}, which is outside its folder. "
            "Export the model again, with its external data beside it."
        )
        if PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts:
            raise outside
        file = str(PurePosixPath(self._folder, location))
        if not holds(self._repository, file):
            raise CompileError(
                f"{self._path} keeps {tensor} in {location!r}, which is missing. Download or copy it too."
            )
        path = self._repository.fetch(file)
        # In the hub's cache, the model and its data are both links into one folder of blobs.
        homes = (self._path.parent.resolve(), self._path.resolve().parent)
        if not any(path.resolve().is_relative_to(home) for home in homes):
            raise outside
        return path

    def _refuse(self, problem: str) -> NoReturn:
        raise CompileError(f"{self._path} {problem}. Delete it, and download or copy it again.") from None
