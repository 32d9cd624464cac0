"""Callbacks that tests add from the command line, to inject events into a run and to record its state."""

import builtins
import json
import os
import signal
import time
from copy import deepcopy
from pathlib import Path

import torch
from hydra.experimental.callback import Callback as HydraCallback
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor


class Probe(Callback):
    """Injects an event on `rank` at the start of each step in `at`, and records state in the run directory.

    The events are: `send` a signal (again after `repeat_after` seconds), `throw` a built-in exception, `stop`
    the Trainer, or `wait` for a stop signal. `handle` names a signal for which `setup` installs a handler.
    `weights_to`, `logits_to` and `batches_to` name the output files.
    """

    def __init__(
        self,
        at=(),
        rank=0,
        send=None,
        throw=None,
        stop=False,
        wait=False,
        handle=None,
        repeat_after=0,
        **output_files,
    ):
        self.at, self.rank, self.handle, self.output_files = at, rank, handle, output_files
        self.repeat_after = repeat_after
        self.send, self.throw, self.stop, self.wait = send, throw, stop, wait

    def setup(self, trainer, *_, **__):
        def print_newest_checkpoint(*_):
            newest = max(Path(trainer.default_root_dir, "checkpoints").iterdir())
            print("The earlier handler sees", newest.name)

        if self.handle:
            signal.signal(signal.Signals[self.handle], print_newest_checkpoint)

    def on_train_start(self, trainer, module):
        if "weights_to" in self.output_files and not trainer.global_step:
            state = module.state_dict().items()
            weights = {
                key: value.full_tensor() if isinstance(value, DTensor) else value for key, value in state
            }
            if trainer.is_global_zero:
                torch.save(weights, self._get_output_path(trainer, "weights_to"))

    @torch.no_grad()
    def on_train_end(self, trainer, module):
        if "logits_to" in self.output_files:
            ids, model = torch.tensor([list(b"the wind turns a small tab")]), deepcopy(module.model).eval()
            model.config._attn_implementation = "eager"
            torch.save((ids, model(ids).logits), self._get_output_path(trainer, "logits_to"))

    def on_train_batch_start(self, trainer, module, batch, *_):
        if "batches_to" in self.output_files:
            self._write_texts(trainer, batch)
        if trainer.global_step + 1 not in self.at or trainer.global_rank != self.rank:
            return
        if self.send:
            os.kill(os.getpid(), signal.Signals[self.send])
        if self.repeat_after:
            time.sleep(self.repeat_after)
            signal.raise_signal(signal.Signals[self.send])
        if self.throw:
            raise getattr(builtins, self.throw)("from the probe")
        if self.wait:
            self._wait_for_signal(trainer)
        trainer.should_stop = self.stop

    def _get_output_path(self, trainer, name):
        return Path(trainer.default_root_dir, self.output_files[name])

    def _write_texts(self, trainer, batch):
        """Appends the step number and the text of each record, decoded from the model's input tokens."""
        tokenizer = trainer.datamodule.tokenizer
        ids = torch.cat([micro_batch.input_ids for micro_batch in batch.micro_batches])
        with self._get_output_path(trainer, "batches_to").open("a") as file:
            for text in tokenizer.decode(ids).split(tokenizer.eos_token):
                if text := text.removeprefix(tokenizer.bos_token or ""):
                    print(json.dumps([trainer.global_step + 1, text]), file=file)

    def _wait_for_signal(self, trainer):
        Path(trainer.default_root_dir, "waiting").touch()
        while not trainer.checkpoint_callback._signal_number:
            time.sleep(0.02)


class ReturnValueRecorder(HydraCallback):
    """Appends each job's return value, which a sweeper would receive, to the file `path`."""

    def __init__(self, path):
        self.path = path

    def on_job_end(self, config, job_return, **_):
        with Path(self.path).open("a") as file:
            print(json.dumps(job_return.return_value), file=file)
