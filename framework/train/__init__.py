"""The LightningModule, which runs a whole optimizer step per batch, and its checkpoints."""
