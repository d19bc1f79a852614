"""From trained weights to predictions and exports."""
