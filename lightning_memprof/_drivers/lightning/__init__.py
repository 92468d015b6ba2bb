"""Records the stages of a Lightning Trainer."""
