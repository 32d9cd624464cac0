"""Arithmetic and memory, estimated from a model's shape."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from framework.model.loading import get_blocks


@dataclass(frozen=True)
class Cost:
    parameters: int
    trainable: int
    block_parameters: int  # of all the layers
    head_parameters: int
    layers: int
    width: int

    @classmethod
    def from_model(cls, model: PreTrainedModel) -> "Cost":
        blocks, head = get_blocks(model), model.get_output_embeddings()
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            trainable=sum(p.numel() for p in model.parameters() if p.requires_grad),
            block_parameters=sum(p.numel() for block in blocks for p in block.parameters()),
            head_parameters=0 if head is None else head.weight.numel(),
            layers=len(blocks),
            width=model.config.get_text_config().hidden_size,
        )

    @property
    def attention_cost(self) -> float:
        """b / a, where a sequence of length L costs aL + bL²."""
        return self.layers * self.width / (self.block_parameters + self.head_parameters)

    def estimate_flops(self, tokens: float, targets: float, pairs: float) -> float:
        """Returns the FLOPs of a forward and backward pass with `pairs` visible query-key pairs."""
        per_weight = 4 + 2 * self.trainable / self.parameters
        matrices = tokens * self.block_parameters + targets * self.head_parameters
        return per_weight * matrices + 12 * self.layers * self.width * pairs

    def estimate_memory(
        self, tokens: int, *, shards: int, mixed: bool, checkpointing: bool
    ) -> dict[str, float]:
        """Returns approximate bytes on one device, for a micro-batch of `tokens`."""
        element_size = 2 if mixed else 4
        # A layer keeps its norms' inputs in fp32, and the inputs and outputs of its matrices.
        outputs = self.block_parameters / self.layers / self.width
        layer = tokens * (16 * self.width + element_size * (4 * self.width + 1.2 * outputs))
        if mixed and shards == 1:
            layer += 2 * self.block_parameters / self.layers  # its weights again, in 16 bits
        saved_activations = (
            layer + self.layers * tokens * self.width * 4 if checkpointing else self.layers * layer
        )
        logits = element_size * min(tokens * self.head_parameters / self.width, 1 << 28)
        return {
            "weights": 4 * self.parameters / shards,
            "gradients": 4 * self.trainable / shards,
            "optimizer": 8 * self.trainable / shards,
            "activations": saved_activations + logits + (4 + element_size) * self.head_parameters,
        }
