"""`report`: grouping runs, their statistics and their plots. It may import `runs`."""
