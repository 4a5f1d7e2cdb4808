"""The frame around a command: its options, transaction, inputs, result tables and messages."""
