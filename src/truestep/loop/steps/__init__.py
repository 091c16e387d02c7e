"""The stages of a step: its examples, their preparation and their plan. An evaluation has the same stages."""
