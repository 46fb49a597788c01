"""An ONNX runtime that compiles a model once, records its kernel launches and replays them."""

from ostinato._api.binding import IOBinding
from ostinato._api.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ostinato._api.metadata import ModelMetadata, NodeArg
from ostinato._api.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from ostinato._api.providers import get_all_providers, get_available_providers, get_device
from ostinato._api.session import InferenceSession
from ostinato._api.value import OrtValue
from ostinato._errors import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    OstinatoError,
    RuntimeException,
)

# The release of onnxruntime whose interface this is, since libraries compare it with onnxruntime's numbers.
# Ostinato's own is in its distribution's metadata.
__version__ = "1.32.0"

__all__ = [
    "EPFail",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtValue",
    "OstinatoError",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
