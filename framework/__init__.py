"""Trimtab: train language models and value models on a mix of your own files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework.callbacks.curriculum import Curriculum as Curriculum
    from framework.callbacks.curriculum_policy import CurriculumPolicy as CurriculumPolicy
    from framework.callbacks.rules import Progress as Progress
    from framework.callbacks.rules import Rule as Rule
    from framework.callbacks.rules import Softmax as Softmax
    from framework.callbacks.rules import Stages as Stages
    from framework.callbacks.spike_detection import SpikeDetector as SpikeDetector
    from framework.callbacks.spike_guard import SpikeGuard as SpikeGuard
    from framework.callbacks.spike_monitor import SpikeMonitor as SpikeMonitor
    from framework.data.datamodule import MixtureDataModule as MixtureDataModule
    from framework.data.sampler import MixtureBatchSampler as MixtureBatchSampler
    from framework.inference.scoring import Scorer as Scorer
    from framework.objectives.base import Group as Group
    from framework.objectives.base import Objective as Objective
    from framework.objectives.value_metrics import ValueMetrics as ValueMetrics
    from framework.train.module import TrainingModule as TrainingModule
    from framework.train.tasks import CausalLM as CausalLM
    from framework.train.tasks import ValueModel as ValueModel

# Imported on first use, so that commands which need no torch do not wait for it.
_NAMES_BY_MODULE = {
    "callbacks.curriculum": ["Curriculum"],
    "callbacks.curriculum_policy": ["CurriculumPolicy"],
    "callbacks.rules": ["Progress", "Rule", "Softmax", "Stages"],
    "callbacks.spike_detection": ["SpikeDetector"],
    "callbacks.spike_guard": ["SpikeGuard"],
    "callbacks.spike_monitor": ["SpikeMonitor"],
    "data.datamodule": ["MixtureDataModule"],
    "data.sampler": ["MixtureBatchSampler"],
    "inference.scoring": ["Scorer"],
    "objectives.base": ["Group", "Objective"],
    "objectives.value_metrics": ["ValueMetrics"],
    "train.module": ["TrainingModule"],
    "train.tasks": ["CausalLM", "ValueModel"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'framework' has no attribute {name!r}")
    return getattr(import_module(f"framework.{_MODULE_BY_NAME[name]}"), name)
