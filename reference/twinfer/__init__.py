"""Two inference runtimes behind one set of interfaces. These names are the public surface."""

import importlib
from types import ModuleType

from twinfer.api.compiled import CompiledModel
from twinfer.api.lengths.sequence import SequenceRun
from twinfer.api.model import Model, load
from twinfer.api.resident import ResidentRun
from twinfer.backends.base import Backend
from twinfer.backends.fusion.components import (
    ComponentServices,
    ComponentType,
    KernelComponent,
    OutputComponent,
    Stage,
)
from twinfer.backends.fusion.context import MemoryDescriptor, MemoryType, WorkloadContext
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.backends.fusion.policy import FusionPolicy
from twinfer.backends.fusion.stream import KernelComponentGroup, KernelComponentStream
from twinfer.backends.plan import Home, Lifetime, Plan, PlannedTensor, Step, StepKind
from twinfer.backends.registry import backend
from twinfer.backends.workload import (
    Replay,
    Stream,
    WorkingMemDescriptor,
    Workload,
    WorkloadFactory,
)
from twinfer.compiler.options import Options
from twinfer.compiler.pipeline import optimize
from twinfer.errors import (
    ArgumentError,
    BindingError,
    DeviceError,
    ExecutionError,
    GraphError,
    HalfOverflowError,
    MemoryImportError,
    ModelError,
    OperandError,
    PlanError,
    StateError,
    TwinferError,
    UnsupportedError,
)
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Derivation, Network, Node
from twinfer.graph.types import DataLayout, Quantization
from twinfer.importers import Limits, read_model
from twinfer.placement.blocks import MemBin, MemBlock, MemoryStrategy, min_possible_memory
from twinfer.placement.search import SearchStrategy
from twinfer.placement.strategies import (
    ConstantMemoryStrategy,
    GreedyOffsetStrategy,
    SingleAxisPriorityList,
)
from twinfer.placement.validator import StrategyValidator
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
from twinfer.tensors.groups import MemoryGroup
from twinfer.tensors.handles import SubTensorHandle, TensorHandle
from twinfer.tensors.info import Padding, Region, TensorInfo
from twinfer.tensors.output_handler import OutputHandler, WorkloadDataCollector
from twinfer.tensors.pools import (
    BlobLifetimeManager,
    MemoryManager,
    OffsetLifetimeManager,
    PoolManager,
)
from twinfer.tensors.printing import IOFormatInfo, PrintRegion
from twinfer.tensors.storage import BufferSlice, Claim, DeviceBuffer, MemorySource, State, Storage
from twinfer.tensors.tensor import Tensor

__all__ = [
    "ArgumentError",
    "Backend",
    "BinAllocator",
    "BindingError",
    "BlobLifetimeManager",
    "BufferSlice",
    "Claim",
    "CompiledModel",
    "ComponentServices",
    "ComponentType",
    "ConstantMemoryStrategy",
    "DataLayout",
    "Derivation",
    "DeviceBuffer",
    "DeviceError",
    "ExecutionError",
    "FusionPolicy",
    "GraphError",
    "GreedyOffsetStrategy",
    "HalfOverflowError",
    "Home",
    "IOFormatInfo",
    "InputMemDescriptorCoords",
    "KernelComponent",
    "KernelComponentGraph",
    "KernelComponentGroup",
    "KernelComponentStream",
    "Lifetime",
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
    "Node",
    "OffsetLifetimeManager",
    "OperandError",
    "Options",
    "OutputComponent",
    "OutputHandler",
    "OutputMemDescriptorCoords",
    "Padding",
    "Plan",
    "PlanError",
    "PlannedTensor",
    "PoolManager",
    "PrintRegion",
    "Priority",
    "Quantization",
    "Region",
    "Replay",
    "ResidentRun",
    "Runtime",
    "SearchStrategy",
    "SequenceRun",
    "SingleAxisPriorityList",
    "Stage",
    "State",
    "StateError",
    "Status",
    "Step",
    "StepKind",
    "Storage",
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
