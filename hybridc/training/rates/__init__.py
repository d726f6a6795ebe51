"""Control of firing rates during training."""
