"""Detection of the launcher of a distributed run: torchrun, srun, or this process.

Fabric's own detection assumes that the scheduler starts every process of a cluster job.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from handful.utils.errors import require

if TYPE_CHECKING:
    from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment

# Set by srun, Open MPI, MPICH, LSF's jsrun and generic launchers, in that order. SLURM_NTASKS is
# excluded: it is the size of the allocation, and the batch script still runs only once.
_WORLD_SIZE_VARIABLES = (
    "SLURM_STEP_NUM_TASKS",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "JSM_NAMESPACE_SIZE",
    "WORLD_SIZE",
)
_RENDEZVOUS_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
)


def detect_cluster_environment(
    process_count: int,
) -> "ClusterEnvironment":
    """Return the Fabric environment that runs `process_count` processes on this machine."""
    # Fabric is slow to import, and unused by a single process.
    from lightning_fabric.plugins.environments.lightning import LightningEnvironment
    from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
    from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment

    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    world_sizes = {name: int(os.environ.get(name) or 1) for name in _WORLD_SIZE_VARIABLES}
    is_child_process = world_sizes["WORLD_SIZE"] == process_count and "LOCAL_RANK" in os.environ
    if is_child_process:
        return LightningEnvironment()
    is_single_node = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    if is_single_node and world_sizes["SLURM_STEP_NUM_TASKS"] == process_count:
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(process_count))  # Required by Fabric.
        return SLURMEnvironment(auto_requeue=False)
    for name, world_size in world_sizes.items():
        require(
            world_size == 1,
            f"`devices={process_count}` launches worker processes, but this process is already "
            f"one of {world_size} ({name}). Launch one process, or use torchrun for several nodes.",
        )
    for name in _RENDEZVOUS_VARIABLES:  # Their values describe a single-process job.
        os.environ.pop(name, None)
    return LightningEnvironment()


@contextmanager
def patch_zipapp_entry_point() -> Iterator[None]:
    """Make Fabric launch a zip application, such as handful.exe, by path and not as a module."""
    main_module = sys.modules["__main__"]
    original_spec = main_module.__spec__
    original_program = sys.argv[0]
    if original_spec and original_spec.name == "__main__" and original_spec.origin:
        main_module.__spec__ = None
        # The Windows launcher strips ".exe" from sys.argv[0].
        sys.argv[0] = str(Path(original_spec.origin).parent)
    try:
        yield
    finally:
        main_module.__spec__ = original_spec
        sys.argv[0] = original_program
