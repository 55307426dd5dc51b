"""The checks of `kit doctor`. `runner` runs them all."""
