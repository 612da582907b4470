"""Reading run folders, and finding the scripts that made them. It imports no other folder."""
