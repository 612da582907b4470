"""The `onefile-rl` command, and what the training scripts import when a flag needs it.

A function that a script calls gets that script's module as its first argument, and so works with any fork.
"""
