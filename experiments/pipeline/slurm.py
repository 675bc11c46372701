"""The tasks of an `srun` step, read from SLURM's environment variables."""

import os
import re
from dataclasses import dataclass

from ...core.errors import UserError

FIRST_PORT = 15_000
PORT_COUNT = 15_000


@dataclass(frozen=True)
class SlurmStep:
    """The position of this process in a multi-task `srun` step."""

    node_count: int
    node_rank: int
    tasks_per_node: int
    local_rank: int
    master_address: str
    """The address of the first node, which hosts the rendezvous."""
    master_port: str

    @staticmethod
    def from_environment() -> SlurmStep | None:
        """Read the step from the environment.

        Returns:
            None outside `srun`, in a single-task step, and in a child of torchrun or a W&B agent.

        Raises:
            UserError: If the nodes have different task counts.
        """
        env = os.environ
        task_count = int(env.get("SLURM_STEP_NUM_TASKS", 1))
        if task_count == 1 or "LOCAL_WORLD_SIZE" in env or get_agent_index() is not None:
            return None
        node_count = int(env.get("SLURM_STEP_NUM_NODES") or env["SLURM_NNODES"])
        layout = env.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 4(x2),3
        distinct_counts = set(re.sub(r"\(x\d+\)", "", layout).split(","))
        if task_count % node_count or len(distinct_counts) > 1:
            raise UserError(
                f"srun spread {task_count} tasks unevenly over {node_count} nodes. Pass --nodes "
                "and --ntasks-per-node instead of --ntasks."
            )
        # Jobs, and steps of one job, may share a node, so each needs a different port.
        port_offset = int(env["SLURM_JOB_ID"]) * 101 + int(env.get("SLURM_STEP_ID", 0))
        return SlurmStep(
            node_count=node_count,
            node_rank=int(env["SLURM_NODEID"]),
            tasks_per_node=task_count // node_count,
            local_rank=int(env["SLURM_LOCALID"]),
            master_address=env.get("MASTER_ADDR") or _parse_first_host(env["SLURM_STEP_NODELIST"]),
            master_port=env.get("MASTER_PORT") or str(FIRST_PORT + port_offset % PORT_COUNT),
        )

    def to_torchrun_variables(self) -> dict[str, str]:
        """Return the environment variables that torchrun would set for this task as a rank."""
        rank_variables = {
            "RANK": self.node_rank * self.tasks_per_node + self.local_rank,
            "LOCAL_RANK": self.local_rank,
            "GROUP_RANK": self.node_rank,
            "WORLD_SIZE": self.node_count * self.tasks_per_node,
            "LOCAL_WORLD_SIZE": self.tasks_per_node,
        }
        rendezvous = {"MASTER_ADDR": self.master_address, "MASTER_PORT": self.master_port}
        return {name: str(value) for name, value in rank_variables.items()} | rendezvous

    def to_torchrun_options(self) -> list[str]:
        """Return the torchrun options that launch the ranks of this task's node."""
        return [
            f"--nnodes={self.node_count}",
            f"--node-rank={self.node_rank}",
            f"--master-addr={self.master_address}",
            f"--master-port={self.master_port}",
        ]


def get_agent_index() -> int | None:
    """Return the node-local index of the `srun` task that is this trial's W&B agent, if any."""
    env = os.environ
    is_trial = "WANDB_SWEEP_ID" in env and env.get("SLURM_TASK_PID") != str(os.getpid())
    return int(env["SLURM_LOCALID"]) if is_trial and "SLURM_LOCALID" in env else None


def _parse_first_host(node_list: str) -> str:
    """Return the first host of a SLURM node list: `gpu07` for `gpu[07-09,12],big1`."""
    from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

    return SLURMEnvironment.resolve_root_node_address(node_list)


def count_idle_nodes() -> int:
    """Count the allocated nodes that are idle because `srun` did not start this process."""
    return 0 if "SLURM_STEP_ID" in os.environ else int(os.environ.get("SLURM_NNODES", 1)) - 1
