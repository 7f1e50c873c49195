"""What the generators ask of the fusion policy that made a group."""

from abc import ABC, abstractmethod

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.policy import FusionPolicy


class AnchoredPolicy(FusionPolicy, ABC):
    @abstractmethod
    def anchor(self, member: KernelComponent) -> KernelComponent:
        """The component whose result is the iteration space of `member`'s kernel."""

    def is_on_tensor_cores(self, member: KernelComponent) -> bool:
        """Whether it is part of an attention that was fused for them."""
        return False
