"""The effect model, its overlap check, and the estimate of what advice truly earns."""
