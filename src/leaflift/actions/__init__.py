"""What to change for each customer, and what that should earn."""
