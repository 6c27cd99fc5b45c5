"""Beliefs decoded from activations, values fitted to actions, and the regret that the two split."""
