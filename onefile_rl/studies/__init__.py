"""`sweep` and `tune`, which know a script only by its flags and its folder. It may import `runs`."""
