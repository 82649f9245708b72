"""A crash drill: a small run with no model, whose processes are killed again and again, on the user's own storage."""
