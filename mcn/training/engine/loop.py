"""The training loop. Samples, random numbers and learning rates are functions of the step."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn

from mcn.model.errors import InputError, MCNError
from mcn.training.data.sampling import BatchSampler, mix_seeds
from mcn.training.engine.checkpoint import Checkpoint, RunDirectory, get_optimizer_tensors, write_checkpoint
from mcn.training.engine.devices import has_bfloat16
from mcn.training.engine.metrics_logger import MetricsLogger
from mcn.training.recipes.recipe import Stage, TrainingJob

LOG_EVERY_STEPS = 10
VALIDATION_BATCH_COUNT = 4


class DivergenceError(MCNError):
    code = "diverged"


class StageLoss(nn.Module):
    """Computes a stage's loss in `forward`, so that DistributedDataParallel can wrap it."""

    def __init__(self, network: nn.Module, stage: Stage, device: torch.device, mixed_precision: bool) -> None:
        super().__init__()
        self.network, self.stage, self.device = network, stage, device
        is_requested = mixed_precision and (device.type != "cpu" or stage.bfloat16_on_cpu)
        self.autocast = is_requested and has_bfloat16(device)

    def forward(self, batch: Any) -> Mapping[str, Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            batch = send_to_device(batch, self.device, non_blocking=self.device.type == "cuda")
            return self.stage.loss(batch)

    def unfreeze(self) -> None:
        for module in self.stage.trains:
            module.train().requires_grad_(True)


class Trainer:
    """Trains from `start`, a new run's first checkpoint or an unfinished run's last, through every stage."""

    def __init__(
        self,
        start: Checkpoint,
        job: TrainingJob,
        run: RunDirectory,
        accelerator: Accelerator,
        checkpoint_every_s: float,
    ) -> None:
        self.start, self.run, self.accelerator = start, run, accelerator
        self.job = replace(job, kept=start.header.spec.provenance.kept)
        self.checkpoint_every_s = checkpoint_every_s
        self.recipe = start.build_recipe()
        self.network = start.build_network().to(job.device)

    def train(self) -> Checkpoint:
        resumed = self.start.header
        if resumed.trained:
            return self.start
        for index, stage in enumerate(self._iter_stages()):
            if index <= resumed.stage:
                self.network.load_state_dict(self.start.weights)
            if index == resumed.stage:
                self.start.restore_optimizer(stage.optimizer)
            if index >= resumed.stage:
                self._train_stage(index, stage, first_step=resumed.step if index == resumed.stage else 0)
        return self._save_checkpoint({}, trained=True)

    def _iter_stages(self) -> Iterator[Stage]:
        stages = self.recipe.stages(self.network, self.job)
        for index in count():
            torch.manual_seed(mix_seeds(self.job.seed, index))
            self.network.eval().requires_grad_(True)
            with self.accelerator.local_main_process_first():  # The other processes then reuse its caches.
                stage = next(stages, None)
            if stage is None:
                return
            yield stage

    def _train_stage(self, index: int, stage: Stage, first_step: int) -> None:
        accelerator, optimizer = self.accelerator, stage.optimizer
        rank, processes = accelerator.process_index, accelerator.num_processes
        if stage.batch_size % processes:
            raise InputError(
                f"Stage '{stage.name}' has batches of {stage.batch_size}, which {processes} processes "
                "cannot divide equally. Change the batch size with --set, or the number of processes."
            )
        steps = min(stage.steps, self.job.max_steps or stage.steps)
        remaining = range(first_step, steps)
        if not remaining:
            return
        seed = mix_seeds(self.job.seed, index)
        batches = BatchSampler(stage.samples, seed, stage.batch_size, rank, processes)
        rates = [group["lr"] for group in optimizer.param_groups]
        self.network.requires_grad_(False)
        loss = StageLoss(self.network, stage, self.job.device, self.recipe.settings.mixed_precision)
        loss.unfreeze()
        distributed_loss = accelerator.prepare_model(loss)
        trained = [parameter for parameter in self.network.parameters() if parameter.requires_grad]

        batch_iterator = batches.read(remaining, stage.workers, pinned=self.job.device.type == "cuda")
        saved_at, is_main_process = time.monotonic(), accelerator.is_main_process
        with MetricsLogger(self.run.curves, stage.name, remaining, enabled=is_main_process) as logger:
            for step, batch in zip(remaining, batch_iterator, strict=True):
                torch.manual_seed(mix_seeds(seed, step, rank))
                factor = stage.schedule((step + 0.5) / steps)
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * factor
                losses = distributed_loss(batch)
                total = torch.stack([value.float() for value in losses.values()]).sum()
                accelerator.backward(total)
                if not total.isfinite():
                    raise self._record_divergence(stage, step)
                if stage.max_grad_norm:
                    nn.utils.clip_grad_norm_(trained, stage.max_grad_norm)
                optimizer.step()
                optimizer.zero_grad()

                step_count = step + 1
                logger.add_losses(losses)
                if step_count % LOG_EVERY_STEPS == 0 or step_count == steps:
                    logger.log_training(step_count, rates[0] * factor)
                is_checkpoint_due = time.monotonic() - saved_at >= self.checkpoint_every_s
                if is_main_process and (is_checkpoint_due or step_count == steps):
                    if not all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
                        raise self._record_divergence(stage, step)
                    self._save_checkpoint(get_optimizer_tensors(optimizer), stage=index, step=step_count)
                    logger.log_validation(step_count, self._compute_validation_losses(loss))
                    saved_at = time.monotonic()
        accelerator.free_memory()

    @torch.no_grad()
    def _compute_validation_losses(self, loss: StageLoss) -> list[Mapping[str, Tensor]]:
        stage = loss.stage
        if stage.held_out is None or self.job.max_steps:
            return []
        batch_size = stage.batch_size // self.accelerator.num_processes
        batches = BatchSampler(stage.held_out, self.job.seed, batch_size)
        self.network.eval()
        losses = [loss(batch) for batch in batches.read(range(VALIDATION_BATCH_COUNT))]
        loss.unfreeze()
        return losses

    def _save_checkpoint(self, optimizer: dict[str, Tensor], **position: int) -> Checkpoint:
        header = self.start.header.model_copy(update=position)
        checkpoint = Checkpoint(header, self.network.state_dict(), optimizer)
        if self.accelerator.is_main_process:
            write_checkpoint(self.run.checkpoint, checkpoint)
        return checkpoint

    def _record_divergence(self, stage: Stage, step: int) -> DivergenceError:
        error = DivergenceError(
            f"Training diverged at step {step + 1} of stage '{stage.name}': the loss or the weights are no "
            "longer finite. No model was written. Lower the learning rate with --set and run again."
        )
        self.run.end(str(error))
        return error
