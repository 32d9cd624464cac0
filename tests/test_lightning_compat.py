"""The internals of Lightning and of the DataLoader that lightning_compat relies on, and that only it uses.

Where a function works around Lightning, its test also runs without the function. If that case fails after
an upgrade, the workaround may no longer be needed.
"""

import ast
import gc
import re
import signal
import weakref
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import DataLoader, SequentialSampler

from framework import lightning_compat
from tests.reuse.support import ignore_small_run_warnings
from tests.support import ROOT, create_trainer

pytestmark = ignore_small_run_warnings


class CountingModule(LightningModule):
    """Records (epoch, batch index) for each training batch, and counts validation batches."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.positions, self.validation_batch_count = [], 0

    def training_step(self, batch, batch_idx):
        self.positions.append((self.current_epoch, batch_idx))
        return self.weight**2

    def validation_step(self, batch, batch_idx):
        self.validation_batch_count += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(range(4))

    def val_dataloader(self):
        return DataLoader(range(2))


class CallerRecordingSampler:
    """A batch sampler that records the callers of each `iter`."""

    def __init__(self):
        self.callers = []

    def __len__(self):
        return 4

    def __iter__(self):
        self.callers.append(lightning_compat.find_callers())
        return iter([[0], [1], [2], [3]])


def create_hook_trainer(directory, hooks, **arguments):
    return create_trainer(directory, callbacks=[LambdaCallback(**hooks)], **arguments)


def test_should_update_logs_is_true_on_the_steps_that_loggers_record(tmp_path):
    class LoggingModule(CountingModule):
        def on_train_batch_end(self, *_):
            self.log("is_due", float(lightning_compat.should_update_logs(self.trainer)))
            due_steps.extend([self.global_step] * lightning_compat.should_update_logs(self.trainer))

    due_steps, logger = [], CSVLogger(tmp_path)
    create_trainer(tmp_path, logger=logger, log_every_n_steps=3, max_steps=7).fit(LoggingModule())
    assert due_steps == [3, 6]
    assert Path(logger.log_dir, "metrics.csv").read_text().split()[1:] == ["0,1.0,2", "1,1.0,5"]


@pytest.mark.parametrize("disabled", [False, True])
def test_disable_signal_handlers_keeps_the_sigterm_handler(tmp_path, disabled):
    original, handlers = signal.getsignal(signal.SIGTERM), []
    hooks = {
        "on_fit_start": lambda trainer, _: disabled and lightning_compat.disable_signal_handlers(trainer),
        "on_train_start": lambda *_: handlers.append(signal.getsignal(signal.SIGTERM)),
    }
    create_hook_trainer(tmp_path, hooks, max_steps=1).fit(CountingModule())
    assert (handlers == [original]) == disabled


def test_run_validation_loop_validates_and_training_continues(tmp_path):
    stages, module = [], CountingModule()
    hooks = {
        "on_train_start": lambda trainer, _: lightning_compat.run_validation_loop(trainer),
        "on_validation_batch_end": lambda trainer, *_: stages.append(trainer.state.stage),
        "on_train_batch_end": lambda trainer, *_: stages.append(trainer.state.stage),
    }
    create_hook_trainer(tmp_path, hooks, max_steps=2, limit_val_batches=2).fit(module)
    assert stages == ["validate", "validate", "train", "train"]
    assert module.training and module.weight.item() == pytest.approx(0.8**2)


@pytest.mark.parametrize(("name", "expected_steps"), [("max_steps", 2), ("max_epochs", 8)])
def test_limits_are_read_only_on_the_trainer_and_can_be_set_on_its_loop(tmp_path, name, expected_steps):
    trainer = create_trainer(tmp_path, max_epochs=3)
    with pytest.raises(AttributeError):
        setattr(trainer, name, 2)
    getattr(lightning_compat, f"set_{name}")(trainer, 2)
    trainer.fit(CountingModule())
    assert (getattr(trainer, name), trainer.global_step) == (2, expected_steps)


def test_lr_finder_callback_is_recognized_and_is_first(tmp_path):
    class InspectingModule(CountingModule):
        def on_train_start(self):
            matches.extend(map(lightning_compat.is_lr_finder_callback, self.trainer.callbacks))

    matches = []
    Tuner(create_trainer(tmp_path, max_epochs=1)).lr_find(
        InspectingModule(), num_training=2, update_attr=False
    )
    assert matches == [True]
    assert not lightning_compat.is_lr_finder_callback(LambdaCallback())


def test_batch_count_spans_epochs_and_logger_step_counts_optimizer_steps(tmp_path):
    trainer = create_trainer(tmp_path, max_epochs=2, accumulate_grad_batches=2)
    assert (lightning_compat.count_fetched_batches(trainer), lightning_compat.get_logger_step(trainer)) == (
        0,
        0,
    )
    trainer.fit(CountingModule())
    assert (lightning_compat.count_fetched_batches(trainer), lightning_compat.get_logger_step(trainer)) == (
        8,
        4,
    )


def test_set_logger_step_sets_the_step_that_loggers_record(tmp_path):
    hooks = {
        "on_train_start": lambda trainer, _: lightning_compat.set_logger_step(trainer, 40),
        "on_train_batch_end": lambda _, module, *__: module.log("value", 1.0),
    }
    logger = CSVLogger(tmp_path)
    create_hook_trainer(tmp_path, hooks, logger=logger, log_every_n_steps=1, max_steps=2).fit(
        CountingModule()
    )
    assert Path(logger.log_dir, "metrics.csv").read_text().split()[1:] == ["0,40,1.0", "0,41,1.0"]


@pytest.mark.filterwarnings("ignore:.*not resumable")
@pytest.mark.parametrize("method", ["write_loop_counters", "rewind_fit_loop"])
@pytest.mark.parametrize("total_batches", [2, 4, 5])
def test_training_resumes_at_the_given_counters(tmp_path, method, total_batches):
    counters = lightning_compat.LoopCounters(total_batches // 4, total_batches, total_batches % 4)
    trainer, path, hooks = create_trainer(tmp_path, max_steps=7), tmp_path / "last.ckpt", {}
    trainer.fit(CountingModule())
    trainer.save_checkpoint(path)
    if method == "write_loop_counters":
        checkpoint = torch.load(path, weights_only=True)
        lightning_compat.write_loop_counters(checkpoint, counters)
        torch.save(checkpoint, path)
    else:
        hooks["on_train_start"] = lambda trainer, _: lightning_compat.rewind_fit_loop(trainer, counters)
    module = CountingModule()
    create_hook_trainer(tmp_path, hooks, max_epochs=3).fit(module, ckpt_path=path, weights_only=True)
    assert module.positions == [divmod(index, 4) for index in range(total_batches, 12)]


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize(
    ("entry_point", "hook"),
    [
        ("fit", "on_train_batch_end"),
        ("fit", "on_validation_batch_end"),
        ("validate", "on_validation_batch_end"),
    ],
)
def test_stop_iteration_in_a_hook_is_silent_unless_the_loop_is_guarded(tmp_path, entry_point, hook, guarded):
    trainer = create_hook_trainer(
        tmp_path, {hook: lambda *_: next(iter(()))}, max_epochs=1, limit_val_batches=2
    )
    if guarded:
        getattr(lightning_compat, f"guard_{entry_point}_loop")(trainer)
    with pytest.raises(RuntimeError, match="StopIteration") if guarded else nullcontext():
        getattr(trainer, entry_point)(CountingModule())


def test_a_guarded_loop_still_lets_a_module_end_the_epoch(tmp_path):
    class EarlyEpochEndModule(CountingModule):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 1 else None

    trainer, module = create_trainer(tmp_path, max_epochs=2), EarlyEpochEndModule()
    lightning_compat.guard_fit_loop(trainer)
    trainer.fit(module)
    assert module.positions == [(0, 0), (1, 0)]


def test_loader_states_saved_at_the_end_of_an_epoch_are_left_unloaded(tmp_path):
    loaded_states, popped_states, loader = [], [], DataLoader(range(4))
    loader.state_dict, loader.load_state_dict = lambda: {"position": 4}, loaded_states.append
    trainer, path = create_trainer(tmp_path, max_epochs=1), tmp_path / "last.ckpt"
    trainer.fit(CountingModule(), loader)
    trainer.save_checkpoint(path)

    def pop_twice(trainer, _):
        popped_states.extend(lightning_compat.pop_unloaded_loader_states(trainer) for _ in range(2))

    trainer = create_hook_trainer(tmp_path, {"on_train_start": pop_twice}, max_epochs=2)
    trainer.fit(CountingModule(), loader, ckpt_path=path, weights_only=True)
    assert (loaded_states, popped_states) == ([], [[{"position": 4}], []])


def test_restart_training_iterator_replaces_the_one_created_before_on_train_start(tmp_path):
    class MutableLoader:
        def __len__(self):
            return 2

        def __iter__(self):
            return iter(tuple(items))

    def restart_with_other_items(trainer, _):
        items[:] = [7, 8]
        lightning_compat.restart_training_iterator(trainer)

    items, batches = [0, 1], []
    hooks = {
        "on_train_start": restart_with_other_items,
        "on_train_batch_start": lambda _, __, batch, ___: batches.append(batch),
    }
    create_hook_trainer(tmp_path, hooks, max_epochs=1).fit(CountingModule(), MutableLoader())
    assert batches == [7, 8]


@pytest.mark.parametrize(("detached", "expected"), [(False, RuntimeError), (True, ZeroDivisionError)])
def test_teardown_replaces_an_error_from_iter_unless_the_loader_is_detached(tmp_path, detached, expected):
    class FailingSampler(CallerRecordingSampler):
        def __iter__(self):
            if detached:
                lightning_compat.detach_unstarted_loader(trainer)
            raise ZeroDivisionError

    trainer = create_trainer(tmp_path, max_epochs=1)
    with pytest.raises(expected):
        trainer.fit(CountingModule(), DataLoader(range(4), batch_sampler=FailingSampler()))


def test_sampler_injection_raises_unless_it_is_disabled():
    sampler = CallerRecordingSampler()
    loader, injected = DataLoader(range(4), batch_sampler=sampler), SequentialSampler(range(2))
    # The Trainer calls this under DDP. tests/reuse/test_distributed.py covers real ranks.
    with pytest.raises(TypeError, match="can't inject"):
        _update_dataloader(loader, injected)
    lightning_compat.disable_sampler_injection(sampler)
    assert _update_dataloader(loader, injected).batch_sampler is sampler


def test_find_callers_distinguishes_training_validation_and_hooks(tmp_path):
    sampler, training_loaders = CallerRecordingSampler(), []
    loader = DataLoader(range(4), batch_sampler=sampler)

    def read_in_hook(trainer, _):
        training_loaders.append(lightning_compat.get_training_loader(trainer))
        iter(sampler)

    trainer = create_hook_trainer(
        tmp_path, {"on_train_start": read_in_hook}, max_epochs=1, limit_val_batches=1
    )
    assert lightning_compat.get_training_loader(trainer) is None
    trainer.fit(CountingModule(), loader, loader)
    training, hook, validation = sampler.callers
    assert training.trainer is trainer and [training.combined_loader] == training_loaders
    assert training.combined_loader.flattened == [loader]
    assert hook == (trainer, None, None)
    assert validation.trainer is trainer and validation.combined_loader not in (None, *training_loaders)
    assert lightning_compat.find_callers() == (None, None, None)


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}, {"num_workers": 1, "in_order": False}])
def test_loader_iterator_view_counts_yielded_batches_and_keeps_no_reference(arguments):
    sampler = CallerRecordingSampler()
    iterator = iter(DataLoader(range(4), batch_sampler=sampler, **arguments))
    view = sampler.callers[-1].loader_iterator
    assert view.batch_sampler is sampler
    assert view.is_in_order == arguments.get("in_order", True)
    assert [view.yielded_count, *(view.yielded_count for _ in iterator)] == [0, 1, 2, 3, 4]
    reference = weakref.ref(iterator)
    del iterator
    gc.collect()
    assert reference() is None


# Public attributes of the Trainer whose classes are private.
LOOP_ATTRIBUTES = {"fit_loop", "validate_loop", "test_loop", "predict_loop"}
GUARDED_PACKAGES = ("lightning.", "torch.utils.data.")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def find_defined_names(source):
    """Returns the private methods and instance attributes that `source` defines."""
    matches = re.findall(r"\bdef (_\w+)|\bself\.(_\w+)(?=[^=\n()]*(?<![<>!])=(?!=))", source)
    return {name for match in matches for name in match if is_private(name)}


@cache
def collect_internal_names():
    paths = [*Path(lightning.__file__).parent.rglob("*.py"), Path(torch.utils.data.dataloader.__file__)]
    return LOOP_ATTRIBUTES.union(*(find_defined_names(path.read_text("utf-8")) for path in paths))


def find_internal_uses(source, inherited_names=frozenset()):
    """Returns "line: name" for each use of an internal. `inherited_names` are allowed on `self`.

    Types are not inferred: an attribute counts if Lightning defines its name and `source` does not.
    """
    internal_names, uses, imports = collect_internal_names() - find_defined_names(source), [], {}
    nodes = list(ast.walk(ast.parse(source)))
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if (path := prefix + alias.name).startswith(GUARDED_PACKAGES):
                    imports[alias.asname or alias.name] = path
                    uses += [(node.lineno, path)] * any(map(is_private, path.split(".")))
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in inherited_names:
                pass
            case ast.Attribute(attr=name) if name in internal_names:
                uses.append((node.lineno, name))
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]
            ) if name in internal_names:
                uses.append((node.lineno, name))
            case ast.ClassDef(bases=bases, body=statements):
                paths = [
                    imports[base.id] for base in bases if isinstance(base, ast.Name) and base.id in imports
                ]
                for module, _, class_name in (path.rpartition(".") for path in paths):
                    base_class = getattr(import_module(module), class_name)
                    uses += [
                        (method.lineno, method.name)
                        for method in statements
                        if isinstance(method, ast.FunctionDef)
                        and is_private(method.name)
                        and hasattr(base_class, method.name)
                    ]
    return [f"{line}: {name}" for line, name in sorted(uses)]


def test_no_other_source_file_uses_an_internal():
    paths = [
        path for directory in ("framework", "scripts", "docs") for path in (ROOT / directory).rglob("*.py")
    ]
    sources = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}
    assert find_internal_uses(sources.pop("framework/lightning_compat.py"))
    inherited_names = set().union(*map(find_defined_names, sources.values()))
    uses = [
        f"{path}:{use}"
        for path, source in sources.items()
        for use in find_internal_uses(source, inherited_names)
    ]
    assert not uses, f"Move these to framework/lightning_compat.py, each with its reason and a test: {uses}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("trainer._logger_connector.reset_results()", ["1: _logger_connector"]),
        ("self.trainer.fit_loop.max_epochs = 1", ["1: fit_loop"]),
        ("self._current_fx_name", ["1: _current_fx_name"]),
        ("getattr(iterator, '_num_yielded', 0)", ["1: _num_yielded"]),
        ("from lightning.pytorch.loops import _FitLoop", ["1: lightning.pytorch.loops._FitLoop"]),
        ("import lightning.pytorch._graveyard", ["1: lightning.pytorch._graveyard"]),
        (
            "from lightning.pytorch.callbacks import ModelCheckpoint\n"
            "class Saver(ModelCheckpoint):\n"
            "    def _save_checkpoint(self): ...",
            ["3: _save_checkpoint"],
        ),
        ("from lightning.pytorch import Trainer", []),
        ("optimizer._step_supports_amp_scaling = True", []),
        ("self._trainer = None\nself._trainer", []),
    ],
)
def test_find_internal_uses_reports_only_internals(source, expected):
    assert find_internal_uses(source) == expected
