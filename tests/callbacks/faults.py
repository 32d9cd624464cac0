"""A small regression whose data, gradients and weights can be corrupted at given steps."""

import torch
from lightning.pytorch import Callback, LightningModule

from framework.data.loaders import Loader
from tests.reference import gather_full_tensor
from tests.support import create_trainer


class RegressionModule(LightningModule):
    """`noise(step)` is the standard deviation of the labels. The module does not depend on the callbacks."""

    def __init__(self, noise=lambda step: 0.5, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.noise, self.fused = torch.nn.Linear(16, 1), noise, fused

    def training_step(self, batch, batch_idx):
        generator = torch.Generator().manual_seed(self.global_step * 8 + self.global_rank)
        inputs, errors = torch.randn(256, 17, generator=generator).split(16, 1)
        labels = inputs.mean(1, keepdim=True) + self.noise(self.global_step + 1) * errors
        return (self.linear(inputs).float() - labels).square().mean()

    def train_dataloader(self):
        return Loader(lambda: iter(range(10_000)), 10_000)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02, fused=self.fused)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 1000)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class FaultInjector(Callback):
    """Multiplies a gradient, or shifts the weights after the update, at given steps and on one rank."""

    def __init__(self, gradients=None, weights=(), rank=0, shift=1.0):
        self.gradients, self.weights, self.rank, self.shift = gradients or {}, weights, rank, shift

    def on_train_start(self, trainer, module):
        def scale_gradient(grad):
            return grad * self.gradients.get(trainer.global_step + 1, 1)

        def hook_output(_, inputs, output):
            if output.requires_grad and trainer.global_rank == self.rank:
                output.register_hook(scale_gradient)

        next(m for m in module.modules() if isinstance(m, torch.nn.Linear)).register_forward_hook(hook_output)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        # Replicas must stay equal; a shard belongs to one rank.
        for weight in module.parameters() if trainer.global_step in self.weights else ():
            sharded = hasattr(weight, "to_local")
            if not sharded or trainer.global_rank == self.rank:
                local = weight.to_local() if sharded else weight
                local.add_(
                    torch.randn(local.shape, generator=torch.Generator().manual_seed(0)), alpha=self.shift
                )


class StateHistory(Callback):
    """Records weights, optimizer state and learning rate after each step. It must be the last callback."""

    def __init__(self):
        self.states, self.learning_rates = {}, {}

    def on_train_batch_end(self, trainer, module, *_):
        (optimizer,) = trainer.optimizers
        moments = [
            value for p in module.parameters() for _, value in sorted(optimizer.state.get(p, {}).items())
        ]
        self.states[trainer.global_step] = torch.cat(
            [gather_full_tensor(t).flatten() for t in [*module.parameters(), *moments]]
        )
        self.learning_rates[trainer.global_step] = optimizer.param_groups[0]["lr"]

    def find_unchanged_steps(self):
        return [
            step
            for step, state in self.states.items()
            if step - 1 in self.states and torch.equal(state, self.states[step - 1])
        ]


def fit_with_history(output_directory, module, callbacks, steps, ckpt_path=None, datamodule=None, **trainer):
    history = StateHistory()
    trainer = create_trainer(output_directory, max_steps=steps, callbacks=[*callbacks, history], **trainer)
    trainer.fit(module, datamodule=datamodule, ckpt_path=ckpt_path)
    return history
