"""An ONNX runtime that compiles a model once, records its kernel launches and replays them."""

import importlib as _importlib
import typing as _typing

from ostinato._api.allocators import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
)
from ostinato._api.binding import IOBinding
from ostinato._api.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from ostinato._api.metadata import ModelMetadata, NodeArg
from ostinato._api.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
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

if _typing.TYPE_CHECKING:
    from ostinato import genai, profiler
    from ostinato._api.model_compiler import ModelCompiler, OrtCompileApiFlags
    from ostinato._compat import install
else:

    def __getattr__(name):
        """Imports what most programs never use when one does."""
        if name in ("genai", "profiler"):
            return _importlib.import_module(f"ostinato.{name}")
        if name in ("ModelCompiler", "OrtCompileApiFlags", "install"):
            home = "_compat" if name == "install" else "_api.model_compiler"
            return getattr(_importlib.import_module(f"ostinato.{home}"), name)
        if name == "capi":
            return _importlib.import_module("ostinato._compat.capi")
        if name in __all__:
            return getattr(_importlib.import_module("ostinato._api.rarities"), name)
        raise AttributeError(f"module 'ostinato' has no attribute {name!r}")


__version__ = get_version_string()
SessionIOBinding = IOBinding

__all__ = [
    "AdapterFormat",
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
    "LoraAdapter",
    "ModelCompiler",
    "ModelMetadata",
    "ModelPackage",
    "ModelPackageComponentContext",
    "ModelPackageContext",
    "ModelPackageOptions",
    "ModelPackageWriteMode",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtCompileApiFlags",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpContextData",
    "OrtEpContextDataBuffer",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtExternalInitializerInfo",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtSparseFormat",
    "OrtSyncStream",
    "OrtValue",
    "OstinatoError",
    "RunOptions",
    "RuntimeException",
    "SessionIOBinding",
    "SessionOptions",
    "SparseTensor",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "cuda_version",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "genai",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "install",
    "package_name",
    "preload_dlls",
    "print_debug_info",
    "profiler",
    "register_execution_provider_library",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "unregister_execution_provider_library",
    "version",
]
