"""Caffe2's protobuf messages, in a private pool that cannot clash with Caffe2's own.

They are built at import, so that no generated code ties us to one version of the library.
"""

from typing import Any, TypeAlias

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from streamrt._model.dtypes import DType

Proto: TypeAlias = Any
"""A message. Its fields exist only at run time."""

# Each field is "number name type", with "repeated" or "packed" after it if it is a list.
# Enums are int32, and required fields optional: the library would drop an unknown enum value
# in silence, and its complaint about a missing field would not be ours.
_MESSAGES = {
    "BlobProto": """
        1 name string; 2 type string; 3 tensor TensorProto; 4 content bytes;
        5 qtensor QTensorProto; 6 content_num_chunks int32; 7 content_chunk_id int32""",
    # Field 1000 is ours, and Caffe2 skips it. It marks dims [1] as standing for no dimensions.
    "QTensorProto": """
        1 dims int64 repeated; 2 precision int32; 3 scale double; 4 bias double; 5 is_signed bool;
        6 data int32 packed; 7 name string; 1000 is_scalar bool""",
    "TensorProto": """
        1 dims int64 repeated; 2 data_type int32; 3 float_data float packed;
        4 int32_data int32 packed; 5 byte_data bytes; 7 name string; 8 device_detail DeviceOption;
        9 double_data double packed; 10 int64_data int64 packed; 11 segment Segment;
        12 storage_type int32; 13 raw_data bytes""",
    "Segment": "1 begin int64; 2 end int64",
    "DeviceOption": """
        1 device_type int32; 2 device_id int32; 3 random_seed uint32; 4 node_name string;
        5 numa_node_id int32; 6 extra_info string repeated""",
    "NetDef": """
        1 name string; 2 op OperatorDef repeated; 3 type string; 4 num_workers int32;
        5 device_option DeviceOption; 6 arg Argument repeated; 7 external_input string repeated;
        8 external_output string repeated""",
    "OperatorDef": """
        1 input string repeated; 2 output string repeated; 3 name string; 4 type string;
        5 arg Argument repeated; 6 device_option DeviceOption; 7 engine string;
        8 control_input string repeated; 9 is_gradient_op bool; 10 debug_info string;
        11 domain string; 12 op_version int64""",
    "Argument": """
        1 name string; 2 f float; 3 i int64; 4 s bytes; 5 floats float repeated;
        6 ints int64 repeated; 7 strings bytes repeated; 8 n NetDef; 9 nets NetDef repeated;
        10 t TensorProto; 11 tensors TensorProto repeated; 12 qtensors QTensorProto repeated""",
}

DTYPES: dict[int, DType] = {
    1: np.dtype("float32"),
    2: np.dtype("int32"),
    5: np.dtype("bool"),
    6: np.dtype("uint8"),
    7: np.dtype("int8"),
    8: np.dtype("uint16"),
    9: np.dtype("int16"),
    10: np.dtype("int64"),
    12: np.dtype("float16"),
    13: np.dtype("float64"),
}
"""Caffe2's DataType numbers."""


def _build() -> descriptor_pool.DescriptorPool:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe2.proto", package="caffe2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind, *many in map(str.split, fields.split(";")):
            label = kinds.LABEL_REPEATED if many else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".caffe2.{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            if many == ["packed"]:
                field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_pool = _build()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"caffe2.{name}"))


BlobProto = _message("BlobProto")
QTensorProto = _message("QTensorProto")
TensorProto = _message("TensorProto")
NetProto = _message("NetDef")
