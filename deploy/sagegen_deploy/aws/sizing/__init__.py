"""Which instance a model fits, and how many workers it can have there."""
