"""Independent answers from plain transformers, one sequence at a time, and a callback that records a step."""

from copy import deepcopy

import torch
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM

from framework.data.store.tables import read_encoded_tokens

TOLERANCES = {"rtol": 1e-4, "atol": 1e-6}


def gather_full_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class StepRecorder(Callback):
    """Records the weights, gradients and outcome of the last step, before it is applied."""

    def on_before_optimizer_step(self, trainer, task, optimizer):
        self.outcome, self.step = task.measure_step(optimizer), trainer.datamodule.step
        self.weights = {name: gather_full_tensor(value) for name, value in task.state_dict().items()}
        self.grads = {
            name: gather_full_tensor(p.grad) for name, p in task.named_parameters() if p.grad is not None
        }
        self.token_count = sum(len(micro_batch.input_ids) for micro_batch in self.batch.micro_batches)

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        self.batch = batch


class PlainModel(torch.nn.Module):
    """A new transformers model with eager attention, which holds `weights` and runs no Trimtab code."""

    def __init__(self, config, weights, lora=None):
        super().__init__()
        self.has_value_head = "head.output.weight" in weights
        auto_class = AutoModel if self.has_value_head else AutoModelForCausalLM
        self.model = auto_class.from_config(deepcopy(config), attn_implementation="eager")
        if lora is not None:
            import peft

            defaults = {"lora_alpha": 2 * lora["r"], "target_modules": "all-linear"}
            peft.get_peft_model(self.model, peft.LoraConfig(**defaults | lora))
        if self.has_value_head:
            layers = {name: weights[f"head.{name}.weight"].shape[::-1] for name in ("hidden", "output")}
            self.head = torch.nn.ModuleDict({name: torch.nn.Linear(*shape) for name, shape in layers.items()})
        self.load_state_dict(weights)
        assert not any("forward" in vars(module) for module in self.modules())

    def compute_scores(self, input_ids, attention_mask=None):
        """Returns the value head's scores for a padded batch: [batch, length, classes]."""
        hidden = self.model(input_ids, attention_mask=attention_mask).last_hidden_state
        return self.head["output"](functional.gelu(self.head["hidden"](hidden)))

    def compute_outputs(self, sources, step):
        """Returns, for each sequence of `step`, its target tokens' log-probabilities or scores."""
        outputs = []
        for encoded_tokens in read_encoded_tokens(sources, step.source_indices, step.sequences):
            encoded_tokens = torch.from_numpy(encoded_tokens.astype("int64"))
            ids, is_target = encoded_tokens >> 1, (encoded_tokens & 1).bool()
            if self.has_value_head:
                outputs.append(self.compute_scores(ids[None])[0, is_target])
            else:
                logits = self.model(ids[None]).logits[0]
                outputs.append(
                    -functional.cross_entropy(logits[:-1], ids[1:], reduction="none")[is_target[1:]]
                )
        return outputs


def assert_step_matches(recorder, plain_model, loss, sequence_losses):
    """Asserts that the recorded step has this loss, these per-sequence losses, and the gradient of `loss`."""
    loss.backward()
    expected = {name: p.grad for name, p in plain_model.named_parameters() if p.grad is not None}
    outcome, expected_norm = recorder.outcome, torch.nn.utils.get_total_norm(expected.values())
    torch.testing.assert_close(outcome.loss, loss.item(), **TOLERANCES)
    torch.testing.assert_close(
        torch.tensor(outcome.sequence_losses).float(), sequence_losses.detach(), **TOLERANCES
    )
    torch.testing.assert_close(
        {name: grad.cpu() for name, grad in recorder.grads.items()}, expected, **TOLERANCES
    )
    torch.testing.assert_close(outcome.grad_norm, expected_norm.item(), **TOLERANCES)


def compute_value_losses(scores, outcome, reward):
    if outcome.loss == "classes":
        return -scores.log_softmax(-1)[:, int(reward)]
    if outcome.loss == "bce":
        return -(reward * functional.logsigmoid(scores) + (1 - reward) * functional.logsigmoid(-scores))[:, 0]
    return (scores[:, 0] - (reward - outcome.mean) / outcome.std) ** 2


def assert_matches_plain_transformers(recorder, data, task, config):
    """Asserts that the recorded step of a CausalLM or ValueModel equals separate passes through `config`."""
    model, step = PlainModel(config, recorder.weights, task.lora), recorder.step
    outputs = model.compute_outputs(data.sources, step)
    if model.has_value_head:
        rewards = step.sequences["reward"].tolist()
        if task.head.outcome.loss == "advantage":
            # In these tests a line holds all of a prompt's roll-outs.
            tables = [data.sources[source].train.sequences for source in step.source_indices]
            lines = zip(rewards, tables, step.sequences["line"], strict=True)
            rewards = [
                reward - table["reward"][table["line"] == line].mean() for reward, table, line in lines
            ]
        pairs = zip(outputs, rewards, strict=True)
        losses = [compute_value_losses(scores, task.head.outcome, float(reward)) for scores, reward in pairs]
    else:
        losses = [-log_probs for log_probs in outputs]
    means = torch.stack([loss.mean() for loss in losses])
    loss = torch.cat(losses).mean() if task.objective.average == "tokens" else means.mean()
    assert_step_matches(recorder, model, loss, means)


def compute_ranking_losses(plain_model, sources, step):
    """Returns each group's loss under docs/examples/ranking_loss.py, written out pair by pair."""
    scores = [output.mean() for output in plain_model.compute_outputs(sources, step)]
    rewards, losses, start = step.sequences["reward"], [], 0
    for size in step.groups["count"].tolist():
        members, start = range(start, start + size), start + size
        pairs = [(i, j) for i in members for j in members if rewards[i] > rewards[j]]
        terms = [torch.log(1 + torch.exp(-2 * (scores[i] - scores[j]))) for i, j in pairs]
        losses.append(sum(terms) / len(terms) if terms else 0 * scores[members[0]])
    return torch.stack(losses)


def assert_matches_plain_ranking(recorder, data, task, config):
    model = PlainModel(config, recorder.weights, task.lora)
    losses = compute_ranking_losses(model, data.sources, recorder.step)
    sequence_losses = losses.repeat_interleave(torch.tensor(recorder.step.groups["count"].tolist()))
    assert_step_matches(recorder, model, losses.mean(), sequence_losses)
