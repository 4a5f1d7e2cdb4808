"""Database engines: all SQL is executed through them."""
