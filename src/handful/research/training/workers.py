"""The process group of a data-parallel run. Each process takes a shard of every step's tasks."""

import atexit
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from handful.research.episodes.devices import choose_device
from handful.research.training.launching import detect_cluster_environment, patch_zipapp_entry_point
from handful.utils.errors import require


class Workers:
    """This process's view of the process group.

    Attributes:
        count: The world size. Under torchrun it comes from the environment.
        rank: The global rank of this process. Only rank 0 writes files and logs.
    """

    def __init__(self, device: str = "auto", count: int = 1) -> None:
        require(count >= 1, f"`devices` must be at least 1, got {count}.")
        self.device = choose_device(device)
        self.rank = 0
        self.count = count
        local_count = count
        if torch.distributed.is_torchelastic_launched():
            local_count = int(os.environ["LOCAL_WORLD_SIZE"])
            self.count = int(os.environ["WORLD_SIZE"])
            require(
                count in (1, local_count),
                f"`devices` is {count}, but torchrun started {local_count} processes on this node.",
            )
        if self.count == 1:
            return
        from lightning_fabric import Fabric  # Slow to import, and unused by a single process.

        has_enough_gpus = self.device.index is None and local_count <= torch.cuda.device_count()
        require(
            self.device.type == "cpu" or has_enough_gpus,
            f"{local_count} processes need {local_count} CUDA GPUs and `device=cuda`, "
            "or `device=cpu`.",
        )
        self._fabric = Fabric(
            accelerator=self.device.type,
            strategy="ddp",
            devices=local_count,
            num_nodes=self.count // local_count,
            plugins=detect_cluster_environment(local_count),
        )
        self.device = self._fabric.device
        self.rank = self._fabric.global_rank

    def launch_processes(self) -> None:
        """Start the other processes with this program's command line, and wait until they join."""
        if self.count == 1:
            return
        with patch_zipapp_entry_point():
            self._fabric.launch()
        atexit.register(_destroy_process_group)
        world_size = torch.distributed.get_world_size()
        require(
            world_size == self.count,
            f"Expected {self.count} processes in the process group, but {world_size} joined.",
        )
        self._fabric.barrier()

    def select_shard(self, indices: range) -> range:
        """Return the contiguous slice of `indices` that this rank processes."""
        require(
            len(indices) >= self.count,
            f"{self.count} processes need at least {self.count} tasks per step, "
            f"got {len(indices)}.",
        )
        start = len(indices) * self.rank // self.count
        stop = len(indices) * (self.rank + 1) // self.count
        return indices[start:stop]

    @torch.no_grad()
    def all_reduce_tensors(self, tensors: Sequence[Tensor], weight: float) -> None:
        """Replace `tensors` in place by their weighted sums over all ranks, in one all-reduce."""
        flattened = torch.cat([tensor.flatten() for tensor in tensors]) * weight
        reduced = self._fabric.all_reduce(flattened, reduce_op="sum")
        assert isinstance(reduced, Tensor)
        chunks = reduced.split([tensor.numel() for tensor in tensors])
        for tensor, chunk in zip(tensors, chunks, strict=True):
            tensor.copy_(chunk.view_as(tensor))

    def reduce_any(self, flag: bool) -> bool:
        """Return True if `flag` is True on any rank."""
        if self.count == 1:
            return flag
        true_count = torch.tensor(float(flag), device=self.device)
        self.all_reduce_tensors([true_count], 1)
        return bool(true_count)


def _destroy_process_group() -> None:
    """Prevent an abort at interpreter exit, after which Fabric would kill the other processes."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
