"""Lets the ranks of one machine add their results up through shared memory. All else stays with vLLM, and so gloo."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.parallel_state import in_the_same_node_as

from cpu_ops._ops.all_reduce import SharedAllReduce
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._vllm_plugin import logger


class Communicator(CpuCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shared: SharedAllReduce | None = None
        if not self.unique_name.startswith("tp"):
            return
        # Nodes may share a machine, as two containers do. What the user has declared decides, for every such setup.
        spans_nodes = self.world_size > get_current_vllm_config().parallel_config.local_world_size
        if not spans_nodes and all(in_the_same_node_as(self.cpu_group)):
            self._shared = SharedAllReduce(self.cpu_group)
        logger.info(
            "%d tensor parallel ranks add up through %s", self.world_size, "shared memory" if self._shared else "gloo"
        )

    def all_reduce(self, input_: Tensor) -> Tensor:
        if self._shared is None or input_.dtype not in FLOAT_DTYPES:
            return super().all_reduce(input_)
        return self._shared(input_)
