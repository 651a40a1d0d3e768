"""The parts of the integration with Accelerate."""
