"""`mechplan check`: what holds of a model on this device, and what a sweep costs there."""
