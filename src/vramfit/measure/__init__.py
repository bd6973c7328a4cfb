"""Real training steps on this machine's device, beside the prediction."""
