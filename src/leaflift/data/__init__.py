"""Loading files as typed tables, and exporting query results."""
