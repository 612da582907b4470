"""`check`, `play` and `export`, which import a script. It may import `runs` and `extras`."""
