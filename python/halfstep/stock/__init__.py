"""The transformers engine: the stock program that runs job files on the PyTorch worker.

`halfstep-worker --engine transformers` starts it. docs/engines.md is the manual.
"""
