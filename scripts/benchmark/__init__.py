"""The parts of scripts/bench. They use the standard library only."""
