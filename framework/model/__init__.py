"""Transformers models on flat, unpadded rows."""
