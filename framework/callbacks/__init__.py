"""Lightning callbacks, each saving its own state, and the plain classes that make their decisions.

`spike_detection`, `spike_score`, `curriculum_policy` and `rules` import neither Lightning nor torch.
"""
