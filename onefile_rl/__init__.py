"""What works across runs: sweep, report and export. The public surface is the `onefile-rl` command."""
