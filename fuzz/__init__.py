"""Property tests and coverage-guided fuzzing of the codec."""
