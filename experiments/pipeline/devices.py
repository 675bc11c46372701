"""Device selection. An installed but unusable GPU is an error, never a silent CPU fallback."""

import os

from ...core.devices import count_usable_gpus, format_gpu_hint
from ...core.errors import UserError, format_exception
from ..config.trainer import TrainerConfig

_CPU_SETTING = "trainer.accelerator=cpu"


def count_visible_gpus(trainer: TrainerConfig) -> int:
    """Count the GPUs that the run may use. 0 means that it runs on the CPU."""
    if trainer.accelerator == "cpu":
        return 0
    gpu_count = count_usable_gpus(_CPU_SETTING)
    if not gpu_count and trainer.accelerator in ("gpu", "cuda"):
        raise UserError.from_setting(
            "trainer.accelerator", trainer.accelerator, f"there is no CUDA GPU. Set {_CPU_SETTING}."
        )
    return gpu_count


def select_rank_device(trainer: TrainerConfig, local_rank: int, local_world_size: int) -> str:
    """Return `cpu`, or `cuda:<local_rank>` if the run uses GPUs."""
    gpu_count = count_visible_gpus(trainer)
    if not gpu_count:
        return "cpu"
    if gpu_count < local_world_size:
        raise UserError(
            f"{local_world_size} ranks run on this node, and each sees {gpu_count} GPU(s). Each "
            f"must see all {local_world_size}. Under SLURM, request "
            f"--gpus-per-node={local_world_size}, without --gpus-per-task and --gpu-bind."
        )
    return f"cuda:{local_rank}"


def check_device_works(device: str) -> None:
    """Check that `device` can run a kernel, and make it the current CUDA device."""
    if device == "cpu":
        return
    import torch

    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        hint = format_gpu_hint(_CPU_SETTING)
        raise UserError(f"{device} does not work ({format_exception(error)}). {hint}") from None


def partition_gpus(trainer: TrainerConfig, group_size: int) -> list[str]:
    """Partition the GPUs into CUDA_VISIBLE_DEVICES values of `group_size` devices each."""
    import torch

    gpu_count = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible_ids.split(",") if visible_ids else list(map(str, range(gpu_count)))
    starts = range(0, gpu_count - group_size + 1, group_size)
    return [",".join(gpu_ids[start : start + group_size]) for start in starts]
