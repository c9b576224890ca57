"""Other engines, timed on the same inputs as Vergence."""
