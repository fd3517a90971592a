"""Running models: the op library, sessions, verification and prediction."""
