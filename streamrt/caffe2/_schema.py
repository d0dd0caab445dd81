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
# Required fields are optional, since the library's complaint about a missing one would not be ours.
# Text names its fields, so these are the fields of every release. One whose number has passed to
# another name is here under that number plus 2000.
_MESSAGES = {
    "BlobProto": """
        1 name string; 2 type string; 3 tensor TensorProto; 4 content bytes;
        5 qtensor QTensorProto; 6 content_num_chunks int32; 7 content_chunk_id int32""",
    # Field 1000 is ours, and Caffe2 skips it. It marks dims [1] as standing for no dimensions.
    "QTensorProto": """
        1 dims int64 repeated; 2 precision int32; 3 scale double; 4 bias double; 5 is_signed bool;
        6 data int32 packed; 7 name string; 8 data_type DataType; 9 scales double repeated;
        10 biases double repeated; 11 axis int32; 12 is_multiparam bool; 1000 is_scalar bool""",
    "TensorProto": """
        1 dims int64 repeated; 2 data_type DataType; 3 float_data float packed;
        4 int32_data int32 packed; 5 byte_data bytes; 6 string_data bytes repeated; 7 name string;
        8 device_detail DeviceOption; 9 double_data double packed; 10 int64_data int64 packed;
        11 segment Segment; 12 storage_type StorageType; 13 raw_data bytes;
        14 external_data ExternalDataProto; 15 data_format uint32""",
    "ExternalDataProto": """
        1 source_type SourceType; 2 record_id string; 3 offset int64; 4 strides int64 repeated;
        5 record_size uint64""",
    "Segment": "1 begin int64; 2 end int64",
    "DeviceOption": """
        1 device_type DeviceType; 2 device_id int32; 3 random_seed uint32; 4 node_name string;
        5 numa_node_id int32; 6 extra_info string repeated; 7 hip_gpu_id int32;
        2002 cuda_gpu_id int32""",
    "NetDef": """
        1 name string; 2 op OperatorDef repeated; 3 type string; 4 num_workers int32;
        5 device_option DeviceOption; 6 arg Argument repeated; 7 external_input string repeated;
        8 external_output string repeated; 9 partition_info PartitionInfo repeated;
        2003 net_type string""",
    "PartitionInfo": """
        1 name string; 2 device_id int32 repeated; 3 extra_info string;
        4 backend_options BackendOptions repeated""",
    "BackendOptions": "1 backend_name string; 2 option MapFieldEntry repeated",
    "MapFieldEntry": "1 key string; 2 val string",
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

# The names that text may give for 0, 1, 2 and so on. A dash is a number that has none.
_ENUMS = {
    "DataType": """
        UNDEFINED FLOAT INT32 BYTE STRING BOOL UINT8 INT8 UINT16 INT16 INT64 - FLOAT16 DOUBLE
        ZERO_COLLISION_HASH REBATCHING_BUFFER""",
    "StorageType": "- TYPED RAW EXTERNAL NO_CONTENT",
    "SourceType": "INLINE_CONTAINER SIMPLE_FILE",
    "DeviceType": "CPU CUDA MKLDNN",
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


def _enums() -> descriptor_pb2.FileDescriptorProto:
    """Return the enums in proto3, which keeps an unknown value that proto2 drops in silence."""
    file = descriptor_pb2.FileDescriptorProto(name="enums.proto", package="caffe2", syntax="proto3")
    for enum_name, names in _ENUMS.items():
        values = file.enum_type.add(name=enum_name).value
        for number, name in enumerate(names.split()):
            values.add(name=f"UNNAMED_{number}" if name == "-" else name, number=number)
    return file


def _build() -> descriptor_pool.DescriptorPool:
    kinds = descriptor_pb2.FieldDescriptorProto
    enums = _enums()
    file = descriptor_pb2.FileDescriptorProto(
        name="caffe2.proto", package="caffe2", dependency=[enums.name]
    )
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind, *many in map(str.split, fields.split(";")):
            label = kinds.LABEL_REPEATED if many else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".caffe2.{kind}"
            elif kind in _ENUMS:
                field.type, field.type_name = kinds.TYPE_ENUM, f".caffe2.{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            if many == ["packed"]:
                field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(enums)
    pool.Add(file)
    return pool


_pool = _build()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"caffe2.{name}"))


BlobProto = _message("BlobProto")
QTensorProto = _message("QTensorProto")
TensorProto = _message("TensorProto")
NetProto = _message("NetDef")
