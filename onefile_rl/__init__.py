"""The `onefile-rl` command, and the extras of the training scripts. Each folder says what it may import."""
