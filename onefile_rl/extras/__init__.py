"""What works inside a run: explanations, guards, and the features that only some runs need. It may import `runs`."""
