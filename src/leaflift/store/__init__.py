"""What a workspace holds beside results: its format, its models and its log of runs."""
