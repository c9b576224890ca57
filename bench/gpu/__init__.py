"""The parts of the GPU check."""
