"""Two inference runtimes behind one set of interfaces. These names are the public surface."""

import importlib
from types import ModuleType

from twinfer.backends.base import Backend
from twinfer.backends.registry import backend
from twinfer.backends.workload import (
    Replay,
    Stream,
    WorkingMemDescriptor,
    Workload,
    WorkloadFactory,
)
from twinfer.compiled import CompiledModel
from twinfer.errors import (
    ArgumentError,
    BindingError,
    DeviceError,
    ExecutionError,
    GraphError,
    MemoryImportError,
    ModelError,
    PlanError,
    StateError,
    TwinferError,
    UnsupportedError,
)
from twinfer.fusion.components import (
    ComponentServices,
    ComponentType,
    KernelComponent,
    OutputComponent,
    Stage,
)
from twinfer.fusion.context import MemoryDescriptor, MemoryType, WorkloadContext
from twinfer.fusion.graph import KernelComponentGraph
from twinfer.fusion.policy import FusionPolicy
from twinfer.fusion.stream import KernelComponentGroup, KernelComponentStream
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Network
from twinfer.graph.types import DataLayout, Quantization
from twinfer.importers import Limits, read_model
from twinfer.memory.blocks import MemBin, MemBlock, MemoryStrategy, min_possible_memory
from twinfer.memory.groups import MemoryGroup
from twinfer.memory.pools import (
    BlobLifetimeManager,
    MemoryManager,
    OffsetLifetimeManager,
    PoolManager,
)
from twinfer.memory.search import SearchStrategy
from twinfer.memory.strategies import (
    ConstantMemoryStrategy,
    GreedyOffsetStrategy,
    SingleAxisPriorityList,
)
from twinfer.memory.validator import StrategyValidator
from twinfer.model import Model, load
from twinfer.resident import ResidentRun
from twinfer.runtime.optimize import Options, optimize
from twinfer.runtime.runtime import Runtime
from twinfer.runtime.threadpool import Priority, Status, Threadpool
from twinfer.runtime.working_memory import (
    BinAllocator,
    InputMemDescriptorCoords,
    OutputMemDescriptorCoords,
    TensorMemory,
    WorkingMemHandle,
)
from twinfer.tensors.factory import TensorHandleFactory
from twinfer.tensors.handles import SubTensorHandle, TensorHandle
from twinfer.tensors.info import Padding, Region, TensorInfo
from twinfer.tensors.output_handler import OutputHandler, WorkloadDataCollector
from twinfer.tensors.printing import IOFormatInfo, PrintRegion
from twinfer.tensors.storage import MemorySource, State
from twinfer.tensors.tensor import Tensor

__all__ = [
    "ArgumentError",
    "Backend",
    "BinAllocator",
    "BindingError",
    "BlobLifetimeManager",
    "CompiledModel",
    "ComponentServices",
    "ComponentType",
    "ConstantMemoryStrategy",
    "DataLayout",
    "DeviceError",
    "ExecutionError",
    "FusionPolicy",
    "GraphError",
    "GreedyOffsetStrategy",
    "IOFormatInfo",
    "InputMemDescriptorCoords",
    "KernelComponent",
    "KernelComponentGraph",
    "KernelComponentGroup",
    "KernelComponentStream",
    "Limits",
    "MemBin",
    "MemBlock",
    "MemoryDescriptor",
    "MemoryGroup",
    "MemoryImportError",
    "MemoryManager",
    "MemorySource",
    "MemoryStrategy",
    "MemoryType",
    "Model",
    "ModelError",
    "Network",
    "NetworkBuilder",
    "OffsetLifetimeManager",
    "Options",
    "OutputComponent",
    "OutputHandler",
    "OutputMemDescriptorCoords",
    "Padding",
    "PlanError",
    "PoolManager",
    "PrintRegion",
    "Priority",
    "Quantization",
    "Region",
    "Replay",
    "ResidentRun",
    "Runtime",
    "SearchStrategy",
    "SingleAxisPriorityList",
    "Stage",
    "State",
    "StateError",
    "Status",
    "StrategyValidator",
    "Stream",
    "SubTensorHandle",
    "Tensor",
    "TensorHandle",
    "TensorHandleFactory",
    "TensorInfo",
    "TensorMemory",
    "Threadpool",
    "TwinferError",
    "UnsupportedError",
    "WorkingMemDescriptor",
    "WorkingMemHandle",
    "Workload",
    "WorkloadContext",
    "WorkloadDataCollector",
    "WorkloadFactory",
    "backend",
    "load",
    "min_possible_memory",
    "ops",
    "optimize",
    "read_model",
]


def __getattr__(name: str) -> ModuleType:
    """`onnx_backend` loads on first use, since onnx is slow to import."""
    if name == "onnx_backend":
        return importlib.import_module("twinfer.onnx_backend")
    raise AttributeError(f"module 'twinfer' has no attribute {name!r}")
