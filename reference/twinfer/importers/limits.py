"""How large a model may be. A file is untrusted, and a few bytes of it can ask for terabytes."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

from twinfer.errors import ArgumentError, ModelError
from twinfer.graph import ops
from twinfer.graph.network import Network
from twinfer.graph.types import DType, TensorType
from twinfer.placement.blocks import MemBlock, min_possible_memory

_VARIABLE = "TWINFER_LIMITS"
_NUMPY_RANK = 32
"""NumPy broadcasts no more axes than this."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A model beyond any of these is refused with a `ModelError`, before its memory is taken."""

    max_rank: int = 16
    max_nodes: int = 2**18
    """The model's nodes with its functions expanded, and also the primitives that they become."""
    max_span: int = 2**19
    """The taps of a window or a resampling filter, and the length of a resized axis."""
    max_trips: int = 2**12
    """Of all the model's loops together, which are unrolled."""
    max_tensor_bytes: int = 2**31
    max_total_bytes: int = 2**34
    """The constants, folded ones included, and the most tensors that are live at once."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, int) or not 0 < value < 2**60:
                raise ArgumentError(f"{name} must be a whole number from 1 to 2^60, not {value!r}")
        if self.max_rank > _NUMPY_RANK:
            raise ArgumentError(f"max_rank is at most {_NUMPY_RANK}, not {self.max_rank}")


DEFAULTS = Limits()


def default_limits() -> Limits:
    """The defaults, but for those that the environment gives as `max_rank=20,max_nodes=1e6`."""
    names, given = [field.name for field in fields(Limits)], {}
    for entry in os.environ.get(_VARIABLE, "").replace(",", " ").split():
        name, _, number = entry.partition("=")
        if name not in names:
            raise ArgumentError(f"{_VARIABLE} has {entry!r}; the limits are {', '.join(names)}")
        try:
            given[name] = int(float(number))
        except (ValueError, OverflowError):
            raise ArgumentError(f"{_VARIABLE} has {entry!r}, where {name} needs a number") from None
    return Limits(**given)


def enforce(limits: Limits, name: str, amount: int, what: str) -> None:
    """Refuse the model if `what` needs an `amount` beyond the limit called `name`."""
    if amount > getattr(limits, name):
        raise ModelError(
            f"{what} needs {name}={amount}, but the limit is {getattr(limits, name)}; if you "
            f"trust the model, raise it with limits=Limits({name}=N) or {_VARIABLE}={name}=N"
        )


def admit_tensor(limits: Limits, shape: Sequence[int], dtype: DType, what: str) -> None:
    """Hold a tensor to the limits. An empty axis counts as 1: the others may still be walked."""
    enforce(limits, "max_rank", len(shape), what)
    size = math.prod(filter(None, shape)) * dtype.itemsize
    if size > limits.max_tensor_bytes:
        enforce(limits, "max_tensor_bytes", size, f"{what}, {dtype}{list(shape)},")


def admit_op(limits: Limits, op: ops.Op, x: TensorType, what: str) -> None:
    """Hold a window or a filter to the limits, since its result hides its cost. It reads `x`."""
    if isinstance(op, ops.Filter | ops.Pool):
        window = op.window
        enforce(limits, "max_span", math.prod(window.kernel), f"the window of {what}")
        batch, channels, extents = op.layout.unpack(x.shape)
        if isinstance(op, ops.ConvTranspose):
            extents = window.spread(extents)
        padded = tuple(n + abs(a) + abs(b) for n, (a, b) in zip(extents, window.pads))
        shape = op.layout.pack(batch, channels, padded)
        admit_tensor(limits, shape, x.dtype, f"the padded operand of {what}")
    elif isinstance(op, ops.Resize):
        for sampling in filter(None, op.axes):
            span = max(sampling.size, math.ceil(4 * sampling.stretch))
            enforce(limits, "max_span", span, f"a resized axis of {what}")


def admit_memory(limits: Limits, network: Network) -> None:
    """Hold to the limits the tensors that are live together in the model's order of nodes."""
    types, end = network.types, len(network.nodes)
    if sum(declared.nbytes for declared in types.values()) <= limits.max_total_bytes:
        return
    births = {name: at for at, node in enumerate(network.nodes) for name in node.outputs}
    deaths = births | {name: at for at, node in enumerate(network.nodes) for name in node.inputs}
    deaths |= dict.fromkeys([*network.constants, *network.outputs.values()], end)
    peak = min_possible_memory(
        MemBlock(births.get(name, 0), deaths.get(name, 0), declared.nbytes)
        for name, declared in types.items()
    )
    enforce(limits, "max_total_bytes", peak, "the model")


def admit_network(limits: Limits, network: Network) -> None:
    """Hold a finished network to the limits. An import checks each part as it comes."""
    enforce(limits, "max_nodes", len(network.nodes), "the network")
    for name, declared in network.types.items():
        admit_tensor(limits, declared.shape, declared.dtype, f"tensor {name!r}")
    for node in network.nodes:
        admit_op(limits, node.op, network.types[node.inputs[0]], str(node))
    admit_memory(limits, network)
