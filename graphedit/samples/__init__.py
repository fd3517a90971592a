"""Users' rows: reading them, choosing among them, feeding a signature, and writing results."""
