"""The checks of scripts/check-interop."""
