"""The general runner: any transformers model, through its own `forward`."""
